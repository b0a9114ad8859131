"""The gateway as a Serve deployment."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncIterator
from typing import Any

from ray import serve
from starlette.types import Message

from cortexgrid_nb.runtime.gateway.app import Gateway
from cortexgrid_nb.runtime.ray_adapter.forwarding import run_forwarded
from cortexgrid_nb.runtime.ray_adapter.ingress import bypass_request_wrapper


@serve.ingress()
class GatewayReplica:
    async def __init__(self) -> None:  # type: ignore[misc]
        self._gateway = Gateway()
        bypass_request_wrapper(self._gateway)

    def __serve_build_asgi_app__(self) -> Gateway:
        return self._gateway

    async def handle_forwarded(self, scope: dict[str, Any], body: bytes) -> AsyncIterator[Message]:
        async with contextlib.aclosing(run_forwarded(self._gateway, scope, body)) as messages:
            async for message in messages:
                yield message
