"""The one Serve replica class. It serves whichever model the controller names."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncIterator
from typing import Any

import ray
from ray import serve
from starlette.types import Message

from cortexgrid_nb.runtime.messages import ReplicaSpec, Settings
from cortexgrid_nb.runtime.ray_adapter.forwarding import run_forwarded
from cortexgrid_nb.runtime.ray_adapter.ingress import bypass_request_wrapper
from cortexgrid_nb.runtime.replica.http.server import ReplicaServer
from cortexgrid_nb.runtime.replica.lifecycle import ReplicaLifecycle


@serve.ingress()
class ModelReplica:
    async def __init__(self, spec: ReplicaSpec, settings: Settings) -> None:  # type: ignore[misc]
        replica_id, node = serve.get_replica_context().replica_id.unique_id, ray.get_runtime_context().get_node_id()
        self._lifecycle = ReplicaLifecycle(replica_id, node, spec, settings)
        bypass_request_wrapper(self._lifecycle.server)
        await self._lifecycle.start()

    def __serve_build_asgi_app__(self) -> ReplicaServer:
        return self._lifecycle.server

    async def handle_forwarded(self, scope: dict[str, Any], body: bytes) -> AsyncIterator[Message]:
        async with contextlib.aclosing(run_forwarded(self._lifecycle.server, scope, body)) as messages:
            async for message in messages:
                yield message
