"""The controller's background tasks: at most one for each key."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Awaitable, Callable, Hashable

from cortexgrid_nb.runtime.backend import Clock

RETRY_DELAY_S = 1.0
BACKEND_TIMEOUT_S = 60

logger = logging.getLogger(__name__)


class TaskSet:
    """A task that fails is logged, and holds its key for `RETRY_DELAY_S`. The control loop then starts it again."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._tasks: dict[Hashable, asyncio.Task[None]] = {}

    def is_running(self, key: Hashable) -> bool:
        return key in self._tasks

    def start[*Ts](self, key: Hashable, function: Callable[[*Ts], Awaitable[None]], *arguments: *Ts) -> None:
        """Do nothing if a task with this key is running."""

        async def run() -> None:
            try:
                await function(*arguments)
            except Exception:
                logger.exception("task %r failed", key)
                await self._clock.sleep(RETRY_DELAY_S)
            finally:
                del self._tasks[key]

        if key not in self._tasks:
            self._tasks[key] = asyncio.create_task(run())

    def cancel_all(self) -> None:
        for task in self._tasks.values():
            task.cancel()
