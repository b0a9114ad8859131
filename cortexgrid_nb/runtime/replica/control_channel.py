"""A replica's connection to the controller. It has its own thread, so a blocked event loop is still reported."""

from __future__ import annotations

import asyncio
import contextlib
import sys
import threading
import traceback
from collections.abc import Callable

from cortexgrid_nb.runtime.messages import IDLE_REPORT_INTERVAL_S, ControllerActor, ReplicaStatus, ReplicaTargetState
from cortexgrid_nb.runtime.ray_adapter.controller_link import ControllerLink

BUSY_REPORT_INTERVAL_S = 0.25
ERROR_RETRY_DELAY_S = 1.0


class ControlChannel:
    def __init__(
        self,
        replica_id: str,
        create_status: Callable[[], tuple[ReplicaStatus, bool]],
        receive_target: Callable[[ReplicaTargetState], None],
    ) -> None:
        """Both callbacks run on the channel's thread. `create_status` also returns whether the replica is busy."""
        self._replica_id, self._create_status, self._receive_target = replica_id, create_status, receive_target
        self._loop, self._report_due = asyncio.new_event_loop(), asyncio.Event()
        self._controller = ControllerLink()
        self._is_busy = False

    def start(self) -> None:
        threading.Thread(
            target=self._loop.run_until_complete, args=(self._exchange_messages(),), name="control", daemon=True
        ).start()

    def report_now(self) -> None:
        self._loop.call_soon_threadsafe(self._report_due.set)

    def report_activity(self) -> bool:
        """Report now, and return True, if the replica was idle. A busy one reports often anyway."""
        if self._is_busy:
            return False
        self._is_busy = True
        self.report_now()
        return True

    async def _exchange_messages(self) -> None:
        await asyncio.gather(self._send_reports(), self._receive_targets())

    async def _send_reports(self) -> None:
        while True:
            self._report_due.clear()
            try:
                self._is_busy = False
                status, is_busy = self._create_status()
                self._is_busy = self._is_busy or is_busy
                await self._controller.call(ControllerActor.report_status, status)
            except Exception:
                await self._log_and_wait()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(BUSY_REPORT_INTERVAL_S if self._is_busy else IDLE_REPORT_INTERVAL_S):
                    await self._report_due.wait()

    async def _receive_targets(self) -> None:
        known: tuple[str, tuple[int, ...]] = ("", ())
        report_id = ""
        while True:
            try:
                if target := await self._controller.call(
                    ControllerActor.wait_for_target, self._replica_id, known, report_id
                ):
                    known, report_id = (target.revision, target.memory_limits_mib), target.report_id
                    self._receive_target(target)
            except Exception:
                await self._log_and_wait()

    @staticmethod
    async def _log_and_wait() -> None:
        """The replica keeps serving its last target while the controller is down."""
        print(f"cannot reach the controller: {traceback.format_exc().splitlines()[-1]}", file=sys.__stderr__)
        await asyncio.sleep(ERROR_RETRY_DELAY_S)
