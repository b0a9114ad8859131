"""A request that fails with an error status."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any


class HTTPError(Exception):
    def __init__(self, status: int, message: str, *, headers: Mapping[str, str] | None = None, **details: Any) -> None:
        self.status = status
        self.headers = dict(headers or {})
        self.error = {"message": message, **details}


class CallNotStarted(HTTPError):
    """The call was still queued behind a model thread that is stuck, so another process can run it."""

    def __init__(self) -> None:
        super().__init__(503, "the replica is being replaced, and the call did not run; send it again")


class ReplicaLost(HTTPError):
    def __init__(self) -> None:
        super().__init__(502, "the model's replica was lost during the call, which may have run")
