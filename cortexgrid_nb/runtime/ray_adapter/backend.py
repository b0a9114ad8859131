"""`ServeBackend` on Ray."""

from __future__ import annotations

import asyncio
import json
import sys
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayActorError

from cortexgrid_nb.bundle.manifest import Manifest, Requirement
from cortexgrid_nb.placement.selectors import NODE_ID
from cortexgrid_nb.placement.snapshot import Node
from cortexgrid_nb.protocol.schemas import PROTOCOL, ControllerInfo, NodeDisk
from cortexgrid_nb.runtime.backend import ApplicationStatus, NodeResources
from cortexgrid_nb.runtime.messages import (
    NAMESPACE,
    ROUTER_NAME,
    NodeReport,
    ProcessId,
    ReplicaSpec,
    RouterReport,
    Routes,
    Settings,
)
from cortexgrid_nb.runtime.node import fork_server, packages
from cortexgrid_nb.runtime.node.output_file import FinalOutput
from cortexgrid_nb.runtime.ray_adapter import internals
from cortexgrid_nb.runtime.ray_adapter.applications import Applications, create_runtime_env
from cortexgrid_nb.runtime.ray_adapter.leases import Leases
from cortexgrid_nb.runtime.ray_adapter.nodes import read_nodes
from cortexgrid_nb.store.cache import Cache
from cortexgrid_nb.store.documents import Release
from cortexgrid_nb.store.store import Store


@ray.remote(num_cpus=0, max_calls=1, max_retries=0)
def _exit_worker() -> None:
    pass


class RayBackend:
    def __init__(self, settings: Settings, replica_class: type, monitor_class: type) -> None:
        self._settings, self._monitor_class = settings, monitor_class
        self._applications, self._leases = Applications(settings, replica_class), Leases()
        self._cache = Cache(Path(settings.cache), Store(settings.store))
        self._monitors: dict[str, Any] = {}
        self._gpu_counts: dict[str, int] = {}
        self._router: Any = None

    def get_info(self) -> ControllerInfo:
        return ControllerInfo(
            protocol=PROTOCOL, ray=ray.__version__, python=sys.version_info[:2], router_port=self._settings.port
        )

    async def preload_modules(self, modules: list[str], environment: dict[str, str] | None) -> None:
        if self._settings.local:
            await asyncio.to_thread(fork_server.preload_modules, modules, environment)
        else:
            for node in self._monitors:
                self._preload_on_node(node, modules)

    async def start_replica(self, spec: ReplicaSpec, release: Release, environment: dict[str, str] | None) -> None:
        manifest = await asyncio.to_thread(self._cache.read_document, release.bundle, Manifest)
        if self._settings.local:  # the server must first take the release's environment variables
            await self.preload_modules(manifest.imports, environment)
        runtime_env = self._create_runtime_env(manifest.imports, manifest.requirements)
        await self._applications.create_application(spec, runtime_env)

    async def delete_application(self, app_name: str) -> None:
        await self._applications.delete_application(app_name)

    async def list_applications(self) -> dict[str, ApplicationStatus]:
        return await self._applications.list_statuses()

    async def apply_routes(self, revision: str, routes: Routes) -> RouterReport:
        return await self._call_router("apply_routes", revision, routes)

    async def watch_routes(self, known: RouterReport | None, timeout_s: float) -> RouterReport:
        return await self._call_router("watch_routes", known, timeout_s)

    async def kill_replica(self, node: str, process: ProcessId) -> FinalOutput | None:
        output: FinalOutput | None = await self._call_monitor(node, "kill_process", process)
        return output

    async def list_nodes(self) -> list[NodeResources]:
        readings = await asyncio.to_thread(read_nodes)
        self._gpu_counts = {reading.node.id: reading.node.gpu_count for reading in readings}
        self._monitors = {node: monitor for node, monitor in self._monitors.items() if node in self._gpu_counts}
        return readings

    async def watch_node(
        self, node: str, replicas: Collection[ProcessId], holders: Collection[ProcessId], timeout_s: float
    ) -> NodeReport:
        report: NodeReport = await self._call_monitor(node, "watch_processes", list(replicas), list(holders), timeout_s)
        return report

    def stop_monitor(self, node: str) -> None:
        self._monitors.pop(node, None)  # Ray ends an actor whose last handle is gone

    async def request_capacity(self, bundles: list[dict[str, int]]) -> None:
        from ray.autoscaler.sdk import request_resources

        await asyncio.to_thread(request_resources, bundles=bundles)

    async def check_store(self, node: str) -> str:
        return str(await self._call_monitor(node, "check_store", self._settings.store))

    async def inspect_disk(self, node: str, trim: bool) -> NodeDisk:
        disk: NodeDisk = await self._call_monitor(node, "inspect_disk", trim)
        return disk

    async def list_leases(self) -> set[tuple[str, int]]:
        return await self._leases.recover_leases()

    async def acquire_lease(self, node: Node) -> int | None:
        return await self._leases.acquire_lease(node)

    async def release_lease(self, node: str, gpu_id: int) -> None:
        await self._leases.release_lease(node, gpu_id)

    async def _call_router(self, method_name: str, *arguments: object) -> RouterReport:
        router = self._router = self._router or await asyncio.to_thread(ray.get_actor, ROUTER_NAME, NAMESPACE)
        try:
            report: RouterReport = await getattr(router, method_name).remote(*arguments)
        except RayActorError:
            self._router = None
            raise
        return report

    async def _call_monitor(self, node: str, method_name: str, *arguments: object) -> Any:
        """A monitor starts on first use, and ends with this process."""
        if node not in self._monitors:
            options: Any = ray.remote(self._monitor_class).options(num_cpus=0, label_selector={NODE_ID: node})
            self._monitors[node] = options.remote(self._gpu_counts.get(node, 0), self._settings)
            if "py_modules" in create_runtime_env():  # on someone else's Ray, this starts the node's fork server
                self._preload_on_node(node, [])
        try:
            return await getattr(self._monitors[node], method_name).remote(*arguments)
        except RayActorError:
            self._monitors.pop(node, None)
            raise

    def _preload_on_node(self, node: str, modules: list[str]) -> None:
        """Start a worker as a replica's is started, so that the fork server imports `modules` for it."""
        runtime_env = self._create_runtime_env(modules, ())
        _exit_worker.options(runtime_env=runtime_env, label_selector={NODE_ID: node}).remote()

    def _create_runtime_env(self, imports: Sequence[str], requirements: Sequence[Requirement]) -> dict[str, Any]:
        runtime_env = create_runtime_env()
        overlay = str(packages.get_overlay_path("", requirements))
        needs = {"imports": imports, "cache": self._settings.default_cache, "overlay": overlay}
        runtime_env["env_vars"][fork_server.WORKER_VARIABLE] = json.dumps(needs)
        if "py_modules" in runtime_env:
            runtime_env["py_executable"] = f"{internals.get_python_expression()} -m {fork_server.__name__} --replica"
        return runtime_env
