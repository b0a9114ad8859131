"""Ray Serve, which hosts each replica as an application that has no route and is never updated."""

from __future__ import annotations

import asyncio
import functools
import re
from typing import Any

import ray
from ray import serve

from cortexgrid_nb.placement.selectors import NODE_ID
from cortexgrid_nb.placement.snapshot import WHOLE
from cortexgrid_nb.records import MIB
from cortexgrid_nb.runtime.backend import ApplicationStatus
from cortexgrid_nb.runtime.messages import REPLICA_MARK, ReplicaSpec, Settings

DEPLOYMENT_OPTIONS: dict[str, Any] = {
    "graceful_shutdown_wait_loop_s": 0.01,  # the controller has drained it
    "health_check_timeout_s": 86_400,  # the controller decides when a call has run for too long
    "logging_config": {"enable_access_log": False, "log_level": "WARNING"},
}
REPLICA_VARIABLES = {"RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "60000", "RAY_SERVE_LOG_TO_STDERR": "1"}
"""Serve sees no request of a replica, so it has no metrics to export. Without the second, it may replace `print`."""
OWN_APP_NAME = re.compile(rf".+{REPLICA_MARK}[0-9a-f]{{16}}")


def create_runtime_env() -> dict[str, Any]:
    """Only on someone else's Ray does this package arrive as `py_modules`."""
    if modules := ray.get_runtime_context().runtime_env.get("py_modules"):
        return {"py_modules": modules, "env_vars": dict(REPLICA_VARIABLES)}
    return {"env_vars": {}}


def start_application(application: Any, name: str, route: str | None) -> None:
    target = serve.RunTarget(application, name, route)
    serve.run_many([target], wait_for_ingress_deployment_creation=False, wait_for_applications_running=False)


class Applications:
    def __init__(self, settings: Settings, replica_class: type) -> None:
        self._settings, self._replica_class = settings, replica_class
        self._serve_start: asyncio.Task[None] | None = None

    async def create_application(self, spec: ReplicaSpec, runtime_env: dict[str, Any]) -> None:
        await self._start_serve()
        assignment = spec.assignment
        options = {"num_cpus": assignment.cpus / WHOLE, "label_selector": {NODE_ID: assignment.node}}
        options |= {"runtime_env": runtime_env} | ({"memory": assignment.ram_mib * MIB} if assignment.ram_mib else {})
        application = self._deployment.options(ray_actor_options=options).bind(spec, self._settings)
        await asyncio.to_thread(start_application, application, spec.app_name, None)

    async def delete_application(self, app_name: str) -> None:
        await self._start_serve()
        await asyncio.to_thread(serve.delete, app_name, False)  # it does not wait for the replica to stop

    async def list_statuses(self) -> dict[str, ApplicationStatus]:
        await self._start_serve()
        statuses = {}
        for name, app in (await asyncio.to_thread(serve.status)).applications.items():
            if OWN_APP_NAME.fullmatch(name):
                message = next((d.message for d in app.deployments.values() if d.message), app.message)
                statuses[name] = ApplicationStatus(
                    is_running=app.status == "RUNNING",
                    is_deleting=app.status == "DELETING",
                    error="\n".join(message.strip().splitlines()[-8:]) if app.status == "DEPLOY_FAILED" else "",
                )
        return statuses

    @functools.cached_property
    def _deployment(self) -> Any:
        return serve.deployment(self._replica_class, name="model", **DEPLOYMENT_OPTIONS)

    async def _start_serve(self) -> None:
        """Where this package runs Ray, Serve needs no proxy. On an existing Ray, the launch job has started Serve."""
        if not self._settings.proxy_port:
            if self._serve_start is None or (self._serve_start.done() and self._serve_start.exception()):
                self._serve_start = asyncio.create_task(asyncio.to_thread(serve.start, proxy_location="Disabled"))
            await asyncio.shield(self._serve_start)
