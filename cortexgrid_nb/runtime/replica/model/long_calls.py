"""Finds a replica's oldest running call, from outside the threads and the event loop that it may have blocked."""

from __future__ import annotations

import sys
import threading
import time
import traceback
from collections.abc import Iterable, Iterator
from dataclasses import replace
from types import FrameType
from typing import Any

from cortexgrid_nb.protocol.schemas import RunningCall
from cortexgrid_nb.runtime.messages import LONG_CALL_S
from cortexgrid_nb.runtime.replica import output
from cortexgrid_nb.runtime.replica.http.request_log import RequestTrace
from cortexgrid_nb.runtime.replica.model import threads


def _list_frames(frame: FrameType | None) -> list[FrameType]:
    """Return the stack that ends at `frame`, outermost first."""
    return [entry for entry, _ in reversed(list(traceback.walk_stack(frame)))] if frame else []


def _iterate_coroutine_frames(awaitable: Any) -> Iterator[FrameType]:
    while frame := getattr(awaitable, "cr_frame", None) or getattr(awaitable, "ag_frame", None):
        yield frame
        awaitable = getattr(awaitable, "cr_await", None) or getattr(awaitable, "ag_await", None)


def _describe_call(default_name: str, age_s: float, frames: list[FrameType]) -> RunningCall:
    """The call gets `default_name` and no stack if `frames` hold none of the model's own code."""
    summaries = traceback.StackSummary.extract((frame, frame.f_lineno or 0) for frame in frames)
    own = [summary for summary in summaries if output.get_source_name(summary.filename)]
    return RunningCall(own[0].name if own else default_name, age_s, output.format_frames(summaries) if own else "")


class LongCallDetector:
    """Create it on the event loop's thread."""

    def __init__(self) -> None:
        self._loop_thread_id = threading.get_ident()

    def find_long_call(self, requests: Iterable[RequestTrace]) -> RunningCall | None:
        now = time.monotonic()
        start_times = {thread_id: call.started_at for thread_id, call in dict(threads.running_calls).items()}
        thread_id, started_at = min(start_times.items(), key=lambda item: item[1], default=(0, now))
        if now - started_at >= LONG_CALL_S:
            call = _describe_call("", now - started_at, _list_frames(sys._current_frames().get(thread_id)))
            if call.name:
                return call
        is_thread_progressing = thread_id in start_times and now - started_at < LONG_CALL_S
        request = next(iter(tuple(requests)), None)
        if request is None or now - request.started_at < LONG_CALL_S:
            return None
        task, name, age_s = request.task, request.scope["path"].rpartition("/")[2], now - request.started_at
        awaiting = _describe_call(name, age_s, list(_iterate_coroutine_frames(task and task.get_coro())))
        blocking = _describe_call(name, age_s, _list_frames(sys._current_frames().get(self._loop_thread_id)))
        call = blocking if blocking.stack else awaiting
        return call if call.stack else replace(call, includes_queue=is_thread_progressing)
