"""Every use of Ray's private API. `tests/integration/test_ray_contract.py` has a test for each function."""

from __future__ import annotations

import asyncio
import builtins
import functools
import gc
import inspect
import os
from collections.abc import Callable, Collection, Sequence
from typing import Any

import ray
from ray import serve
from ray.serve._private import logging_utils
from ray.serve._private.router import SharedRouterLongPollClient
from ray.serve.context import _get_global_client
from ray.serve.exceptions import BackPressureError

_private: Any = ray._private
_serve_client: Any = serve._private.client
_create_deployment: Any = functools.cache(serve.deployment)  # each call pickles a router class


def get_assigned_gpu_id() -> int:
    """Return Ray's own index for this task's GPU. `ray.get_gpu_ids` gives the node's name for it, such as a UUID."""
    resource_ids = _private.worker.global_worker.core_worker.resource_ids()
    return int(next(ids[0][0] for name, ids in resource_ids.items() if name.partition("_group_")[0] == "GPU"))


def reread_visible_devices() -> None:
    """Ray records CUDA_VISIBLE_DEVICES on import, which for a forked worker happened in the fork server."""
    _private.worker.global_worker.original_visible_accelerator_ids = _private.utils.get_visible_accelerator_ids()


def get_free_resources() -> dict[str, dict[str, float]]:
    return dict(_private.state.available_resources_per_node())


def get_http_options() -> Any:
    """Return None if Serve is not running."""
    client: Any = _get_global_client(raise_if_no_controller_running=False)
    return client.http_config if client else None


def get_application_details() -> dict[str, Any]:
    """Return what `serve.status` reads. That call pickles a router class for each deployment, every time."""
    client: Any = _get_global_client(raise_if_no_controller_running=False)
    return client.get_serve_details()["applications"] if client else {}


def get_deployment_handle(app_name: str, deployment_name: str) -> Any:
    """Unlike the public call, this one does not block the event loop on Serve's controller."""
    return serve.get_deployment_handle(deployment_name, app_name, _check_exists=False, _record_telemetry=False)


def create_versioned_deployment(replica_class: type, version: str, **options: Any) -> Any:
    """Without a fixed version, Serve would restart every replica on any change."""
    return _create_deployment(replica_class).options(version=version, _internal=True, **options)


def set_client_poll_interval(interval_s: float) -> None:
    """Set how often `serve.run`, in this process, asks whether its application is running. The default is 1 s."""
    _serve_client.CLIENT_POLLING_INTERVAL_S = interval_s


def delete_application(app_name: str) -> None:
    """Do not wait for its replicas to stop."""
    serve.delete(app_name, _blocking=False)


def reject_stranded_requests(app_name: str, delays_s: Sequence[float], message: str) -> list[Any]:
    """After each delay, respond with 503 and `Retry-After: 0` to the requests that wait in a Python proxy for a replica
    of a deleted application. Serve would keep them for ever. Returns an ObjectRef for each proxy.
    """

    async def reject_in_proxy(proxy: Any, routers: Any) -> None:
        for delay_s in delays_s:
            await asyncio.sleep(delay_s)
            if any(endpoint.app_name == app_name for endpoint in proxy.proxy_router.endpoints):
                continue
            for router in [r for key, group in routers.items() if key.app_name == app_name for r in group]:
                queue = router._request_router
                for request in list(queue._pending_requests_to_fulfill) if queue else ():
                    if not request.future.done():
                        error = BackPressureError(0, 0, 503, retry_after_s=0)
                        error._message = message
                        request.future.set_exception(error)
                        queue._cancel_routing_task_for_pending_request(request)
                        queue._remove_pending_request_from_indices(request)

    def schedule_rejections(proxy: Any) -> None:
        if not hasattr(proxy, "proxy_router"):  # HAProxy's manager
            return
        # The proxy drops its handle with the route, after which only this registry leads to the router.
        if not getattr(proxy, "cortexgrid_registries", None):
            proxy.cortexgrid_registries = [o for o in gc.get_objects() if type(o) is SharedRouterLongPollClient]
        for registry in proxy.cortexgrid_registries:
            asyncio.run_coroutine_threadsafe(reject_in_proxy(proxy, registry.routers), registry.event_loop)

    client: Any = _get_global_client()
    proxies = ray.get(client._controller.get_proxies.remote())
    return [proxy.__ray_call__.remote(schedule_rejections) for proxy in proxies.values()]


def get_serve_variables() -> dict[str, str]:
    """Return the RAY_SERVE_* environment variables of Serve's controller."""

    def read_variables(_: Any) -> dict[str, str]:
        return {name: value for name, value in os.environ.items() if name.startswith("RAY_SERVE_")}

    client: Any = _get_global_client()
    return dict(ray.get(client._controller.__ray_call__.remote(read_variables)))


def set_control_loop_interval(interval_s: float | None) -> Any:
    """Set how long Serve's controller sleeps between its rounds; None restores its own setting.
    The sleep that is in progress ends at once.

    Returns an ObjectRef of the previous value.
    """

    def end_sleep(task: asyncio.Task[Any]) -> None:
        caller: Any = task.get_coro()
        while inspect.iscoroutine(callee := getattr(caller, "cr_await", None)):
            if (caller.__name__, callee.__name__) == ("run_control_loop", "sleep") and callee.cr_frame:
                future = callee.cr_frame.f_locals.get("future")
                if future and not future.done():
                    future.set_result(None)
            caller = callee

    def set_interval(controller: Any) -> float:
        constants = inspect.unwrap(controller.run_control_loop).__globals__
        previous_s = constants["CONTROL_LOOP_INTERVAL_S"]
        original_s = vars(controller).setdefault("cortexgrid_original_interval_s", previous_s)
        constants["CONTROL_LOOP_INTERVAL_S"] = interval_s or original_s
        for task in list(constants["run_background_task"].__globals__["_BACKGROUND_TASKS"]):
            task.get_loop().call_soon_threadsafe(end_sleep, task)
        return float(previous_s)

    client: Any = _get_global_client()
    return client._controller.__ray_call__.remote(set_interval)


def skip_actor_disassembly() -> Any:
    """For each replica, Serve's controller disassembles the actor class into a hash that nothing in Ray reads.
    That is a tenth of a start. Returns an ObjectRef.
    """

    def replace_hash(_: Any) -> None:
        ray.runtime_context.get_runtime_context().worker.function_actor_manager.compute_collision_identifier = (
            lambda _: b""
        )

    client: Any = _get_global_client()
    return client._controller.__ray_call__.remote(replace_hash)


def steer_replicas(app_name: str, start_nodes: Sequence[str], retained_ids: Collection[str]) -> Any:
    """Choose the nodes of an application's next replicas, and those that a scale-down keeps. Returns an ObjectRef.

    Serve gives all replicas of a deployment one selector, and chooses by itself which to stop. This wraps two methods
    of its scheduler, which behave as before for every other application. The function is nested so that it is pickled
    by value: Serve's controller may not have this package.
    """

    def install_hints(controller: Any) -> None:
        scheduler = controller.deployment_state_manager._deployment_scheduler
        if not hasattr(scheduler, "cortexgrid_hints"):
            hints: dict[str, tuple[list[str], set[str]]] = {}
            schedule_replica, get_replicas_to_stop = scheduler._schedule_replica, scheduler._get_replicas_to_stop

            def schedule_on_node(scheduling_request: Any, *args: Any, **kwargs: Any) -> Any:
                if nodes := hints.get(scheduling_request.replica_id.deployment_id.app_name, ([],))[0]:
                    selector = {"label_selector": {"ray.io/node-id": nodes.pop(0)}}
                    scheduling_request.actor_options = scheduling_request.actor_options | selector
                return schedule_replica(scheduling_request, *args, **kwargs)

            def select_unretained(deployment_id: Any, max_num_to_stop: int, *args: Any, **kwargs: Any) -> Any:
                if deployment_id.app_name not in hints:
                    return get_replicas_to_stop(deployment_id, max_num_to_stop, *args, **kwargs)
                retained = hints[deployment_id.app_name][1]
                replicas = get_replicas_to_stop(deployment_id, 2**31, *args, **kwargs)
                return set(sorted(replicas, key=lambda replica: replica.unique_id in retained)[:max_num_to_stop])

            scheduler.cortexgrid_hints = hints
            scheduler._schedule_replica, scheduler._get_replicas_to_stop = schedule_on_node, select_unretained
        scheduler.cortexgrid_hints[app_name] = (list(start_nodes), set(retained_ids))

    client: Any = _get_global_client()
    return client._controller.__ray_call__.remote(install_hints)


def intercept_ingress(configure_server: Callable[[Any], None], count_requests: Callable[[], int]) -> None:
    """In a replica that is starting: pass its uvicorn Config to `configure_server`, and add to its ongoing requests.

    The server is left alone if the cluster's owner has configured how Serve handles requests.
    """
    (actor,) = _private.worker.global_worker.actors.values()
    replica = actor._replica_impl
    start_servers, count_own_requests = replica._maybe_start_direct_ingress_servers, replica.get_num_ongoing_requests

    async def start_and_configure_servers() -> None:
        await start_servers()
        server, options = replica._direct_ingress_http_server, replica._http_options
        has_middleware = bool(os.environ.get("RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH"))
        if server and not (options.root_path or options.request_timeout_s or has_middleware):
            if not server.config.loaded:
                server.config.load()
            configure_server(server.config)

    if asyncio.get_running_loop() is replica._event_loop:
        replica._maybe_start_direct_ingress_servers = start_and_configure_servers
        replica.get_num_ongoing_requests = lambda: count_own_requests() + count_requests()


def close_ingress() -> None:
    """Make HAProxy send further requests elsewhere, as it does when a connection is refused but not when one is cut."""
    (actor,) = _private.worker.global_worker.actors.values()
    if server := actor._replica_impl._direct_ingress_http_server:
        for listener in server.servers:
            listener.close()
        for connection in list(server.server_state.connections):
            connection.shutdown()


def restore_print() -> None:
    """On clusters tuned for throughput, Serve turns prints into its own log lines."""
    builtins.print = logging_utils.buildin_print


def get_python_expression() -> str:
    """Return shell text that, in a worker's command, expands to the path of that node's Python."""
    arguments = r'tr "\0" "\n" </proc/$RAY_RAYLET_PID/cmdline'
    return rf"""$({arguments} | sed -n 's/^--python_worker_command=\([^ ]*\).*/\1/p')"""


def start_worker_node(head_address: str, **options: Any) -> Any:
    """Do what `ray start --address` does. That command cannot set the worker's command."""
    parameters = _private.parameter.RayParams(gcs_address=head_address, node_manager_port=0, **options)
    return _private.node.Node(parameters, head=False, shutdown_at_exit=False, spawn_reaper=False)


def import_nvml() -> Any:
    """Return Ray's copy of pynvml, since a cluster's nodes need no other package."""
    from ray._private.thirdparty import pynvml

    return pynvml
