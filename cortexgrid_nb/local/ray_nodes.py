"""Starts this machine's Ray nodes: one for each size of GPU."""

import os
import re
import socket
from pathlib import Path
from typing import Any

from cortexgrid_nb.gpu.simulated import DIRECTORY_VARIABLE, SimulatedDriver
from cortexgrid_nb.local.home import Run
from cortexgrid_nb.local.layout import NodeSpec
from cortexgrid_nb.placement.selectors import LOCAL_NODE_NAME, NAME_LABEL, SIMULATED_LABEL, VRAM
from cortexgrid_nb.records import MIB
from cortexgrid_nb.runtime.node import fork_server

SIMULATED_CPUS = 16
SIMULATED_RAM = 64 * 1024 * MIB
SYSTEM_CONFIG = {
    "enable_worker_prestart": False,
    "worker_niceness": 0,  # by default a busy notebook would starve the controller and the replicas
    "prestart_worker_first_driver": False,
    "enable_metrics_collection": False,
    "task_events_report_interval_ms": 0,
}


def start_nodes(run: Run) -> tuple[str, list[Any]]:
    """Return the address of Ray's head, and the nodes."""
    from ray.cluster_utils import Cluster

    cluster, nodes = Cluster(shutdown_at_exit=False), []
    # The head is also the first GPU node, which saves a raylet and its two agents.
    for index, spec in enumerate(list(run.nodes) or [None]):
        name = _create_node_name(run, spec, index)
        if spec:
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(spec.devices or _create_simulated_gpus(run, spec, name))
        options = _create_node_options(run, spec, name)
        if run.member:
            from cortexgrid_nb.runtime.ray_adapter import internals

            nodes.append(internals.start_worker_node(run.member.head_address, **options))
        else:
            nodes.append(cluster.add_node(wait=False, **options | ({} if index else _create_head_options(run))))
    if run.is_local:
        cluster.wait_for_nodes()
    return run.member.head_address if run.member else cluster.address, nodes


def _create_node_name(run: Run, spec: NodeSpec | None, index: int) -> str:
    if run.is_local:
        return LOCAL_NODE_NAME if spec is None else f"{'gpu' if spec.devices else 'sim'}-{index + 1}"
    # Ray accepts at most 63 of these characters in a label.
    hostname = re.sub(r"[^A-Za-z0-9]+", "-", socket.gethostname().partition(".")[0])[:59].strip("-") or "node"
    return f"{hostname}-{index + 1}" if len(run.nodes) > 1 else hostname


def _create_head_options(run: Run) -> dict[str, Any]:
    options = {"include_dashboard": bool(run.head), "no_monitor": True, "_system_config": SYSTEM_CONFIG}
    if head := run.head:
        options |= {
            "gcs_server_port": head.ray_port,
            "dashboard_host": head.listen_ip,
            "dashboard_port": head.dashboard_port,
        }
    return options


def _create_node_options(run: Run, spec: NodeSpec | None, name: str) -> dict[str, Any]:
    options: dict[str, Any] = {
        "node_ip_address": run.ip,
        "temp_dir": run.ray_directory,
        "num_cpus": os.cpu_count(),
        "num_gpus": 0,
        "object_store_memory": 1024 * MIB,
        "setup_worker_path": fork_server.__file__,
        "include_log_monitor": False,
        "dashboard_agent_listen_port": 0,
        "min_worker_port": 0,
        "max_worker_port": 0,
        "labels": {NAME_LABEL: name},
    }
    if spec:
        total_mib = spec.gpu_count * spec.gpu_memory_mib
        options |= {"num_gpus": spec.gpu_count, "resources": {VRAM: total_mib}}
        options["labels"][VRAM] = str(total_mib)
        if not spec.devices:
            options |= {"num_cpus": SIMULATED_CPUS, "memory": SIMULATED_RAM}
            options["labels"][SIMULATED_LABEL] = "true"
    return options


def _create_simulated_gpus(run: Run, spec: NodeSpec, node_name: str) -> list[str]:
    directory = os.environ[DIRECTORY_VARIABLE] = str(Path(run.scratch, "gpus"))
    uuids = [f"GPU-{node_name}-{index:02}-simulated" for index in range(spec.gpu_count)]
    for uuid in uuids:
        SimulatedDriver(directory).create_gpu(uuid, spec.gpu_memory_mib)
    return uuids
