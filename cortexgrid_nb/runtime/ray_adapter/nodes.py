"""Ray's table of nodes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import ray

from cortexgrid_nb.placement.selectors import NAME_LABEL, NODE_GROUP_LABEL, SIMULATED_LABEL, VRAM
from cortexgrid_nb.placement.snapshot import WHOLE, Node
from cortexgrid_nb.records import MIB
from cortexgrid_nb.runtime.backend import NodeResources
from cortexgrid_nb.runtime.ray_adapter import internals


def get_node_ip() -> str:
    return str(ray.util.get_node_ip_address())


def read_nodes() -> list[NodeResources]:
    nodes = sorted((parse_node(row) for row in ray.nodes() if row["Alive"]), key=lambda node: (node.name, node.id))
    free = internals.get_free_resources()
    # A node that has just joined may not be in the second table yet.
    return [
        NodeResources(
            node=node,
            free_gpus=free[node.id].get("GPU", 0),
            free_cpus=round(free[node.id].get("CPU", 0) * WHOLE),
            free_ram_mib=int(free[node.id].get("memory", 0) // MIB),
        )
        if node.id in free
        else NodeResources(node=node, free_gpus=node.gpu_count, free_cpus=node.cpus, free_ram_mib=node.ram_mib)
        for node in nodes
    ]


def parse_node(row: Mapping[str, Any]) -> Node:
    """`gpu_memory_mib` is 0 if the node has no valid `vram_mib` label."""
    resources, labels = row["Resources"], row["Labels"]
    gpu_count, label = int(resources.get("GPU", 0)), labels.get(VRAM, "")
    total_mib = int(label) if label.isascii() and label.isdigit() else 0
    return Node(
        id=row["NodeID"],
        name=labels.get(NAME_LABEL) or row["NodeManagerHostname"],
        ip=row["NodeManagerAddress"],
        gpu_count=gpu_count,
        gpu_memory_mib=total_mib // gpu_count if gpu_count else 0,
        cpus=round(resources.get("CPU", 0) * WHOLE),
        ram_mib=int(resources.get("memory", 0) // MIB),
        labelled=bool(total_mib),
        simulated=SIMULATED_LABEL in labels,
        is_autoscaled=NODE_GROUP_LABEL in labels,
    )
