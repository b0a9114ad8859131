"""A replica's ASGI application: it checks the key, and serves, queues or forwards each request."""

from __future__ import annotations

import asyncio
import sys
import time
from collections.abc import Callable
from enum import Enum, auto
from typing import Any

from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive, Scope, Send

from cortexgrid_nb.protocol import openai
from cortexgrid_nb.records import ModelRef
from cortexgrid_nb.runtime import asgi
from cortexgrid_nb.runtime.access import ANONYMOUS_CALLER, ModelAccess, authorize_caller
from cortexgrid_nb.runtime.cors import add_cors
from cortexgrid_nb.runtime.docs_page import serve_docs_page
from cortexgrid_nb.runtime.http_error import CallNotStarted, HTTPError
from cortexgrid_nb.runtime.messages import GATEWAY_APP, GATEWAY_DEPLOYMENT, MAX_QUEUED_REQUESTS
from cortexgrid_nb.runtime.ray_adapter.forwarding import forward_request
from cortexgrid_nb.runtime.replica import output
from cortexgrid_nb.runtime.replica.http.metrics import ReplicaMetrics
from cortexgrid_nb.runtime.replica.http.request_log import RequestLog, RequestTrace
from cortexgrid_nb.runtime.replica.model.runner import ModelRunner


class Handling(Enum):
    SERVE = auto()
    QUEUE = auto()
    FORWARD = auto()
    REDIRECT = auto()
    """The process must end before the model can serve again, so the caller has to send the request anew."""


def _replay_body(body: bytes, receive: Receive) -> Receive:
    messages: list[Message] = [{"type": "http.request", "body": body}]

    async def receive_again() -> Message:
        return messages.pop() if messages else await receive()

    return receive_again


class ReplicaServer:
    def __init__(self, ref: ModelRef, report_activity: Callable[[], bool], report_now: Callable[[], None]) -> None:
        self.runner: ModelRunner | None = None
        self.access = ModelAccess()
        self.request_log = RequestLog(ref.route)
        self.metrics = ReplicaMetrics()
        self.calls: dict[asyncio.Task[Any] | None, tuple[float, str]] = {}
        """The start time and the path of each request that the model is serving, oldest first."""
        self.queued_count = self.forwarded_count = 0
        self.may_queue_forwarded = False
        self.on_timeout: Callable[[float], None] = lambda timeout_s: None
        self._has_reported_start = False
        self._ref, self._route = ref, ref.route
        self._report_activity, self._report_now = report_activity, report_now
        self._handling, self._handling_changed = Handling.QUEUE, asyncio.Event()

    @property
    def in_flight(self) -> int:
        return len(self.calls) + self.forwarded_count

    def set_handling(self, handling: Handling) -> None:
        if handling is not self._handling:
            self._handling = handling
            self._handling_changed.set()
            self._handling_changed = asyncio.Event()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await asgi.complete_lifespan(receive, send)
        return await add_cors(self._respond, scope, [self.runner.release] if self.runner else ())(scope, receive, send)

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        trace = RequestTrace(send)
        try:
            await self._handle_request(scope, receive, trace.send)
        except HTTPError as error:
            await asgi.send_error(scope, trace.send, error)
        except ClientDisconnect:
            pass
        finally:
            if self.runner and "caller" in scope:
                self.request_log.record_request(scope, trace, self.runner.release.version)

    def _authorize_caller(self, scope: Scope, runner: ModelRunner) -> None:
        caller = authorize_caller(asgi.get_presented_key(scope), self.access, is_public=runner.release.public)
        scope["caller"], scope["trusted"] = caller or ANONYMOUS_CALLER
        if caller is None:
            raise asgi.create_unauthorized_error(scope)

    async def _handle_request(self, scope: Scope, receive: Receive, send: Send) -> None:
        runner = self.runner
        if runner is None or not f"{scope['path']}/".startswith(f"{self._route}/"):
            raise HTTPError(503, "the proxy's routes were changing; send the request again")
        if await serve_docs_page(scope, send, self._ref):
            return
        if self._handling is not Handling.FORWARD:  # the successor may have other access settings
            self._authorize_caller(scope, runner)
            if runner.release.openai_paths and scope["path"] == self._route + openai.MODELS_PATH:
                await asgi.send_response(send, 200, openai.encode_model_list([self._ref]))
                return
        if len(self.calls) + self.queued_count >= MAX_QUEUED_REQUESTS:
            raise HTTPError(503, f"{MAX_QUEUED_REQUESTS} requests are already waiting for this replica")
        if self._handling is Handling.QUEUE:
            if not scope.get("may_queue", True):
                await asgi.raise_redirect(scope)
            queued_at = time.monotonic()
            try:
                await self._wait_in_queue()
            finally:
                scope["queued_s"] = scope.get("queued_s", 0) + time.monotonic() - queued_at
            self._authorize_caller(scope, runner)  # its key may have been revoked meanwhile
        if self._handling is Handling.SERVE:
            try:
                await self._serve_request(runner, scope, receive, send)
            except CallNotStarted:
                await self._handle_request(scope, _replay_body(scope["body"], receive), send)
        elif scope["type"] != "http":
            raise HTTPError(503, "the replica is stopping; connect again")
        elif self._handling is Handling.FORWARD:
            await self._forward_request(scope, receive, send)
        else:
            await asgi.raise_redirect(scope)

    async def _wait_in_queue(self) -> None:
        self.queued_count += 1
        if self.queued_count == 1:
            self._report_now()
        try:
            while self._handling is Handling.QUEUE:
                await self._handling_changed.wait()
        finally:
            self.queued_count -= 1
            if not self.queued_count:
                self._has_reported_start = True
                asyncio.get_running_loop().call_soon(self._report_now)

    async def _forward_request(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope.pop("caller", None)  # the replica that serves it records it
        scope["may_queue"] = self.may_queue_forwarded and scope.get("may_queue", True)
        self.forwarded_count += 1
        try:
            await forward_request((GATEWAY_APP, GATEWAY_DEPLOYMENT), scope, await asgi.read_body(scope, receive), send)
        finally:
            self.forwarded_count -= 1
            self.metrics.last_used = time.monotonic()

    async def _serve_request(self, runner: ModelRunner, scope: Scope, receive: Receive, send: Send) -> None:
        scope["root_path"], scope["state"] = self._route, dict(runner.state)
        task, metrics, timeout_s = asyncio.current_task(), self.metrics, runner.release.request_timeout
        metrics.last_used = started_at = time.monotonic()
        self.calls[task] = (started_at, scope["path"])
        if self._report_activity():
            self._has_reported_start = True
        try:
            if timeout_s and scope["type"] == "http":
                await self._serve_with_timeout(runner, timeout_s, scope, receive, send)
            else:
                await runner.app(scope, receive, send)
        except (HTTPError, ClientDisconnect):
            raise
        except Exception as error:  # from the class's own routes, which have sent a 500 by now
            scope["failed"] = True
            print(f"{scope['path']} failed\n{output.format_error(error)}", file=sys.stderr)
        finally:
            del self.calls[task]
            metrics.record_request(started_at, "failed" in scope)
            if self._has_reported_start and not self.calls:  # or the controller would count it until the next report
                self._has_reported_start = False
                self._report_now()

    async def _serve_with_timeout(
        self, runner: ModelRunner, timeout_s: float, scope: Scope, receive: Receive, send: Send
    ) -> None:
        """A plain `def` cannot be cancelled, so `on_timeout` checks whether it still runs."""
        has_started = False

        async def send_and_record(message: Message) -> None:
            nonlocal has_started
            has_started = True
            await send(message)

        try:
            async with asyncio.timeout(timeout_s) as timeout:
                await runner.app(scope, receive, send_and_record)
        except TimeoutError:
            if not timeout.expired():
                raise
            message = f"{scope['path'][len(self._route) :]} did not finish within request_timeout={timeout_s:g} s"
            scope["failed"] = True
            print(message, file=sys.stderr)
            self.on_timeout(timeout_s)
            if not has_started:
                raise HTTPError(504, message) from None
            if encode_error := scope.get("encode_stream_error"):
                await send({"type": "http.response.body", "body": encode_error(HTTPError(504, message))})
