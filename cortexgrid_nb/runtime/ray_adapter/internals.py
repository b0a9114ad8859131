"""Every use of Ray's private API. `tests/integration/test_ray_contract.py` has a test for each function."""

from __future__ import annotations

import os
from typing import Any

import ray

_private: Any = ray._private


def get_assigned_gpu_id() -> int:
    """Return Ray's own index for this task's GPU. `ray.get_gpu_ids` gives the node's name for it, such as a UUID."""
    resource_ids = _private.worker.global_worker.core_worker.resource_ids()
    return int(next(ids[0][0] for name, ids in resource_ids.items() if name.partition("_group_")[0] == "GPU"))


def reread_visible_devices() -> None:
    """Ray records CUDA_VISIBLE_DEVICES on import, which for a forked worker happened in the fork server."""
    names = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpu_ids = None if names is None else list(filter(None, names.split(",")))
    _private.worker.global_worker.original_visible_accelerator_ids["GPU"] = gpu_ids


def get_free_resources() -> dict[str, dict[str, float]]:
    return dict(_private.state.available_resources_per_node())


def get_python_expression() -> str:
    """Return shell text that, in a worker's command, expands to the path of that node's Python."""
    arguments = r'tr "\0" "\n" </proc/$RAY_RAYLET_PID/cmdline'
    return rf"""$({arguments} | sed -n 's/^--python_worker_command=\([^ ]*\).*/\1/p')"""


def start_worker_node(head_address: str, **options: Any) -> Any:
    """Do what `ray start --address` does. That command cannot set the worker's command."""
    parameters = _private.parameter.RayParams(gcs_address=head_address, node_manager_port=0, **options)
    return _private.node.Node(parameters, head=False, shutdown_at_exit=False, spawn_reaper=False)
