"""A request that fails with an error status."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

TOO_EARLY = 425
"""A replica's response to a request that it will not run. The router then sends the request elsewhere."""
ESCAPED_TOO_EARLY = 599
"""Stands for a model's own 425 until the response has passed the router."""
MAX_REPLAYED_BYTES = 64 * 1024
"""The largest body that the router can send again. The caller of a larger one gets a 503."""


class HTTPError(Exception):
    def __init__(self, status: int, message: str, *, headers: Mapping[str, str] | None = None, **details: Any) -> None:
        self.status = status
        self.headers = dict(headers or {})
        self.error = {"message": message, **details}


class CallNotStarted(HTTPError):
    """No code of the model has seen the call, so another process can run it."""

    def __init__(self) -> None:
        super().__init__(503, "the replica is being replaced, and the call did not run; send it again")


class ReplicaLost(HTTPError):
    def __init__(self) -> None:
        message = "the model's replica was lost during the call, which may have run; `grid.list_events()` has the cause"
        super().__init__(502, message)
