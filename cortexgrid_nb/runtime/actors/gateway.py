"""The gateway as a Ray actor, and the Serve application that leads to the router on an existing Ray."""

from __future__ import annotations

import asyncio
from pathlib import Path

from ray import serve
from starlette.types import ASGIApp, Receive, Scope, Send

from cortexgrid_nb.relay import Relay, RelayFailed
from cortexgrid_nb.runtime import asgi
from cortexgrid_nb.runtime.backend import SystemClock
from cortexgrid_nb.runtime.gateway.app import Gateway
from cortexgrid_nb.runtime.http_error import ReplicaLost
from cortexgrid_nb.runtime.http_server import serve_http, start_event_loop
from cortexgrid_nb.runtime.messages import Settings
from cortexgrid_nb.runtime.ports import create_listener, format_address
from cortexgrid_nb.runtime.ray_adapter.controller_link import ActorLink
from cortexgrid_nb.store.store import Store


class GridGateway:
    def __init__(self, settings: Settings) -> None:
        Path(settings.gateway_socket).unlink(missing_ok=True)
        listener = create_listener(settings.gateway_socket)

        async def run() -> None:
            gateway = Gateway(ActorLink(), SystemClock(), Relay(settings.internal_socket), Store(settings.store))
            await asyncio.gather(gateway.queue.run(), serve_http(gateway, listener))

        start_event_loop("gateway", run)


@serve.ingress()
class ProxyRelay:
    """Keeps the URLs at the port of Serve's own proxy working."""

    def __init__(self, router_port: int) -> None:
        self._relay = Relay(format_address("127.0.0.1", router_port))

    def __serve_build_asgi_app__(self) -> ASGIApp:
        async def relay_request(scope: Scope, receive: Receive, send: Send) -> None:
            if scope["type"] == "lifespan":
                return await asgi.complete_lifespan(receive, send)
            try:
                return await self._relay.relay_request(scope, receive, send)
            except RelayFailed:
                return await asgi.send_error(scope, send, ReplicaLost())

        return relay_request
