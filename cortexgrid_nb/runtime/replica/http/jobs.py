"""Serves a stored request as if it had arrived over HTTP, and stores its response."""

from __future__ import annotations

import asyncio
import tempfile
import time
from collections.abc import Callable
from typing import IO, Any

from starlette.requests import ClientDisconnect
from starlette.types import Message

from cortexgrid_nb.errors import Conflict, CortexGridError, ServiceError
from cortexgrid_nb.records import format_size
from cortexgrid_nb.runtime import asgi
from cortexgrid_nb.runtime.bodies import SpooledBody
from cortexgrid_nb.runtime.http_error import ESCAPED_TOO_EARLY, TOO_EARLY, HTTPError
from cortexgrid_nb.runtime.messages import ErrorKind, ReplicaError
from cortexgrid_nb.runtime.replica.http.request_log import RequestTrace, current_trace
from cortexgrid_nb.runtime.replica.http.server import ReplicaServer
from cortexgrid_nb.runtime.replica.model import threads
from cortexgrid_nb.store import jobs as stored
from cortexgrid_nb.store.jobs import JobRecord, ResponseHead
from cortexgrid_nb.store.store import Store

CANCELLED = ""
"""Replaces the id in `scope["job"]`."""
CANCEL_TIMEOUT_S = 5
"""A plain `def` that runs on for this long after its job was cancelled is ended with its process."""
STORE_TIMEOUT_S, STORE_RETRY_DELAY_S = 600, 2


class JobServer:
    def __init__(self, server: ReplicaServer, store_uri: str, report_fault: Callable[[ReplicaError], None]) -> None:
        self._server, self._store_uri, self._report_fault = server, store_uri, report_fault

    async def run_job(self, job: JobRecord) -> str:
        store = Store(self._store_uri)
        try:
            file = await _call_store(lambda: stored.read_file(store, stored.get_job_request_key(job.id)))
            with file, tempfile.SpooledTemporaryFile(stored.SPOOL_BYTES) as result:
                head = await self._serve_request(job, SpooledBody(file, file.tell()), result)
                await _call_store(lambda: stored.write_file(store, stored.get_job_result_key(job.id), result))
            await _call_store(lambda: store.write(stored.get_job_head_key(job.id), head))
        except CortexGridError as error:
            return str(error)
        return ""

    async def _serve_request(self, job: JobRecord, body: SpooledBody, result: IO[bytes]) -> ResponseHead:
        server, runner, start = self._server, self._server.runner, dict[str, Any]()
        assert runner is not None
        while not runner.admission.is_set():
            await runner.admission.wait()
        if runner.release.model_identity != job.model_identity:
            raise Conflict(f"version {job.version}, which received the job, was replaced before it started")

        async def send(message: Message) -> None:
            start.update(message if message["type"] == "http.response.start" else {})
            if result.tell() <= stored.MAX_RESULT_BYTES:
                result.write(message.get("body", b""))

        path, headers = job.ref.route + job.endpoint, job.headers | {"content-length": str(body.size)}
        scope: dict[str, Any] = {"type": "http", "asgi": {}, "http_version": "1.1", "method": "POST", "scheme": "http"}
        scope |= {"path": path, "raw_path": path.encode(), "query_string": job.query.encode("latin-1")}
        scope |= {"headers": asgi.encode_headers(headers.items()), "trusted": job.is_trusted, "job": job.id}
        request, error = RequestTrace(scope, body.create_receive(asyncio.Future), send), ""
        try:
            await server.serve_request(runner, request, None)
            error = "the model raised an exception part-way through its response" if "failed" in scope else ""
        except HTTPError as failure:
            await asgi.send_error(scope, request.send, failure)
            error = ": ".join(str(failure.error[name]) for name in ("type", "message") if name in failure.error)
        except ClientDisconnect:
            await self._wait_for_thread(request)
            raise asyncio.CancelledError from None
        finally:
            server.request_log.record_request(request, job.caller, runner.release.version)
        if error:
            await server.after_failure()
        if result.tell() > stored.MAX_RESULT_BYTES:
            raise Conflict(f"the job ran, but its result exceeds {format_size(stored.MAX_RESULT_BYTES)}")
        status = TOO_EARLY if start.get("status") == ESCAPED_TOO_EARLY else request.status_code or 500
        pairs = [(name.decode("latin-1"), value.decode("latin-1")) for name, value in start.get("headers", ())]
        return ResponseHead(status, pairs, error or (f"it responded with status {status}" if status >= 400 else ""))

    async def _wait_for_thread(self, request: RequestTrace) -> None:
        request.scope["job"], deadline = CANCELLED, time.monotonic() + CANCEL_TIMEOUT_S
        while any(call.trace is request for call in threads.list_running_calls()):
            if time.monotonic() > deadline:
                self._report_fault(ReplicaError(ErrorKind.NEEDS_RESTART, "a cancelled job did not stop"))
                return
            await asyncio.sleep(0.02)


def is_in_job() -> bool:
    """A thread that the model has started belongs to no request, and is taken to work for the job.

    Raises Conflict in a job that was cancelled.
    """
    request = current_trace.get()
    if request and request.scope.get("job") == CANCELLED:
        raise Conflict("the job was cancelled")
    return request is None or "job" in request.scope


async def _call_store[T](call: Callable[[], T]) -> T:
    """An hour's result must not be lost to a short outage."""
    deadline = time.monotonic() + STORE_TIMEOUT_S
    while True:
        try:
            return await asyncio.to_thread(call)
        except ServiceError:
            if time.monotonic() > deadline:
                raise
            await asyncio.sleep(STORE_RETRY_DELAY_S)
