"""A panel's call to a model, which a button can stop while it waits."""

import asyncio
import contextlib
import threading
from collections.abc import Callable, Coroutine
from typing import Any

from cortexgrid_nb.notebook.widgets.poller import RENDER_INTERVAL_S


class StoppableCall:
    def __init__(self) -> None:
        self._stop_requested = threading.Event()

    def stop(self) -> None:
        self._stop_requested.set()

    def run(self, call: Coroutine[Any, Any, None], show_progress: Callable[[], None]) -> bool:
        """Return False if it was stopped, which closes its connection. `show_progress` runs at intervals."""

        async def supervise() -> bool:
            task = asyncio.create_task(call)
            while not (await asyncio.wait([task], timeout=RENDER_INTERVAL_S / 2))[0]:
                if self._stop_requested.is_set():
                    task.cancel()
                    with contextlib.suppress(asyncio.CancelledError):
                        await task
                    return False
                show_progress()
            task.result()
            return True

        if self._stop_requested.is_set():
            call.close()
            return False
        return asyncio.run(supervise())
