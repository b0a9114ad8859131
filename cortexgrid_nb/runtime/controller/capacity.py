"""What the grid asks of Ray's autoscaler. It is pure."""

from __future__ import annotations

import math
from collections.abc import Iterable

from cortexgrid_nb.placement.fit import count_gpus
from cortexgrid_nb.placement.selectors import VRAM
from cortexgrid_nb.placement.snapshot import WHOLE, Snapshot
from cortexgrid_nb.records import MIB, ModelRequirements

type Bundle = dict[str, int]


def list_requested_bundles(snapshot: Snapshot, blocked: Iterable[ModelRequirements]) -> list[Bundle]:
    """Ray sizes the cluster so that the bundles would fit if it were empty, so they include what is in use."""
    bundles = [
        {
            "GPU": count_gpus(needs),
            VRAM: math.ceil(needs.vram_gb * 1024),
            "CPU": math.ceil(needs.num_cpus),
            "memory": math.ceil(needs.ram_gb * 1024) * MIB,
        }
        for needs in blocked
    ]
    for node in snapshot.nodes if bundles else ():
        held = [allocation.assignment for allocation in snapshot.allocations if allocation.assignment.node == node.id]
        gpu_count = node.gpu_count if node.is_drained else len({gpu_id for a in held for gpu_id in a.gpu_ids})
        cpus, ram_mib = min(sum(a.cpus for a in held), node.cpus), min(sum(a.ram_mib for a in held), node.ram_mib)
        vram_mib = gpu_count * node.gpu_memory_mib if node.labelled else 0
        bundles.append({"GPU": gpu_count, VRAM: vram_mib, "CPU": cpus // WHOLE, "memory": ram_mib * MIB})
    return [amounts for bundle in bundles if (amounts := {name: amount for name, amount in bundle.items() if amount})]
