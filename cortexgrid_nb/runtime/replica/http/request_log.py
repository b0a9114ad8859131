"""One row for each request, until the next status report takes it. A row never holds a body, a query or a key."""

from __future__ import annotations

import asyncio
import time
from collections import deque
from collections.abc import Awaitable
from contextvars import ContextVar

from starlette.types import Message, Receive, Scope, Send

from cortexgrid_nb.runtime import asgi
from cortexgrid_nb.runtime.http_error import ESCAPED_TOO_EARLY, MAX_REPLAYED_BYTES, TOO_EARLY
from cortexgrid_nb.runtime.messages import MAX_ENDPOINT_LENGTH, QUEUED_HEADER, RequestRow

MAX_UNREPORTED_ROWS = 50_000


class RequestTrace:
    """Wraps one request's `receive` and `send`, to see how far it is. It becomes the task's `current_trace`."""

    __slots__ = (
        "_is_body_read",
        "_receive",
        "_send",
        "_unread",
        "_watcher",
        "is_complete",
        "scope",
        "started_at",
        "status_code",
        "task",
        "thread_wait_s",
    )

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.scope, self._receive, self._send = scope, receive, send
        self.task, self.started_at = asyncio.current_task(), time.monotonic()
        self.status_code, self.is_complete, self._is_body_read = 0, False, False
        self.thread_wait_s = 0.0
        """How long the request's first call waited for a model thread, or for its batch to start."""
        self._watcher: asyncio.Task[None] | None = None
        self._unread: Message | None = None
        current_trace.set(self)

    @property
    def caller_port(self) -> int:
        return int((self.scope.get("client") or ("", 0))[1])

    @property
    def is_replayable(self) -> bool:
        """Whether the router has a copy of the whole request."""
        is_chunked = asgi.get_header(self.scope, b"transfer-encoding")
        return (
            not (is_chunked or "job" in self.scope)
            and int(asgi.get_header(self.scope, b"content-length") or 0) <= MAX_REPLAYED_BYTES
        )

    async def receive(self) -> Message:
        message, self._unread = self._unread or await self._receive(), None
        self._is_body_read = not message.get("more_body")
        return message

    def send(self, message: Message) -> Awaitable[None]:
        if self.status_code:
            self.is_complete = not message.get("more_body")
        else:
            self.status_code = message.get("status") or (101 if message["type"] == "websocket.accept" else 403)
            if self.status_code == TOO_EARLY:
                return self._send({**message, "status": ESCAPED_TOO_EARLY})
        return self._send(message)

    def watch_disconnect(self) -> None:
        """From now on, cancel the request's task if its caller leaves. This must not take a part of the body."""

        async def cancel_on_disconnect() -> None:
            while (message := await self._receive())["type"] != "http.disconnect":
                self._unread = message  # the empty body, which the application has not asked for
            if self.task and not self.is_complete:
                self.task.cancel()

        has_no_body = self._is_body_read or self.scope.get("method") in ("GET", "HEAD")
        if self._watcher is None and self.scope["type"] == "http" and has_no_body:
            self._watcher = asyncio.create_task(cancel_on_disconnect())

    def stop_watching(self) -> None:
        if self._watcher:
            self._watcher.cancel()


current_trace: ContextVar[RequestTrace | None] = ContextVar("current_trace", default=None)


class RequestLog:
    def __init__(self, route: str) -> None:
        self._route_length = len(route)
        self._entries: deque[tuple[float, float, float, str, str, int, int]] = deque(maxlen=MAX_UNREPORTED_ROWS)

    def record_request(self, request: RequestTrace, caller: str, version: int) -> None:
        scope, status_code = request.scope, request.status_code
        header = asgi.get_header(scope, QUEUED_HEADER)
        gateway_s = asgi.parse_seconds(header) if header else 0
        if status_code < 400 and "failed" in scope:  # a stream that failed after its status was sent
            status_code = 500
        elif not status_code or (status_code < 400 and not request.is_complete and scope["type"] == "http"):
            status_code = asgi.CALLER_LEFT
        self._entries.append(
            (
                request.started_at - gateway_s,
                time.monotonic(),
                gateway_s + request.thread_wait_s,
                caller,
                scope["path"][self._route_length : self._route_length + MAX_ENDPOINT_LENGTH],
                version,
                status_code,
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
