"""A call that the grid has stored, and runs whether or not its caller is still there."""

from __future__ import annotations

import asyncio
import contextlib
import math
import time
from collections.abc import Generator
from typing import Any

import requests
from pydantic import TypeAdapter

from cortexgrid_nb.calling.exchange import CONNECT_TIMEOUT_S, Address, Exchange, StreamDecoder, Target
from cortexgrid_nb.errors import Conflict, ServiceError, WaitTimeout
from cortexgrid_nb.presentation import get_presenter
from cortexgrid_nb.protocol import codec
from cortexgrid_nb.protocol.schemas import JOBS_ROUTE, NO_RESULT_HEADER
from cortexgrid_nb.protocol.sessions import create_session, translate_connection_errors
from cortexgrid_nb.records import ROUTE_ROOT, Duration, JobPhase, JobStatus, parse_duration

MAX_WAIT_S = 10
RESPONSE_TIMEOUT_S = 90
OUTAGE_TIMEOUT_S = 60
"""`result` survives a grid that restarts within this time."""


class Job:
    """Get one from `client.METHOD.submit(...)` or `grid.get_job(id)`."""

    def __init__(self, job_id: str, base_url: str, key: str | None) -> None:
        self.id, self.url = job_id, f"{base_url}{JOBS_ROUTE}/{job_id}"
        self._headers, self._session = {"Authorization": f"Bearer {key}"} if key else {}, create_session(base_url)

    @classmethod
    def from_response(cls, response: Any, address: Address | None) -> Job:
        assert address is not None
        return cls(response["id"], address.url.rsplit("/", 3)[0].removesuffix(ROUTE_ROOT), address.key)

    def status(self) -> JobStatus:
        """The phase and the progress."""
        return self._request_status("GET", 0)

    def result(self, timeout: Duration | None = None) -> Any:
        """Wait for the job, and return what the method returned: for a stream, a list. Raises what the call would."""
        status = self._wait_until_final(
            None if timeout is None else 0 if timeout == 0 else parse_duration("timeout", timeout)
        )
        exchange = self._create_exchange(status.model, status.endpoint[1:])
        if NO_RESULT_HEADER in (response := self._send_request("GET", "/result")).headers:
            error_type = Conflict if status.phase is JobPhase.CANCELLED else ServiceError
            raise error_type(f"job {self.id} of {status.model} has no result: {status.error}")
        if response.headers.get("content-type") == codec.STREAM_MEDIA_TYPE:
            return list(StreamDecoder(exchange).decode_chunk(response.content))
        if response.ok and response.headers.get("content-type") == "application/json":  # it was submitted as JSON
            return response.json()
        return exchange.decode_response(response.status_code, response.headers, response.content)

    def __await__(self) -> Generator[Any, None, Any]:
        """Like `result`, without blocking the event loop."""

        async def wait_for_result() -> Any:
            while True:
                with contextlib.suppress(WaitTimeout):
                    await asyncio.to_thread(self._wait_until_final, MAX_WAIT_S)
                    break
            return await asyncio.to_thread(self.result)

        return wait_for_result().__await__()

    def cancel(self) -> JobStatus:
        """A queued job never runs. A running one is interrupted, and a finished one keeps its result."""
        return self._request_status("DELETE", 0)

    def _wait_until_final(self, timeout: float | None) -> JobStatus:
        responded_at = time.monotonic()
        deadline = responded_at + (math.inf if timeout is None else timeout)
        while True:
            try:
                status = self._request_status("GET", min(max(deadline - time.monotonic(), 0), MAX_WAIT_S))
            except ServiceError as error:
                if error.status_code == 401 or time.monotonic() > min(deadline, responded_at + OUTAGE_TIMEOUT_S):
                    raise
                time.sleep(1)
                continue
            if status.phase.is_final:
                return status
            if (responded_at := time.monotonic()) >= deadline:
                raise WaitTimeout(
                    f"after {timeout:g} s, job {self.id} is still {status.phase}. The grid continues with it"
                )

    def _request_status(self, method: str, wait_s: float) -> JobStatus:
        response = self._send_request(method, f"?wait={wait_s:.3f}")
        if not response.ok:
            self._create_exchange("job", self.id).decode_response(response.status_code, {}, response.content)
        return TypeAdapter(JobStatus).validate_json(response.content)

    def _send_request(self, method: str, suffix: str) -> requests.Response:
        with translate_connection_errors("The grid", self.url):
            timeouts = (CONNECT_TIMEOUT_S, RESPONSE_TIMEOUT_S)
            return self._session.request(method, self.url + suffix, headers=self._headers, timeout=timeouts)

    def _create_exchange(self, model: str, method: str) -> Exchange:
        return Exchange(Target(model, lambda: Address(self.url, None), None), method, b"")

    def __repr__(self) -> str:
        return f"<Job {self.id}>"

    def __reduce__(self) -> Any:
        raise TypeError("a Job holds a connection and a key; pass its id")

    def _ipython_display_(self) -> None:
        get_presenter().show_job(self)
