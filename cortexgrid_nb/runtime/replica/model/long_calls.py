"""Finds a replica's oldest running call, from outside the threads and the event loop that it may have blocked."""

from __future__ import annotations

import asyncio
import sys
import threading
import time
import traceback
from collections.abc import Iterator, Mapping
from dataclasses import replace
from types import FrameType
from typing import Any

from cortexgrid_nb.protocol.schemas import RunningCall
from cortexgrid_nb.runtime.messages import LONG_CALL_S
from cortexgrid_nb.runtime.replica import output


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

    def __init__(self, thread_start_times: Mapping[int, float]) -> None:
        """`thread_start_times` has the time at which each busy model thread began its call."""
        self._thread_start_times = thread_start_times
        self._loop_thread_id = threading.get_ident()

    def find_long_call(self, calls: Mapping[asyncio.Task[Any] | None, tuple[float, str]]) -> RunningCall | None:
        now = time.monotonic()
        thread_id, started_at = min(dict(self._thread_start_times).items(), key=lambda item: item[1], default=(0, now))
        if now - started_at >= LONG_CALL_S:
            call = _describe_call("", now - started_at, _list_frames(sys._current_frames().get(thread_id)))
            if call.name:
                return call
        is_thread_progressing = thread_id in self._thread_start_times and now - started_at < LONG_CALL_S
        task, (started_at, path) = next(iter(dict(calls).items()), (None, (now, "")))
        if now - started_at < LONG_CALL_S:
            return None
        name, age_s = path.rpartition("/")[2], now - started_at
        awaiting = _describe_call(name, age_s, list(_iterate_coroutine_frames(task and task.get_coro())))
        blocking = _describe_call(name, age_s, _list_frames(sys._current_frames().get(self._loop_thread_id)))
        call = blocking if blocking.stack else awaiting
        return call if call.stack else replace(call, includes_queue=is_thread_progressing)
