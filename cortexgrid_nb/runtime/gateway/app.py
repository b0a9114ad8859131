"""The one Serve application that is always up. It carries the controller's API, and queues the requests for models
that have no route of their own because they are unloaded or loading."""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
import time
import uuid
from collections.abc import AsyncIterator, Awaitable
from functools import partial
from typing import Any

from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from cortexgrid_nb.errors import InvalidRequest, ServiceError
from cortexgrid_nb.protocol import openai
from cortexgrid_nb.protocol.schemas import CONTROLLER_ROUTE, METRICS_ROUTE
from cortexgrid_nb.records import MIB, ROUTE_ROOT, ModelRef, format_size
from cortexgrid_nb.runtime import asgi
from cortexgrid_nb.runtime.cors import add_cors
from cortexgrid_nb.runtime.docs_page import serve_docs_page
from cortexgrid_nb.runtime.gateway.http_relay import HTTPRelay
from cortexgrid_nb.runtime.gateway.openai_router import describe_models, resolve_model
from cortexgrid_nb.runtime.http_error import HTTPError
from cortexgrid_nb.runtime.messages import MODEL_DEPLOYMENT, AdmissionStatus, CatalogEntry, ControllerActor
from cortexgrid_nb.runtime.ray_adapter.controller_link import ControllerLink
from cortexgrid_nb.runtime.ray_adapter.forwarding import forward_request

MAX_QUEUED_BYTES = 1024 * MIB
READMISSION_INTERVAL_S = 2
ERROR_STATUSES = {AdmissionStatus.NOT_FOUND: 404, AdmissionStatus.UNAVAILABLE: 503}


async def _send_errors(app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
    try:
        await app(scope, receive, send)
    except HTTPError as error:
        await asgi.send_error(scope, send, error)
    except ServiceError as error:
        await asgi.send_error(scope, send, HTTPError(503, str(error)))
    except ClientDisconnect:
        pass


async def _run_until_first_completes(*awaitables: Awaitable[object]) -> None:
    """Raise what the first to complete raises, and cancel the others."""
    tasks = [asyncio.ensure_future(awaitable) for awaitable in awaitables]
    try:
        for task in (await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED))[0]:
            task.result()
    finally:
        for task in tasks:
            task.cancel()


class Gateway:
    def __init__(self) -> None:
        self._controller = ControllerLink()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._relay = HTTPRelay()
        self._queued_bytes = 0
        self._accepted_digest = b""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await asgi.complete_lifespan(receive, send)
        if scope["path"] == METRICS_ROUTE and scope["type"] == "http":
            handle = self._send_metrics
        elif scope["path"].startswith(f"{CONTROLLER_ROUTE}/"):
            handle = self._call_controller
        elif scope["path"].startswith(f"{openai.GRID_ROUTE}/"):
            handle = self._handle_openai_request
        else:
            handle = self._handle_model_request
        return await _send_errors(handle, scope, receive, send)

    async def _send_metrics(self, scope: Scope, receive: Receive, send: Send) -> None:
        text = await self._controller.call(ControllerActor.render_metrics, asgi.get_presented_key(scope))
        if text is None:
            raise HTTPError(401, "send a key from `grid.create_key` as `Authorization: Bearer <key>`")
        await asgi.send_response(send, 200, text, "text/plain; version=0.0.4; charset=utf-8")

    async def _call_controller(self, scope: Scope, receive: Receive, send: Send) -> None:
        credential, operation = asgi.get_presented_key(scope), scope["path"].rpartition("/")[2]
        response = None
        if scope.get("method") == "POST" and credential and await self._may_send_body(credential):
            body = await asgi.read_body(scope, receive)
            response = await self._controller.call(ControllerActor.call_with_credential, credential, operation, body)
        if response is None:
            raise HTTPError(401, "the controller's credential is missing or wrong")
        await asgi.send_response(send, *response)

    async def _may_send_body(self, credential: bytes) -> bool:
        """Whether the controller has ever accepted `credential`. It checks it again with each operation."""
        digest = hashlib.sha256(credential).digest()
        if digest != self._accepted_digest and await self._controller.call(
            ControllerActor.check_credential, credential
        ):
            self._accepted_digest = digest
        return digest == self._accepted_digest

    async def _handle_model_request(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            ref = ModelRef(*[*scope["path"].removeprefix(f"{ROUTE_ROOT}/").split("/"), "", ""][:3])
        except InvalidRequest:
            raise HTTPError(404, f"a model's address is {ROUTE_ROOT}/FAMILY/SUFFIX/RUN_NAME") from None
        if await serve_docs_page(scope, send, ref):
            return
        is_model_list = scope["path"] == ref.route + openai.MODELS_PATH
        needs_release = is_model_list or asgi.get_header(scope, b"origin")
        releases = [model.release for model in await self._list_models(scope, str(ref))] if needs_release else []

        async def handle(scope: Scope, receive: Receive, send: Send) -> None:
            request_id = uuid.uuid4().hex
            await self._admit_request(ref, scope, request_id, wait=False)
            if is_model_list and any(release.openai_paths for release in releases):
                return await asgi.send_response(send, 200, openai.encode_model_list([ref]))
            if scope["type"] == "websocket":
                await self._controller.call(ControllerActor.request_start, str(ref))
                raise HTTPError(503, "the model is starting; connect again")
            async with self._hold_body(scope, receive) as body:
                return await _run_until_first_completes(
                    self._forward_when_ready(ref, scope, request_id, body, send), receive()
                )

        await add_cors(partial(_send_errors, handle), scope, releases)(scope, receive, send)

    async def _handle_openai_request(self, scope: Scope, receive: Receive, send: Send) -> None:
        path, models = scope["path"].removeprefix(openai.GRID_ROUTE).rstrip("/"), await self._list_models(scope, None)
        allowed = [model for model in models if model.is_allowed]

        async def handle(scope: Scope, receive: Receive, send_with_cors: Send) -> None:
            if not allowed:
                raise HTTPError(401, "this key may call no model that has a chat or embeddings method; check api_key")
            if f"{path}/".startswith(f"{openai.MODELS_PATH}/"):
                asgi.check_method(scope, "GET")
                body = describe_models(path.removeprefix(openai.MODELS_PATH)[1:], allowed)
                return await asgi.send_response(send_with_cors, 200, body)
            if path not in (openai.CHAT_PATH, openai.EMBEDDINGS_PATH):
                raise HTTPError(404, f"no route {path}; there are {openai.CHAT_PATH} and {openai.EMBEDDINGS_PATH}")
            asgi.check_method(scope, "POST")
            async with self._hold_body(scope, receive) as body:
                request = asgi.parse_json_object(await asgi.decompress_body(scope, body))
                ref = resolve_model(request.get("model"), path, allowed)
                # The replica applies this model's own CORS policy, and not that of every model.
                return await _run_until_first_completes(
                    self._relay.relay_request(ref.route + path, scope, body, send), receive()
                )

        await add_cors(partial(_send_errors, handle), scope, [model.release for model in models])(scope, receive, send)

    async def _list_models(self, scope: Scope, name: str | None) -> list[CatalogEntry]:
        return await self._controller.call(ControllerActor.list_catalog, asgi.get_presented_key(scope), name)

    @contextlib.asynccontextmanager
    async def _hold_body(self, scope: Scope, receive: Receive) -> AsyncIterator[bytes]:
        """Read the body, and count it against `MAX_QUEUED_BYTES` until the block ends."""
        body_size = 0

        def count_bytes(size: int) -> None:
            nonlocal body_size
            body_size += size
            self._queued_bytes += size
            if self._queued_bytes > MAX_QUEUED_BYTES:
                raise HTTPError(
                    503, f"{format_size(MAX_QUEUED_BYTES)} of requests are already waiting for paused models"
                )

        try:
            yield await asgi.read_body(scope, receive, count_bytes)
        finally:
            self._queued_bytes -= body_size

    async def _admit_request(self, ref: ModelRef, scope: Scope, request_id: str, *, wait: bool) -> bool:
        key, endpoint = asgi.get_presented_key(scope), scope["path"].removeprefix(ref.route) or "/"
        admission = await self._controller.call(
            ControllerActor.admit_request, str(ref), key, request_id, wait, endpoint, scope.get("may_queue", True)
        )
        if admission.status is AdmissionStatus.UNAUTHORIZED:
            raise asgi.create_unauthorized_error(scope)
        if admission.status is AdmissionStatus.REDIRECT:
            await asgi.raise_redirect(scope)
        if admission.status in ERROR_STATUSES:
            raise HTTPError(ERROR_STATUSES[admission.status], admission.message)
        return admission.status is AdmissionStatus.FORWARD

    async def _forward_when_ready(self, ref: ModelRef, scope: Scope, request_id: str, body: bytes, send: Send) -> None:
        is_released = False

        def release_once() -> None:
            nonlocal is_released
            if not is_released:
                is_released = True
                self._tasks.add(task := asyncio.create_task(self._release_request(ref, request_id)))
                task.add_done_callback(self._tasks.discard)

        async def readmit_until_accepted() -> None:
            """If the replica has ended meanwhile, this starts another or raises. The request would wait for ever."""
            await asyncio.sleep(READMISSION_INTERVAL_S)
            while not is_released:
                try:
                    await self._admit_request(ref, scope, request_id, wait=True)
                except (HTTPError, ServiceError):
                    if not is_released:
                        raise
                await asyncio.sleep(READMISSION_INTERVAL_S)
            await asyncio.Future()

        try:
            queued_at = time.monotonic()
            while not await self._admit_request(ref, scope, request_id, wait=True):
                pass
            scope["upstream_s"] = scope["queued_s"] = scope.get("queued_s", 0) + time.monotonic() - queued_at
            await _run_until_first_completes(
                forward_request((ref.app_name, MODEL_DEPLOYMENT), scope, body, send, release_once),
                readmit_until_accepted(),
            )
        finally:
            release_once()

    async def _release_request(self, ref: ModelRef, request_id: str) -> None:
        with contextlib.suppress(ServiceError):
            await self._controller.call(ControllerActor.release_request, str(ref), request_id)
