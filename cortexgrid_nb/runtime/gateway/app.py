"""Receives what goes to no replica: the controller's API, `grid.openai_url`, and paused models' requests."""

from __future__ import annotations

import contextlib
import hashlib
from collections import Counter
from collections.abc import Iterator
from functools import partial

from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from cortexgrid_nb.errors import InvalidRequest, ServiceError
from cortexgrid_nb.protocol import openai
from cortexgrid_nb.protocol.schemas import CONTROLLER_ROUTE, JOBS_ROUTE, METRICS_ROUTE, USER_HEADER
from cortexgrid_nb.records import ROUTE_ROOT, ModelRef
from cortexgrid_nb.relay import Relay, RelayFailed, prepend_messages, run_until_first_completes
from cortexgrid_nb.runtime import asgi
from cortexgrid_nb.runtime.access import ANONYMOUS_CALLER, Caller, authorize_caller
from cortexgrid_nb.runtime.backend import Clock
from cortexgrid_nb.runtime.bodies import read_until_disconnect, spool_body
from cortexgrid_nb.runtime.cors import add_cors
from cortexgrid_nb.runtime.gateway import openai_router
from cortexgrid_nb.runtime.gateway.jobs import JobRoutes, is_job_request
from cortexgrid_nb.runtime.gateway.queue import RequestQueue
from cortexgrid_nb.runtime.http_error import HTTPError, ReplicaLost
from cortexgrid_nb.runtime.messages import (
    MAX_ENDPOINT_LENGTH,
    QUEUED_HEADER,
    CatalogEntry,
    ControllerActor,
    ControllerLink,
)
from cortexgrid_nb.runtime.static_pages import serve_docs_page, serve_model_list
from cortexgrid_nb.store.keys import hash_key
from cortexgrid_nb.store.store import Store

RETURNED_REQUEST_DELAY_S = 1.0
"""A relayed request comes back if its model has just paused. It waits at most this long for the catalog to say so."""


async def _send_errors(app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
    try:
        await app(scope, receive, send)
    except HTTPError as error:
        await asgi.send_error(scope, send, error)
    except ServiceError as error:
        await asgi.send_error(scope, send, HTTPError(503, str(error)))
    except RelayFailed:
        await asgi.send_error(scope, send, ReplicaLost())
    except ClientDisconnect:
        pass


def _authorize_caller(scope: Scope, entry: CatalogEntry) -> Caller | None:
    return authorize_caller(asgi.get_presented_key(scope), entry.access, is_public=entry.release.public)


class Gateway:
    def __init__(self, controller: ControllerLink, clock: Clock, router: Relay, store: Store) -> None:
        self.queue = RequestQueue(controller, clock)
        self._controller, self._clock, self._router = controller, clock, router
        self._jobs, self._accepted_digest = JobRoutes(controller, store), b""
        self._active_counts = Counter[str]()
        """The requests in flight of each key that has `max_concurrency`."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] == METRICS_ROUTE and scope["type"] == "http":
            handle = self._send_metrics
        elif scope["path"].startswith(f"{CONTROLLER_ROUTE}/"):
            handle = self._call_controller
        elif scope["path"].startswith(f"{JOBS_ROUTE}/"):
            handle = self._jobs.follow_job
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
            user = asgi.get_header(scope, USER_HEADER.encode()).decode("latin-1")
            call = ControllerActor.call_with_credential
            response = await self._controller.call(call, credential, operation, body, user)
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
        entry = self.queue.catalog.get(str(ref))
        # What is relayed is checked again by its replica. Any other response must rest on the present catalog.
        is_relayed = entry and not (entry.failure or entry.is_disabled) and _authorize_caller(scope, entry)
        if not (entry and is_relayed) or scope.get("method") != "POST" or is_job_request(scope):
            await self.queue.refresh_catalog()
            if (entry := self.queue.catalog.get(str(ref))) is None:
                raise HTTPError(404, f"{ref} is not deployed")
        handle = partial(_send_errors, partial(self._queue_and_relay, entry))
        await add_cors(handle, scope, [entry.release])(scope, receive, send)

    async def _queue_and_relay(self, entry: CatalogEntry, scope: Scope, receive: Receive, send: Send) -> None:
        name, caller = str(entry.ref), _authorize_caller(scope, entry)
        has_returned = bool(earlier_wait := asgi.get_header(scope, QUEUED_HEADER))
        arrived_at = self._clock.now() - asgi.parse_seconds(earlier_wait)

        async def wait_until_routed(caller: Caller) -> None:
            if has_returned and entry.is_routed:
                await self.queue.wait_for_change(name, RETURNED_REQUEST_DELAY_S)
            await self.queue.wait_until_routed(entry, is_trusted=caller.is_trusted)

        with contextlib.ExitStack() as stack:
            try:
                if caller is None:
                    raise asgi.create_unauthorized_error(scope)
                if await serve_model_list(scope, send, entry.ref, entry.release):
                    return
                if is_job_request(scope) and not (entry.failure or entry.is_disabled):
                    await self._jobs.submit_job(entry, caller, scope, receive, send)
                    return
                if not has_returned:
                    stack.enter_context(self._limit_concurrency(entry, scope))
                mark_sent = stack.enter_context(self.queue.count_request(entry, caller.name))
                if has_returned or not entry.is_routed:
                    messages: list[Message] = []
                    await run_until_first_completes(wait_until_routed(caller), read_until_disconnect(receive, messages))
                    receive = prepend_messages(messages, receive)
            except (HTTPError, ClientDisconnect) as error:
                endpoint = scope["path"].removeprefix(entry.ref.route)[:MAX_ENDPOINT_LENGTH] or "/"
                waited_ms, status = round((self._clock.now() - arrived_at) * 1000, 2), asgi.get_status(error)
                row = (arrived_at, (caller or ANONYMOUS_CALLER).name, endpoint, None, status, waited_ms, waited_ms)
                self.queue.record_refusal(name, row)
                raise
            headers = [header for header in scope["headers"] if header[0] != QUEUED_HEADER]
            headers.append((QUEUED_HEADER, b"%.5f" % (self._clock.now() - arrived_at)))
            await self._router.relay_request(dict(scope, headers=headers), receive, send, mark_sent)

    @contextlib.contextmanager
    def _limit_concurrency(self, entry: CatalogEntry, scope: Scope) -> Iterator[None]:
        key = entry.access.keys_by_digest.get(hash_key(asgi.get_presented_key(scope)))
        if not (key and key.max_concurrency):
            yield
            return
        if self._active_counts[key.digest] >= key.max_concurrency:
            message = f"the key {key.name} already has max_concurrency={key.max_concurrency} requests in flight"
            raise HTTPError(429, message, headers={"retry-after": "1"})
        self._active_counts[key.digest] += 1
        try:
            yield
        finally:
            self._active_counts[key.digest] -= 1

    async def _handle_openai_request(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"].removeprefix(openai.GRID_ROUTE).rstrip("/")
        await self.queue.refresh_catalog()
        entries = [entry for entry in self.queue.catalog.values() if entry.release.openai_paths]
        allowed = [entry for entry in entries if _authorize_caller(scope, entry)]
        owner = openai_router.find_key_owner(asgi.get_presented_key(scope), allowed)

        async def handle(scope: Scope, receive: Receive, send_with_cors: Send) -> None:
            if not allowed:
                raise HTTPError(401, "this key may call no model that has one of OpenAI's routes; check api_key")
            if f"{path}/".startswith(f"{openai.MODELS_PATH}/"):
                asgi.check_method(scope, "GET")
                listing = openai_router.describe_models(path.removeprefix(openai.MODELS_PATH)[1:], allowed, owner)
                return await asgi.send_response(send_with_cors, 200, listing)
            openai_router.check_path(path, allowed)
            asgi.check_method(scope, "POST")
            async with spool_body(scope, receive) as body:
                entry = openai_router.resolve_model(await openai_router.read_model(scope, body), path, allowed, owner)
                model_path = entry.ref.route + path
                scope = dict(scope, path=model_path, raw_path=model_path.encode())
                # The replica applies this model's own CORS policy, and not that of every model.
                return await self._queue_and_relay(entry, scope, body.create_receive(receive), send)

        await add_cors(partial(_send_errors, handle), scope, [entry.release for entry in entries])(scope, receive, send)
