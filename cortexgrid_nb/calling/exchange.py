"""The protocol of one call, without I/O. The synchronous and the asynchronous transport both drive it."""

from __future__ import annotations

import json
import math
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from cortexgrid_nb.calling.call_body import StreamedBody
from cortexgrid_nb.calling.call_body import encode_call as encode_call
from cortexgrid_nb.errors import CortexGridError, InvalidRequest, ModelError, NotFound, ServiceError, WaitTimeout
from cortexgrid_nb.protocol import codec
from cortexgrid_nb.protocol.schemas import ERROR_KEY, HANDLED_HEADER, MAP_SIZE_HEADER

if TYPE_CHECKING:
    from cortexgrid_nb.bundle.manifest import Endpoint

CONNECT_TIMEOUT_S = 5
MAX_IDLE_CONNECTION_S = 4
"""Shorter than the keep-alive of common proxies, which could close a connection just as a request is sent on it."""
RETRY_DELAY_S = 0.2
LOST_REPLICA_HINT = "Its replica may have died or been ended; `grid.list_events()` has the cause"
ERROR_TYPES: dict[int, type[CortexGridError]] = {401: ServiceError, 404: NotFound, 429: ServiceError, 504: WaitTimeout}


class Address(NamedTuple):
    url: str
    key: str | None


@dataclass
class Target:
    """The model that a client calls."""

    name: str
    locate: Callable[[], Address]
    """May block. It is called again after a 401."""
    list_endpoints: Callable[[], tuple[Endpoint, ...]] | None
    """None in a replica, where an unknown method fails when it is called."""
    timeout: float | None = None
    is_on_grid: bool = True
    """Whether a bundle can refer to the model by `name`."""
    address: Address | None = None

    def __post_init__(self) -> None:
        timeout = self.timeout
        if timeout is not None and not (isinstance(timeout, int | float) and 0 < timeout < math.inf):
            raise InvalidRequest(f"timeout must be more than 0 seconds, or None, not {timeout!r}")

    def get_address(self, *, refresh: bool = False) -> Address:
        if refresh or self.address is None:
            self.address = self.locate()
        return self.address


class MapResponse(NamedTuple):
    outcomes: list[tuple[Any, CortexGridError | None]]
    """For each call, its result and its error."""


class Exchange:
    """One request, which is sent again only while it is certain not to have run."""

    def __init__(
        self, target: Target, method: str, body: bytes | StreamedBody, media_type: str = codec.MEDIA_TYPE
    ) -> None:
        self.target, self.method, self.body = target, method, body
        self.needs_new_address = target.address is None
        self.is_job = False
        self.map_size = 1
        """How many calls the method takes in one request, according to its response."""
        self._media_type = codec.FILES_MEDIA_TYPE if isinstance(body, StreamedBody) else media_type
        self._has_refreshed_key = self.needs_new_address
        self._deadline = None if target.timeout is None else time.monotonic() + target.timeout

    def create_request(self) -> tuple[str, dict[str, str]]:
        """Return the URL and the headers. This blocks if `needs_new_address`."""
        url, key = self.target.get_address(refresh=self.needs_new_address)
        self.needs_new_address = False
        headers = {"Content-Type": self._media_type, "Content-Length": str(len(self.body))}
        headers |= {"Prefer": "respond-async"} if self.is_job else {}
        return f"{url}/{self.method}", headers | ({"Authorization": f"Bearer {key}"} if key else {})

    def get_remaining_s(self) -> float | None:
        if self._deadline is None:
            return None
        if (remaining_s := self._deadline - time.monotonic()) <= 0:
            raise self.create_timeout_error()
        return remaining_s

    def get_retry_delay(self, status: int, headers: Mapping[str, str]) -> float | None:
        """Return how long to wait before sending the request again, or None if this response is final."""
        if status == 200 or HANDLED_HEADER in headers:
            return None
        if status == 401 and not self._has_refreshed_key:  # the key was rotated, or the model was deployed anew
            self._has_refreshed_key = self.needs_new_address = True
            return 0
        has_not_run = status == 503 and headers.get("retry-after") == "0"  # too large for the router to send again
        return RETRY_DELAY_S if has_not_run else None

    def decode_response(self, status: int, headers: Mapping[str, str], body: bytes) -> Any:
        media_type = headers.get("content-type", "")
        self.map_size = int(headers.get(MAP_SIZE_HEADER, 1))
        if status == 202 and self.is_job:
            return json.loads(body)
        if status == 200 and media_type == codec.MEDIA_TYPE:
            return codec.unpack(body)
        if status == 200 and media_type == codec.MAP_MEDIA_TYPE:
            results, failure = codec.unpack(body)
            outcomes = [*results, failure, *failure[1].pop("later_outcomes", ())] if failure else results
            return MapResponse(
                [(codec.unpack(o), None) if isinstance(o, bytes) else (None, self.create_error(*o)) for o in outcomes]
            )
        if ERROR_KEY.encode() in body[:30]:
            raise self.create_error(status, json.loads(body)[ERROR_KEY])
        text = body[:200].decode(errors="replace").strip()
        if HANDLED_HEADER not in headers:
            message = f"a proxy returned {status} for {self.target.name}: {text}"
            if status >= 500:
                raise self._create_lost_call_error(message, status)
            raise self._annotate_error(ServiceError(message), status)
        if status >= 400:
            raise self.create_error(status, {"message": f"{self.method} responded with status {status}: {text}"})
        return json.loads(body) if media_type.startswith("application/json") and body else body

    def create_error(self, status: int, fields: Mapping[str, Any]) -> CortexGridError:
        if "type" in fields:
            error = ModelError.create(fields["type"], fields["message"], fields["traceback"])
            return self._annotate_error(error, status)
        error_type = ERROR_TYPES.get(status, InvalidRequest if 400 <= status < 500 else ServiceError)
        return self._annotate_error(error_type(fields["message"]), status)

    def create_timeout_error(self) -> CortexGridError:
        message = f"{self.target.name}.{self.method} sent nothing within timeout={self.target.timeout:g} s"
        return self._annotate_error(WaitTimeout(f"{message}; the call may still run"), None)

    def create_disconnect_error(self) -> CortexGridError:
        """HAProxy responds with 502 if a replica dies, but just closes a connection that it has served before."""
        message = f"the connection closed before {self.target.name}.{self.method} had sent its whole response"
        return self._create_lost_call_error(message, None)

    def _create_lost_call_error(self, cause: str, status: int | None) -> CortexGridError:
        error = ServiceError(f"{cause}. The call may have run, and was not repeated. {LOST_REPLICA_HINT}")
        return self._annotate_error(error, status)

    def _annotate_error(self, error: CortexGridError, status: int | None) -> CortexGridError:
        error.endpoint, error.status_code = f"{self.target.name}.{self.method}", status
        return error


class StreamDecoder:
    def __init__(self, exchange: Exchange) -> None:
        self._exchange, self._frames = exchange, codec.create_unpacker()
        self._is_complete = False

    def decode_chunk(self, chunk: bytes) -> Iterator[Any]:
        self._frames.feed(chunk)
        for kind, value in self._frames:
            if kind == "error":
                raise self._exchange.create_error(value.get("status", 500), value)
            if kind == "end":
                self._is_complete = True
            else:
                yield value

    def check_complete(self) -> None:
        if not self._is_complete:
            raise ServiceError(f"the stream from {self._exchange.target.name} ended early. {LOST_REPLICA_HINT}")
