"""The one Serve replica class. It serves whichever model the controller names, on an HTTP server of its own."""

from __future__ import annotations

from cortexgrid_nb.runtime.http_server import start_event_loop
from cortexgrid_nb.runtime.messages import ReplicaSpec, Settings
from cortexgrid_nb.runtime.ray_adapter.nodes import get_node_ip
from cortexgrid_nb.runtime.replica.process import ReplicaProcess


class ModelReplica:
    def __init__(self, spec: ReplicaSpec, settings: Settings) -> None:
        node_ip = get_node_ip()

        async def run() -> None:
            await ReplicaProcess(spec, settings, node_ip).run()

        start_event_loop("requests", run)
