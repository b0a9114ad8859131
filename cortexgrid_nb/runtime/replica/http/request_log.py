"""One row for each request, until the next status report takes it. A row never holds a body, a query or a key."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Awaitable
from contextvars import ContextVar

from starlette.types import Message, Scope, Send

from cortexgrid_nb.runtime.access import ANONYMOUS_CALLER
from cortexgrid_nb.runtime.messages import MAX_ENDPOINT_LENGTH, RequestRow

MAX_UNREPORTED_ROWS = 50_000
CALLER_LEFT = 499
"""The status code of a request that ended before it had a response."""


class RequestTrace:
    """Wraps one request's `send`, to see its status code. It becomes the task's `current_trace`."""

    __slots__ = ("_send", "started_at", "status_code", "thread_wait_s")

    def __init__(self, send: Send) -> None:
        self._send, self.started_at, self.status_code = send, time.monotonic(), 0
        self.thread_wait_s = 0.0
        """How long the request's first call waited for a model thread, or for its batch to start."""
        current_trace.set(self)

    def send(self, message: Message) -> Awaitable[None]:
        if not self.status_code:
            self.status_code = message.get("status") or (101 if message["type"] == "websocket.accept" else 403)
        return self._send(message)


current_trace: ContextVar[RequestTrace | None] = ContextVar("current_trace", default=None)


class RequestLog:
    def __init__(self, route: str) -> None:
        self._route_length = len(route)
        self._entries: deque[tuple[float, float, float, str, str, int, int]] = deque(maxlen=MAX_UNREPORTED_ROWS)

    def record_request(self, scope: Scope, trace: RequestTrace, version: int) -> None:
        """`scope` may have `caller`, `queued_s`, and `upstream_s`: the time before it was forwarded here."""
        self._entries.append(
            (
                trace.started_at - scope.get("upstream_s", 0),
                time.monotonic(),
                scope.get("queued_s", 0) + trace.thread_wait_s,
                scope.get("caller") or ANONYMOUS_CALLER.name,
                scope["path"][self._route_length : self._route_length + MAX_ENDPOINT_LENGTH],
                version,
                trace.status_code or CALLER_LEFT,
            )
        )

    def take_rows(self) -> tuple[RequestRow, ...]:
        clock_offset_s = time.time() - time.monotonic()
        entries = [self._entries.popleft() for _ in range(len(self._entries))]
        # `int` is several times faster than `round` with digits.
        return tuple(
            (
                int((start + clock_offset_s) * 1e3) / 1e3,
                caller,
                path or "/",
                version,
                status_code,
                int((end - start) * 1e5) / 100,
                int(queued_s * 1e5) / 100,
            )
            for start, end, queued_s, caller, path, version, status_code in entries
        )
