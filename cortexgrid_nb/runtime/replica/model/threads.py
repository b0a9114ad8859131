"""The threads on which a model's plain `def` code runs."""

from __future__ import annotations

import asyncio
import contextlib
import ctypes
import functools
import os
import queue
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from cortexgrid_nb.runtime.http_error import CallNotStarted
from cortexgrid_nb.runtime.replica.http.request_log import RequestTrace, current_trace
from cortexgrid_nb.runtime.replica.model.streams import ThreadStream, to_future_exception


@dataclass(slots=True)
class ThreadCall:
    started_at: float
    future: asyncio.Future[Any]
    trace: RequestTrace | None
    stream: ThreadStream | None = None

    @property
    def is_abandoned(self) -> bool:
        return self.stream.is_closed if self.stream else self.future.cancelled()


running_calls: dict[int, ThreadCall] = {}
"""By the id of each model thread that is busy."""


def list_running_calls() -> list[ThreadCall]:
    return list(running_calls.values())


class ModelThreads:
    """One thread by default, the same that ran `__init__`, since SQLite and others reject any other.

    `run_in_executor` costs several times as much as a small call: it wraps two futures and wakes the event loop
    once for each result, where this wakes it once for all that have finished.
    """

    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self.thread_count = self.unfinished_count = 0
        """The calls that are queued or running, including those whose callers have disconnected."""
        self._calls: queue.SimpleQueue[tuple[Callable[[], Any], asyncio.Future[Any], RequestTrace | None]] = (
            queue.SimpleQueue()
        )
        self._results: deque[tuple[asyncio.Future[Any] | None, Any, BaseException | None]] = deque()
        self._is_delivery_scheduled = False
        self.start_threads(1, lambda: None)

    def start_threads(self, count: int, initialize: Callable[[], None]) -> None:
        self.thread_count += count
        for _ in range(count):
            threading.Thread(target=self._run_worker, args=(initialize,), name="model", daemon=True).start()

    def submit(self, call: Callable[[], Any]) -> asyncio.Future[Any]:
        """Queue `call`. If it returns a ThreadStream, the thread stays with that stream until the stream ends."""
        future = self.loop.create_future()
        self.unfinished_count += 1
        self._calls.put((call, future, current_trace.get()))
        return future

    def reject_queued_calls(self) -> None:
        """Fail each call that no thread has started with CallNotStarted."""
        with contextlib.suppress(queue.Empty):
            while True:
                self._post_result(self._calls.get_nowait()[1], None, CallNotStarted())

    def _run_worker(self, initialize: Callable[[], None]) -> None:
        initialize()
        thread_id = threading.get_ident()
        while True:
            call, future, trace = self._calls.get()
            current_trace.set(trace)
            running_calls[thread_id] = running = ThreadCall(time.monotonic(), future, trace)
            self._run_call(call, running)
            del running_calls[thread_id], call, future, trace, running
            current_trace.set(None)

    def _run_call(self, call: Callable[[], Any], running: ThreadCall) -> None:
        future = running.future
        try:
            result = None if future.cancelled() else call()
        except BaseException as error:
            self._post_result(future, None, to_future_exception(error))
            return
        self._post_result(future, result, None)
        if type(result) is ThreadStream:
            running.stream = result
            result.produce_items(lambda: not self._calls.empty())
            self._post_result(None, None, None)

    def _post_result(self, future: asyncio.Future[Any] | None, result: Any, error: BaseException | None) -> None:
        self._results.append((future, result, error))
        if not self._is_delivery_scheduled:
            self._is_delivery_scheduled = True
            self.loop.call_soon_threadsafe(self._deliver_results)

    def _deliver_results(self) -> None:
        self._is_delivery_scheduled = False
        while self._results:
            future, result, error = self._results.popleft()
            if type(result) is not ThreadStream:
                self.unfinished_count -= 1
            if future is None:
                continue
            if future.cancelled():
                if type(result) is ThreadStream:
                    result.close()
            elif error is None:
                future.set_result(result)
            else:
                future.set_exception(error)


def restore_sigterm_in_forks() -> None:
    """A fork inherits Ray's handler and so survives SIGTERM, for which `multiprocessing.Pool` would wait for ever."""

    def set_mask(how: int) -> None:
        signal.pthread_sigmask(how, [signal.SIGTERM])

    def reset_child() -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        set_mask(signal.SIG_UNBLOCK)

    os.register_at_fork(
        before=lambda: set_mask(signal.SIG_BLOCK),
        after_in_parent=lambda: set_mask(signal.SIG_UNBLOCK),
        after_in_child=reset_child,
    )


@functools.cache
def allow_signal_registration() -> None:
    """Make `signal.signal` succeed outside the main thread, which Ray owns.

    Python runs handlers in the main thread only, so such a handler is recorded and never called.
    """
    install_handler = signal.signal
    handlers: dict[int, Any] = {}

    @functools.wraps(install_handler)
    def register_handler(number: int, handler: Any) -> Any:
        if threading.current_thread() is threading.main_thread():
            return install_handler(number, handler)
        previous_handler = handlers.get(number, signal.getsignal(number))
        if number not in handlers:
            print(f"signal.signal({number}, ...) has no effect in a replica: the handler will not run", file=sys.stderr)
        handlers[number] = handler
        if number == signal.SIGALRM:  # the alarm that follows would otherwise terminate the process
            ctypes.CDLL(None).signal(number, ctypes.c_void_p(signal.SIG_IGN))
        return previous_handler

    vars(signal)["signal"] = register_handler
