"""A replica's connection to the controller: it sends its whole status, and receives its whole target."""

from __future__ import annotations

import asyncio
import contextlib
import sys
from collections.abc import Callable

from cortexgrid_nb.errors import ServiceError
from cortexgrid_nb.runtime.backend import Clock
from cortexgrid_nb.runtime.messages import (
    IDLE_REPORT_INTERVAL_S,
    ControllerActor,
    ControllerLink,
    ReplicaStatus,
    ReplicaTargetState,
)

BUSY_REPORT_INTERVAL_S = 0.25
ERROR_RETRY_DELAY_S = 1.0


class ControlChannel:
    """It may run on another event loop than the replica's, so that a blocked one is still reported."""

    def __init__(
        self,
        controller: ControllerLink,
        clock: Clock,
        create_status: Callable[[], tuple[ReplicaStatus, bool]],
        receive_target: Callable[[ReplicaTargetState], None],
    ) -> None:
        """Both callbacks run on the channel's loop. `create_status` also returns whether the replica is busy."""
        self._controller, self._clock = controller, clock
        self._create_status, self._receive_target = create_status, receive_target
        self._loop: asyncio.AbstractEventLoop | None = None
        self._report_due = asyncio.Event()
        self._is_busy = False

    def report_now(self) -> None:
        if self._loop:
            self._loop.call_soon_threadsafe(self._report_due.set)

    def report_activity(self) -> bool:
        """Report now, and return True, if the replica was idle. A busy one reports often anyway."""
        if self._is_busy:
            return False
        self._is_busy = True
        self.report_now()
        return True

    async def run(self) -> None:
        self._loop = asyncio.get_running_loop()
        replica_id = await self._send_report()
        await asyncio.gather(self._send_reports(), self._receive_targets(replica_id))

    async def _send_reports(self) -> None:
        while True:
            with contextlib.suppress(TimeoutError):
                async with self._clock.timeout(BUSY_REPORT_INTERVAL_S if self._is_busy else IDLE_REPORT_INTERVAL_S):
                    await self._report_due.wait()
            self._report_due.clear()
            await self._send_report()

    async def _send_report(self) -> str:
        self._is_busy = False
        status, is_busy = self._create_status()
        self._is_busy = self._is_busy or is_busy
        try:
            await self._controller.call(ControllerActor.report_status, status)
        except ServiceError as error:
            await self._log_and_wait(error)
        return status.id

    async def _receive_targets(self, replica_id: str) -> None:
        known_tag = None
        while True:
            try:
                if target := await self._controller.call(ControllerActor.wait_for_target, replica_id, known_tag):
                    known_tag = target.tag
                    self._receive_target(target)
                else:
                    await self._send_report()
            except ServiceError as error:
                await self._log_and_wait(error)

    async def _log_and_wait(self, error: ServiceError) -> None:
        """The replica keeps serving its last target while the controller is down."""
        print(f"cannot reach the controller: {error}", file=sys.__stderr__)
        await self._clock.sleep(ERROR_RETRY_DELAY_S)
