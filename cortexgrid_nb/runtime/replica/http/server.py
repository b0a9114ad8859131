"""A replica's ASGI application: it checks the key, and serves each request or gives it back to the router."""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Awaitable, Callable

from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from cortexgrid_nb.records import ModelRef
from cortexgrid_nb.runtime import asgi
from cortexgrid_nb.runtime.access import ANONYMOUS_CALLER, ModelAccess, authorize_caller
from cortexgrid_nb.runtime.cors import add_cors
from cortexgrid_nb.runtime.http_error import TOO_EARLY, CallNotStarted, HTTPError
from cortexgrid_nb.runtime.messages import MAX_QUEUED_REQUESTS
from cortexgrid_nb.runtime.node.call_file import CallFile
from cortexgrid_nb.runtime.replica import output
from cortexgrid_nb.runtime.replica.http.metrics import ReplicaMetrics
from cortexgrid_nb.runtime.replica.http.request_log import RequestLog, RequestTrace
from cortexgrid_nb.runtime.replica.model.runner import ModelRunner
from cortexgrid_nb.runtime.replica.state_machine import Handling
from cortexgrid_nb.runtime.static_pages import serve_docs_page, serve_model_list


class ReplicaServer:
    def __init__(self, ref: ModelRef, report_activity: Callable[[], bool], report_now: Callable[[], None]) -> None:
        self.runner: ModelRunner | None = None
        self.access = ModelAccess()
        self.request_log = RequestLog(ref.route)
        self.metrics, self.call_file = ReplicaMetrics(), CallFile()
        self.requests: dict[RequestTrace, None] = {}
        """Those that the model is serving, oldest first."""
        self.after_failure: Callable[[], Awaitable[None]] = lambda: asyncio.sleep(0)
        self._has_reported_start = False
        self._ref, self._route, self._prefix = ref, ref.route, f"{ref.route}/"
        self._report_activity, self._report_now = report_activity, report_now
        self._handling, self._handling_changed = Handling.REJECT, asyncio.Event()
        self._request_arrived = asyncio.Event()

    def set_handling(self, handling: Handling) -> None:
        if handling is not self._handling:
            self._handling = handling
            self._handling_changed.set()
            self._handling_changed = asyncio.Event()

    async def wait_for_request(self) -> None:
        self._request_arrived.clear()
        await self._request_arrived.wait()

    def watch_disconnects(self) -> None:
        """Call this periodically. A task for each request from its start would cost more than a small call."""
        for request in self.requests:
            request.watch_disconnect()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        runner = self.runner
        # Access is checked after these waits, since the release may change during them.
        while runner and (self._handling is Handling.HOLD or not runner.admission.is_set()):
            await (self._handling_changed if self._handling is Handling.HOLD else runner.admission).wait()
        if not runner or self._handling is Handling.REJECT or not f"{scope['path']}/".startswith(self._prefix):
            await _return_to_router(scope, send)
        elif runner.release.cors or runner.release.app_cors is not None:
            await add_cors(self._respond, scope, [runner.release])(scope, receive, send)
        else:
            await self._respond(scope, receive, send)

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        assert self.runner is not None
        runner, release, request = self.runner, self.runner.release, RequestTrace(scope, receive, send)
        is_get = scope.get("method") == "GET"
        if is_get and await serve_docs_page(scope, send, self._ref):
            return
        caller = authorize_caller(asgi.get_presented_key(scope), self.access, is_public=release.public)
        caller_name, scope["trusted"] = caller or ANONYMOUS_CALLER
        slot = self.call_file.add_call(caller_name, scope["path"][len(self._route) :], release.version)
        try:
            if caller is None:
                raise asgi.create_unauthorized_error(scope)
            if len(self.requests) >= MAX_QUEUED_REQUESTS:
                raise HTTPError(503, f"{MAX_QUEUED_REQUESTS} requests are already waiting for this replica")
            if not (is_get and await serve_model_list(scope, request.send, self._ref, release)):
                await self.serve_request(runner, request, release.request_timeout)
                if "failed" in scope:
                    await self.after_failure()
        except CallNotStarted:
            await _return_to_router(scope, send)
            return
        except HTTPError as error:
            if error.status == 500:
                await self.after_failure()
            await asgi.send_error(scope, request.send, error)
        except ClientDisconnect:
            pass
        finally:
            self.call_file.remove_call(slot)
        self.request_log.record_request(request, caller_name, release.version)

    async def serve_request(self, runner: ModelRunner, request: RequestTrace, timeout_s: float | None) -> None:
        scope = request.scope
        scope["root_path"], scope["state"] = self._route, dict(runner.state)
        self.metrics.last_used = request.started_at
        self.requests[request] = None
        self._request_arrived.set()
        if self._report_activity():
            self._has_reported_start = True
        try:
            if timeout_s and scope["type"] == "http":
                await self._serve_with_timeout(runner, request, timeout_s)
            else:
                await runner.app(scope, request.receive, request.send)
        except (HTTPError, ClientDisconnect):
            raise
        except asyncio.CancelledError:
            raise ClientDisconnect from None
        except Exception as error:  # from the class's own routes, which have sent a 500 by now
            scope["failed"] = True
            print(f"{scope['path']} failed\n{output.format_error(error)}", file=sys.stderr)
        finally:
            del self.requests[request]
            request.stop_watching()
            self.metrics.record_request(request.started_at, scope)
            if self._has_reported_start and not self.requests:  # or the controller counts it until the next report
                self._has_reported_start = False
                self._report_now()

    async def _serve_with_timeout(self, runner: ModelRunner, request: RequestTrace, timeout_s: float) -> None:
        scope = request.scope
        try:
            async with asyncio.timeout(timeout_s) as timeout:
                await runner.app(scope, request.receive, request.send)
        except TimeoutError:
            if not timeout.expired():
                raise
            message = f"{scope['path'][len(self._route) :]} did not finish within request_timeout={timeout_s:g} s"
            scope["failed"] = True
            print(message, file=sys.stderr)
            if not request.status_code:
                raise HTTPError(504, message) from None
            request.status_code = 504
            if encode_error := scope.get("encode_stream_error"):
                await request.send({"type": "http.response.body", "body": encode_error(HTTPError(504, message))})


async def _return_to_router(scope: Scope, send: Send) -> None:
    if scope["type"] == "http":
        await asgi.send_response(send, TOO_EARLY, b"")
    else:
        await send({"type": "websocket.http.response.start", "status": TOO_EARLY, "headers": []})
        await send({"type": "websocket.http.response.body", "body": b""})
