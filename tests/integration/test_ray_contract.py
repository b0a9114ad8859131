"""Each private API of Ray that `ray_adapter/internals.py` uses, on a real grid."""

import inspect
import json
import sys
from pathlib import Path

from support import run_ray_driver

from cortexgrid_nb.runtime.ray_adapter import internals

SCRIPT = """
    import asyncio, builtins, json, os, time
    from ray import serve
    from cortexgrid_nb.runtime.ray_adapter import internals
    results, nodes = {}, {node["Labels"]["cortexgrid/name"]: node["NodeID"] for node in ray.nodes() if node["Alive"]}

    def wait_for_replicas(count):
        while True:
            app = internals.get_application_details().get("contract")
            replicas = app["deployments"]["probe"]["replicas"] if app and app["deployments"] else []
            if [replica["state"].value for replica in replicas] == ["RUNNING"] * count:
                return {replica["node_id"]: replica["replica_id"] for replica in replicas}
            time.sleep(0.02)

    @ray.remote(num_gpus=1, num_cpus=0, label_selector={"cortexgrid/name": "sim-3"})
    class Holder:
        def describe(self):
            return internals.get_assigned_gpu_id(), os.environ["CUDA_VISIBLE_DEVICES"]
    holders = [Holder.remote(), Holder.remote()]
    gpus = sorted(ray.get([holder.describe.remote() for holder in holders]))
    results["get_assigned_gpu_id"], results["reread_visible_devices"] = zip(*gpus)
    while internals.get_free_resources()[nodes["sim-3"]].get("GPU"):
        time.sleep(0.02)
    results["get_free_resources"] = internals.get_free_resources()[nodes["sim-3"]]["CPU"]

    class Probe:
        async def __init__(self):
            self.is_configured = False
            internals.intercept_ingress(self.configure_server, lambda: self.extra_count)
            self.extra_count = 0
        def configure_server(self, config):
            self.is_configured = callable(config.loaded_app.app) and hasattr(config.http_protocol_class, "on_body")
        async def describe_ingress(self):
            (actor,) = ray._private.worker.global_worker.actors.values()
            self.extra_count = 5
            self.extra_count, count = 0, actor.get_num_ongoing_requests()
            return self.is_configured, count
        def restore_print(self):
            builtins.print = None
            internals.restore_print()
            return builtins.print.__module__
        async def close_ingress(self):
            import psutil
            def count_listeners():
                return sum(socket.status == "LISTEN" for socket in psutil.Process().net_connections())
            count = count_listeners()
            internals.close_ingress()
            return count - count_listeners()
        def __call__(self, request):
            return ""

    def deploy(count):
        options = {"num_cpus": 0, "label_selector": {"ray.io/node-id": nodes["sim-1"]}}
        probe = internals.create_versioned_deployment(
            Probe, "1", name="probe", num_replicas=count, ray_actor_options=options, graceful_shutdown_wait_loop_s=0.01
        )
        serve.run_many([serve.RunTarget(probe.bind(), "contract", "/contract")], wait_for_applications_running=False)
        return wait_for_replicas(count)

    ray.get(internals.skip_actor_disassembly())
    def hash_actor_class(_):
        return ray._private.worker.global_worker.function_actor_manager.compute_collision_identifier(int).hex()
    serve_controller = serve.context._get_global_client()._controller
    results["skip_actor_disassembly"] = ray.get(serve_controller.__ray_call__.remote(hash_actor_class))
    internals.set_client_poll_interval(0.5)
    wait_for_application = serve.context._get_global_client()._wait_for_application_running
    assert "CLIENT_POLLING_INTERVAL_S" in wait_for_application.__code__.co_names
    results["set_client_poll_interval"] = wait_for_application.__globals__["CLIENT_POLLING_INTERVAL_S"]
    first = deploy(1)
    results["get_application_details"] = list(first) == [nodes["sim-1"]]
    ray.get(internals.steer_replicas("contract", [nodes["sim-2"]], first.values()))
    both = deploy(2)
    results["create_versioned_deployment"] = first.items() <= both.items()
    ray.get(internals.steer_replicas("contract", [], [both[nodes["sim-2"]]]))
    results["steer_replicas"] = list(deploy(1)) == [nodes["sim-2"]]
    handle = internals.get_deployment_handle("contract", "probe")
    results["get_deployment_handle"] = handle.deployment_name
    async def call_replica():
        results["intercept_ingress"] = await handle.describe_ingress.remote()
        results["restore_print"] = await handle.restore_print.remote()
        results["close_ingress"] = await handle.close_ingress.remote()
    asyncio.run(call_replica())
    ray.get(internals.set_control_loop_interval(3600))
    internals.delete_application("contract")
    results["set_control_loop_interval"] = ray.get(internals.set_control_loop_interval(None))  # ends the long sleep
    while "contract" in internals.get_application_details():
        time.sleep(0.02)
    results["delete_application"] = "contract" in serve.status().applications
    results["get_http_options"] = internals.get_http_options().port
    results["import_nvml"] = internals.import_nvml().nvmlMemory_v2 > 0
    results["get_serve_variables"] = internals.get_serve_variables()["RAY_SERVE_ENABLE_HA_PROXY"]
    expand = ray.remote(num_cpus=0)(lambda text: os.popen(f"echo {text}").read().strip())
    results["get_python_expression"] = ray.get(expand.remote(internals.get_python_expression()))
    print(json.dumps(results))
"""


def test_private_ray_api_behaves_as_the_adapter_expects(grid, shared_home):
    with run_ray_driver(shared_home, SCRIPT) as printed:
        results = json.loads(printed)
    assert results == {
        "get_assigned_gpu_id": [0, 1],
        "reread_visible_devices": ["GPU-sim-3-00-simulated", "GPU-sim-3-01-simulated"],
        "get_free_resources": 16,
        "get_application_details": True,
        "create_versioned_deployment": True,
        "steer_replicas": True,
        "get_deployment_handle": "probe",
        "restore_print": "builtins",
        "close_ingress": 1,
        "delete_application": False,
        "get_http_options": shared_home.read().port,
        "set_control_loop_interval": 3600,
        "set_client_poll_interval": 0.5,
        "skip_actor_disassembly": "",
        "import_nvml": True,
        "intercept_ingress": [True, 6],
        "get_serve_variables": "1",
        "get_python_expression": sys.executable,
    }
    functions = inspect.getmembers(internals, inspect.isfunction)
    names = {name for name, function in functions if function.__module__ == internals.__name__}
    assert names - results.keys() == {"start_worker_node", "reject_stranded_requests"}  # test_faults.py, test_hangs.py


def test_ray_only_writes_the_hash_that_is_skipped():
    package = Path(internals.ray.__file__).parent
    sources = [*package.glob("*.py"), *package.glob("_private/**/*.py"), *package.glob("serve/**/*.py")]
    lines = [line.strip() for path in sources for line in path.read_text().splitlines()]
    assert {line.partition("(")[0] for line in lines if '"collision_identifier"' in line} == {
        '"collision_identifier": self.compute_collision_identifier'
    }


def test_no_other_module_uses_private_ray_api():
    sources = Path(internals.__file__).parents[2].rglob("*.py")
    users = {path.name for path in sources if "ray._private" in (text := path.read_text()) or "serve._private" in text}
    assert users == {"internals.py", "fork_server.py"}  # the fork server only names modules to import ahead of time
