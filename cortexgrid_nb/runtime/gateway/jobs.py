"""Jobs over HTTP: a request with `Prefer: respond-async` is stored, and `/r/_jobs/ID` follows it."""

from __future__ import annotations

import asyncio
import time
import uuid
from urllib.parse import parse_qs

import pydantic_core
from starlette.types import Receive, Scope, Send

from cortexgrid_nb.errors import Conflict, NotFound
from cortexgrid_nb.protocol.schemas import JOBS_ROUTE, NO_RESULT_HEADER
from cortexgrid_nb.runtime import asgi
from cortexgrid_nb.runtime.access import Caller
from cortexgrid_nb.runtime.bodies import SpooledBody, spool_body
from cortexgrid_nb.runtime.http_error import ESCAPED_TOO_EARLY, TOO_EARLY, HTTPError
from cortexgrid_nb.runtime.messages import CatalogEntry, ControllerActor, ControllerLink
from cortexgrid_nb.store import jobs as stored
from cortexgrid_nb.store.jobs import JobRecord, ResponseHead
from cortexgrid_nb.store.keys import hash_key
from cortexgrid_nb.store.store import Store

STORED_HEADERS = (b"content-type", b"content-encoding", b"accept")


def is_job_request(scope: Scope) -> bool:
    return scope.get("method") == "POST" and b"respond-async" in asgi.get_header(scope, b"prefer").lower()


class JobRoutes:
    def __init__(self, controller: ControllerLink, store: Store) -> None:
        self._controller, self._store = controller, store

    async def submit_job(self, entry: CatalogEntry, caller: Caller, scope: Scope, receive: Receive, send: Send) -> None:
        job = JobRecord(
            id=uuid.uuid4().hex,
            ref=entry.ref,
            version=entry.release.version,
            model_identity=entry.release.model_identity,
            endpoint=scope["path"].removeprefix(entry.ref.route) or "/",
            query=scope["query_string"].decode("latin-1"),
            headers={k.decode(): v.decode("latin-1") for k, v in scope["headers"] if k in STORED_HEADERS},
            caller=caller.name,
            is_trusted=caller.is_trusted,
            key_digest=hash_key(asgi.get_presented_key(scope)) if caller.is_trusted else "",
            submitted_at=time.time(),
        )
        async with spool_body(scope, receive) as body:
            await asyncio.to_thread(stored.write_file, self._store, stored.get_job_request_key(job.id), body.file)
        try:
            status = await self._controller.call(ControllerActor.submit_job, job)
        except Conflict as error:
            await asyncio.to_thread(self._store.backend.delete, stored.get_job_request_key(job.id))
            raise HTTPError(429, str(error), headers={"retry-after": "10"}) from None
        headers = asgi.encode_headers([("location", f"{JOBS_ROUTE}/{job.id}"), ("preference-applied", "respond-async")])
        await asgi.send_response(send, 202, pydantic_core.to_json(status), asgi.JSON, *headers)

    async def follow_job(self, scope: Scope, receive: Receive, send: Send) -> None:
        """GET gives the status, or at `/result` the response, after up to `?wait=SECONDS`. DELETE cancels."""
        job_id, _, suffix = scope["path"].removeprefix(f"{JOBS_ROUTE}/").partition("/")
        if suffix not in ("", "result"):
            raise HTTPError(404, f"a job has {JOBS_ROUTE}/ID and {JOBS_ROUTE}/ID/result")
        is_cancel = scope.get("method") == "DELETE" and not suffix
        asgi.check_method(scope, "DELETE" if is_cancel else "GET")
        wait_s = asgi.parse_seconds(parse_qs(scope["query_string"]).get(b"wait", [b""])[-1])
        try:
            key = asgi.get_presented_key(scope)
            outcome = await self._controller.call(ControllerActor.follow_job, job_id, key, wait_s, is_cancel)
        except NotFound as error:
            raise HTTPError(404, str(error)) from None
        if outcome is None:
            raise HTTPError(
                401, "send the key that submitted the job, or its model's, as `Authorization: Bearer <key>`"
            )
        status, has_result = outcome
        if not (suffix and status.phase.is_final):
            await asgi.send_response(send, 202 if suffix else 200, pydantic_core.to_json(status))
        elif has_result:
            await self._send_result(job_id, send)
        else:
            raise HTTPError(410, f"job {job_id[:8]} has no result: {status.error}", headers={NO_RESULT_HEADER: "1"})

    async def _send_result(self, job_id: str, send: Send) -> None:
        head = await asyncio.to_thread(self._store.read, stored.get_job_head_key(job_id), ResponseHead)
        with await asyncio.to_thread(stored.read_file, self._store, stored.get_job_result_key(job_id)) as file:
            status = ESCAPED_TOO_EARLY if head.status == TOO_EARLY else head.status
            await send({"type": "http.response.start", "status": status, "headers": asgi.encode_headers(head.headers)})
            for chunk in SpooledBody(file, file.tell()).iterate_chunks():
                await send({"type": "http.response.body", "body": chunk, "more_body": True})
        await send({"type": "http.response.body", "body": b""})
