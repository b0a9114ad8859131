"""Starts, or upgrades, the router, the gateway and the controller. On an existing Ray this runs as a Ray job."""

from __future__ import annotations

import contextlib
import os
import sys
import tempfile
import time
from typing import Any

import ray
from ray import serve
from ray.exceptions import RayError

from cortexgrid_nb.errors import NotFound, StoreError
from cortexgrid_nb.placement.selectors import ON_HEAD
from cortexgrid_nb.protocol.schemas import PROTOCOL
from cortexgrid_nb.records import ROUTE_ROOT
from cortexgrid_nb.runtime.actors.controller import GridController
from cortexgrid_nb.runtime.actors.gateway import GridGateway, ProxyRelay
from cortexgrid_nb.runtime.actors.router import GridRouter
from cortexgrid_nb.runtime.messages import (
    CONTROLLER_NAME,
    GATEWAY_NAME,
    MAX_QUEUED_REQUESTS,
    NAMESPACE,
    ROUTER_NAME,
    Settings,
)
from cortexgrid_nb.runtime.node.fork_server import NODE_CACHE_VARIABLE
from cortexgrid_nb.runtime.ports import find_free_port, is_port_free
from cortexgrid_nb.runtime.ray_adapter.applications import DEPLOYMENT_OPTIONS, create_runtime_env
from cortexgrid_nb.store.documents import ROUTER_PORT_KEY, read_deployment_records
from cortexgrid_nb.store.store import Store

PROBE_TIMEOUT_S = 60
DEFAULT_CACHE = "~/.cache/cortexgrid"
PROXY_RELAY_APP = "cortexgrid"
ACTOR_CLASSES = {ROUTER_NAME: GridRouter, GATEWAY_NAME: GridGateway, CONTROLLER_NAME: GridController}


def launch_control_plane(settings: Settings) -> None:
    """Start each actor that does not exist."""
    actors: dict[str, Any] = {}
    for name, actor_class in ACTOR_CLASSES.items():
        options = {"name": name, "namespace": NAMESPACE, "lifetime": "detached", "max_restarts": -1}
        options |= ON_HEAD | ({} if name == GATEWAY_NAME else {"max_concurrency": 100_000})
        actors[name] = _find_actor(name) or ray.remote(actor_class).options(**options).remote(settings)
    ray.get([actors[ROUTER_NAME].get_settings.remote(), actors[CONTROLLER_NAME].wait_until_ready.remote()])


def wait_for_controller() -> Any:
    deadline = time.monotonic() + PROBE_TIMEOUT_S
    while (controller := _find_actor(CONTROLLER_NAME)) is None:
        if time.monotonic() > deadline:
            sys.exit("This Ray cluster has no grid. Give the address that `cortexgrid-nb head` prints.")
        time.sleep(0.1)
    return controller


def describe_controller(controller: Any) -> tuple[str, int, bool]:
    """Return the store and the protocol of any release's controller, and whether it has started."""

    def read_attributes(actor: Any) -> tuple[str, int, bool]:
        credential = getattr(actor, "credential", None) or getattr(actor, "_credential", None)
        return actor._settings.store, getattr(actor, "protocol", 1), bool(credential)

    # The handle of an actor whose class this release cannot import accepts only keyword arguments.
    description: tuple[str, int, bool] = ray.get(
        controller.__ray_call__.remote(fn=read_attributes), timeout=PROBE_TIMEOUT_S
    )
    return description


def read_settings() -> Settings | None:
    """Return the settings of the running grid, or None if it has no router that responds."""
    with contextlib.suppress(RayError):
        if router := _find_actor(ROUTER_NAME):
            settings: Settings = ray.get(router.get_settings.remote(), timeout=PROBE_TIMEOUT_S)
            return settings
    return None


def _find_actor(name: str) -> Any:
    with contextlib.suppress(ValueError):
        return ray.get_actor(name, NAMESPACE)
    return None


def _end_actors(*names: str) -> None:
    for name in names:
        if actor := _find_actor(name):
            ray.kill(actor)


def _end_outdated_grid(store_uri: str) -> None:
    """End a controller that does not respond, or every process of a grid of an older release."""
    if (controller := _find_actor(CONTROLLER_NAME)) is None:
        return
    try:
        its_store, protocol, has_started = describe_controller(controller)
    except RayError:
        _end_actors(CONTROLLER_NAME)
        return
    if has_started and its_store != store_uri:
        sys.exit(f"this cluster's grid was started with another store than {store_uri}")
    if protocol < PROTOCOL or its_store != store_uri:
        _end_actors(*reversed(ACTOR_CLASSES))
        # Until protocol 3 a model was one application, named like its record.
        names = {record.ref.app_name for record in read_deployment_records(Store(store_uri))} | {PROXY_RELAY_APP}
        for name in names & serve.status().applications.keys():
            serve.delete(name, False)
        deadline = time.monotonic() + PROBE_TIMEOUT_S
        while names & serve.status().applications.keys() and time.monotonic() < deadline:
            time.sleep(0.1)


def _choose_router_port(store: Store) -> int:
    """Keep the port of the previous launch, since it is part of the models' URLs."""
    port = 0
    with contextlib.suppress(NotFound, StoreError):
        port = store.read(ROUTER_PORT_KEY, int)
    deadline = time.monotonic() + 5
    while port and not is_port_free(port) and time.monotonic() < deadline:  # the previous router is exiting
        time.sleep(0.05)
    store.write(ROUTER_PORT_KEY, port := find_free_port(port))
    return port


def _create_settings(store_uri: str, host: str, proxy_port: int) -> Settings:
    """This runs on the head, where the router will."""
    cache, directory = os.environ.get(NODE_CACHE_VARIABLE, DEFAULT_CACHE), tempfile.mkdtemp(prefix="cg", dir="/tmp")
    port = _choose_router_port(Store(store_uri))
    return Settings(store_uri, cache, directory, host, port, ray.util.get_node_ip_address(), proxy_port)


def launch_on_existing_ray(store_uri: str, host: str, proxy_port: int) -> None:
    """`host` and `proxy_port` configure Serve only if it is not running."""
    _end_outdated_grid(store_uri)
    if (settings := read_settings()) is None:
        _end_actors(*ACTOR_CLASSES)
        settings = ray.get(ray.remote(_create_settings).options(**ON_HEAD).remote(store_uri, host, proxy_port))
    if settings.proxy_port:
        serve.start(http_options={"host": host, "port": proxy_port})
    launch_control_plane(settings)
    if settings.proxy_port and PROXY_RELAY_APP not in serve.status().applications:
        options = ON_HEAD | {"runtime_env": create_runtime_env()}
        relay = serve.deployment(
            ProxyRelay, ray_actor_options=options, max_ongoing_requests=10 * MAX_QUEUED_REQUESTS, **DEPLOYMENT_OPTIONS
        )
        serve.run(relay.bind(settings.port), name=PROXY_RELAY_APP, route_prefix=ROUTE_ROOT)


if __name__ == "__main__":
    ray.init(address="auto")
    launch_on_existing_ray(sys.argv[1], sys.argv[2], int(sys.argv[3]))
