"""A placement as Ray label selectors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from cortexgrid_nb.placement.snapshot import Node

VRAM = "vram_mib"
NODE_ID = "ray.io/node-id"
NODE_GROUP_LABEL = "ray.io/node-group"
"""Ray sets it on the nodes that its autoscaler starts."""
LOCAL_NODE_NAME = "local"
"""The one node of a local grid that has no GPU."""
NAME_LABEL = "cortexgrid/name"
SIMULATED_LABEL = "cortexgrid/simulated"
ON_HEAD: dict[str, Any] = {"num_cpus": 0, "resources": {"node:__internal_head__": 0.001}}
"""Ray's options for a task or an actor of the control plane."""


def create_selector(nodes: Sequence[Node]) -> dict[str, str]:
    """`vram_mib` is a node's total, so one 48 GiB GPU and two of 24 share a value; a selector also names the nodes."""

    def match_any(values: Sequence[str]) -> str:
        return values[0] if len(values) == 1 else f"in({','.join(values)})"

    selector = {NODE_ID: match_any([node.id for node in nodes])}
    if all(node.labelled and node.gpu_count for node in nodes):
        selector[VRAM] = match_any(sorted({str(node.gpu_count * node.gpu_memory_mib) for node in nodes}))
    return selector
