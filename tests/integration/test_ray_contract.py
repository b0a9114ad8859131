"""Each private API of Ray that `ray_adapter/internals.py` uses, on a real grid."""

import ast
import re
import sys
from pathlib import Path

import pytest
from support import run_ray_driver

from cortexgrid_nb.runtime.ray_adapter import internals

HOLD_GPUS = """
    import os, time
    from cortexgrid_nb.runtime.ray_adapter import internals
    @ray.remote(num_gpus=1, num_cpus=0, label_selector={"cortexgrid/name": "sim-3"})
    class Holder:
        def describe(self):
            return internals.get_assigned_gpu_id(), os.environ["CUDA_VISIBLE_DEVICES"]
    holders = [Holder.remote(), Holder.remote()]
    gpus = sorted(ray.get([holder.describe.remote() for holder in holders]))
    (node,) = [node["NodeID"] for node in ray.nodes() if node["Labels"]["cortexgrid/name"] == "sim-3"]
    while (free := internals.get_free_resources()[node]).get("GPU"):
        time.sleep(0.02)
    expand = ray.remote(num_cpus=0)(lambda text: os.popen(f"echo {text}").read().strip())
    print((gpus, free["CPU"], ray.get(expand.remote(internals.get_python_expression()))))
"""


@pytest.fixture
def results(grid, shared_home, cache={}):  # noqa: B006
    if not cache:
        with run_ray_driver(shared_home, HOLD_GPUS) as printed:
            cache.update(zip(("gpus", "free_cpus", "python"), ast.literal_eval(printed), strict=True))
    return cache


def test_resource_ids_give_rays_own_gpu_index(results):
    assert [gpu_id for gpu_id, _ in results["gpus"]] == [0, 1]


def test_forked_worker_maps_gpu_ids_to_its_nodes_devices(results):
    assert [devices for _, devices in results["gpus"]] == ["GPU-sim-3-00-simulated", "GPU-sim-3-01-simulated"]


def test_free_resources_are_listed_by_node(results):
    assert results["free_cpus"] == 16


def test_python_expression_names_the_nodes_interpreter(results):
    assert results["python"] == sys.executable


def test_only_five_private_symbols_of_ray_are_used():
    """`RayParams` and `Node` are run by the tests in which a node joins."""
    sources = {path: path.read_text() for path in Path(internals.__file__).parents[2].rglob("*.py")}
    assert [path.name for path, text in sources.items() if re.search(r"(ray|serve)\._(priv|comm)", text)] == [
        "internals.py"
    ]
    assert set(re.findall(r"_private\.([\w.]+)", sources[Path(internals.__file__)])) == {
        "worker.global_worker.core_worker.resource_ids",
        "worker.global_worker.original_visible_accelerator_ids",
        "state.available_resources_per_node",
        "parameter.RayParams",
        "node.Node",
    }
