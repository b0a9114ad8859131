"""Ray Serve, one application at a time. Its declarative API would replace everyone else's too."""

from __future__ import annotations

import asyncio
import re
from typing import Any

import ray
import requests
from ray import serve

from cortexgrid_nb.errors import InvalidRequest
from cortexgrid_nb.placement.selectors import NODE_ID
from cortexgrid_nb.placement.snapshot import WHOLE
from cortexgrid_nb.protocol.sessions import create_session
from cortexgrid_nb.records import MIB, ModelRef
from cortexgrid_nb.runtime.backend import ApplicationSpec, ApplicationStatus
from cortexgrid_nb.runtime.messages import MAX_QUEUED_REQUESTS, MODEL_DEPLOYMENT, Settings
from cortexgrid_nb.runtime.ray_adapter import internals
from cortexgrid_nb.runtime.serve_settings import REPLICA_VARIABLES

DEPLOYMENT_OPTIONS: dict[str, Any] = {
    # Requests queue in the replica, where they can be batched and counted, and never in a proxy.
    "max_ongoing_requests": 2 * MAX_QUEUED_REQUESTS,
    # Serve's wait covers proxies that still route to a stopping replica. The controller ends idle ones sooner.
    "graceful_shutdown_wait_loop_s": 2,
    # The controller decides when a call has run for too long, so Serve's own limits are out of reach.
    "graceful_shutdown_timeout_s": 86_400,
    "health_check_timeout_s": 86_400,
    "health_check_period_s": 5,
    "logging_config": {"enable_access_log": False, "log_level": "WARNING"},
}
SHORT_INTERVAL_S, SHORT_INTERVAL_DURATION_S = 0.01, 1.5
LOCAL_IDLE_INTERVAL_S = 0.5
ROUTE_PROPAGATION_DELAY_S = 1.0
REJECTION_DELAYS_S = (0.1, 0.4, 1.5, 8, 50)
"""A proxy usually learns of a deleted route within the first of these."""


def get_idle_interval(settings: Settings) -> float | None:
    """A cluster's Serve may have other users, so it keeps its own setting."""
    return LOCAL_IDLE_INTERVAL_S if settings.local else None


def create_runtime_env() -> dict[str, Any]:
    """For the gateway and the replicas. Only on someone else's Ray does this package arrive as `py_modules`."""
    # Named here, or Serve would take the controller's, and restart the replicas when a newer one adopts them.
    if modules := ray.get_runtime_context().runtime_env.get("py_modules"):
        return {"py_modules": modules, "env_vars": dict(REPLICA_VARIABLES)}
    return {"env_vars": {}}


class Applications:
    def __init__(self, settings: Settings, replica_class: type) -> None:
        self._settings, self._replica_class = settings, replica_class
        self._details: asyncio.Future[dict[str, Any]] | None = None
        self._interval_reset: asyncio.TimerHandle | None = None
        self._steered_apps: set[str] = set()

    async def apply_application(self, application: ApplicationSpec) -> None:
        self._shorten_control_loop_interval()
        spec, ref = application.replica_spec, application.replica_spec.ref
        # Serve's scheduler is left alone for a model that has only ever had one replica.
        if application.replica_count > 1 or application.has_surplus_replicas or ref.app_name in self._steered_apps:
            self._steered_apps.add(ref.app_name)
            hints = (ref.app_name, application.start_nodes, application.retained_replicas)
            await (await asyncio.to_thread(internals.steer_replicas, *hints))
        options = {
            "num_cpus": spec.cpus / WHOLE,
            "label_selector": {NODE_ID: spec.node},
            "runtime_env": spec.runtime_env,
        }
        deployment = internals.create_versioned_deployment(
            self._replica_class,
            spec.id,
            name=MODEL_DEPLOYMENT,
            num_replicas=application.replica_count,
            ray_actor_options=options | ({"memory": spec.ram_mib * MIB} if spec.ram_mib else {}),
            max_surge_percent=100 if application.surge else 0,
            **DEPLOYMENT_OPTIONS,
        )
        route = ref.route if application.routed else None
        target = serve.RunTarget(deployment.bind(spec, self._settings), ref.app_name, route)
        await asyncio.to_thread(
            serve.run_many, [target], wait_for_ingress_deployment_creation=False, wait_for_applications_running=False
        )
        self._details = None

    async def delete_application(self, ref: ModelRef) -> None:
        self._shorten_control_loop_interval()
        await asyncio.to_thread(internals.delete_application, ref.app_name)
        self._details = None
        message = f"{ref} was stopped before this request reached it; send the request again"
        await asyncio.to_thread(internals.reject_stranded_requests, ref.app_name, REJECTION_DELAYS_S, message)

    async def list_statuses(self) -> dict[ModelRef, ApplicationStatus]:
        """Callers that ask at the same time share one request to Serve's controller."""
        if self._details is None or self._details.done():
            self._details = asyncio.ensure_future(asyncio.to_thread(internals.get_application_details))
        statuses = {}
        for name, app in (await asyncio.shield(self._details)).items():
            if (ref := _parse_app_name(name)) and app["deployments"].keys() <= {MODEL_DEPLOYMENT}:
                statuses[ref] = _parse_status(app)
        return statuses

    async def is_routed(self, ref: ModelRef) -> bool:
        def read_routes() -> str:
            http = internals.get_http_options()
            host = "127.0.0.1" if http.host in (None, "0.0.0.0", "::") else http.host
            with create_session(url := f"http://{host}:{http.port}/-/routes") as session:
                return session.get(url, timeout=5).text

        try:
            return f'"{ref.route}"' in await asyncio.to_thread(read_routes)
        except requests.RequestException:  # this node has no proxy to ask
            await asyncio.sleep(ROUTE_PROPAGATION_DELAY_S)
            return False

    def _shorten_control_loop_interval(self) -> None:
        """Each step of a change waits for a round of Serve's controller, and each round costs an idle grid CPU."""

        def reset_interval() -> None:
            self._interval_reset = None
            internals.set_control_loop_interval(get_idle_interval(self._settings))

        if self._interval_reset:
            self._interval_reset.cancel()
        else:
            internals.set_control_loop_interval(SHORT_INTERVAL_S)
        self._interval_reset = asyncio.get_running_loop().call_later(SHORT_INTERVAL_DURATION_S, reset_interval)


def _parse_app_name(name: str) -> ModelRef | None:
    parts = re.split("__(?!_)", name)  # a part may end in "_", but none starts with it
    try:
        return ModelRef(*parts) if len(parts) == 3 else None
    except InvalidRequest:
        return None


def _parse_status(app: dict[str, Any]) -> ApplicationStatus:
    deployment = app["deployments"].get(MODEL_DEPLOYMENT, {"replicas": [], "message": ""})
    states = {replica["replica_id"]: replica["state"].value for replica in deployment["replicas"]}
    error = (deployment["message"] or app["message"]) if app["status"] == "DEPLOY_FAILED" else ""
    return ApplicationStatus(
        running_replicas=frozenset(key for key, state in states.items() if state == "RUNNING"),
        live_replicas=frozenset(key for key, state in states.items() if state in ("RUNNING", "UPDATING", "RECOVERING")),
        all_replicas=frozenset(states),
        is_changing=app["status"] == "DEPLOYING" or "UPDATING" in states.values(),
        error="\n".join(error.strip().splitlines()[-8:]),
    )
