"""A lease is a detached placement group that holds one GPU."""

from __future__ import annotations

import asyncio
import time
import uuid
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from cortexgrid_nb.placement.selectors import NODE_ID
from cortexgrid_nb.placement.snapshot import Node
from cortexgrid_nb.runtime.ray_adapter import internals

NAME_PREFIX = "cortexgrid-lease-"
GRANT_TIMEOUT_S = 2.0
PROBE_TIMEOUT_S = 60


class Leases:
    def __init__(self) -> None:
        self._groups: dict[tuple[str, int], Any] = {}
        # A task with a GPU would otherwise get a new worker process each time.
        self._probe: Any = ray.remote(num_cpus=0, num_gpus=1, max_calls=0)(internals.get_assigned_gpu_id)

    async def recover_leases(self) -> set[tuple[str, int]]:
        for row in (await asyncio.to_thread(ray.util.placement_group_table)).values():
            if row["name"].startswith(NAME_PREFIX) and row["state"] != "REMOVED":
                # By id, since a name is looked up in this job's namespace, and an upgrade is another job.
                group = PlacementGroup(ray.PlacementGroupID(bytes.fromhex(row["placement_group_id"])))
                if row["state"] == "CREATED":
                    self._groups[row["bundles_to_node_id"][0], await self._find_gpu_id(group)] = group
                else:
                    await asyncio.to_thread(ray.util.remove_placement_group, group)
        return set(self._groups)

    async def acquire_lease(self, node: Node) -> int | None:
        group = await asyncio.to_thread(
            ray.util.placement_group,
            [{"GPU": 1}],
            name=f"{NAME_PREFIX}{uuid.uuid4().hex}",
            lifetime="detached",
            bundle_label_selector=[{NODE_ID: node.id}],
        )
        gpu_id = None
        try:
            if await asyncio.to_thread(_wait_for_grant, group):
                unleased = [index for index in range(node.gpu_count) if (node.id, index) not in self._groups]
                gpu_id = unleased[0] if len(unleased) == 1 else await self._find_gpu_id(group)
                self._groups[node.id, gpu_id] = group
        finally:
            if gpu_id is None:
                await asyncio.to_thread(ray.util.remove_placement_group, group)
        return gpu_id

    async def release_lease(self, node: str, gpu_id: int) -> None:
        await asyncio.to_thread(ray.util.remove_placement_group, self._groups.pop((node, gpu_id)))

    async def _find_gpu_id(self, group: Any) -> int:
        """Ray tells only a task inside the group which GPU the group holds."""
        probe = self._probe.options(scheduling_strategy=PlacementGroupSchedulingStrategy(group, 0))
        return int(await asyncio.wait_for(probe.remote(), PROBE_TIMEOUT_S))


def _wait_for_grant(group: Any) -> bool:
    """`group.wait` rounds its timeout to whole seconds, and `group.ready` starts a worker."""
    deadline = time.monotonic() + GRANT_TIMEOUT_S
    while ray.util.placement_group_table(group)["state"] != "CREATED":
        if time.monotonic() > deadline:
            return False
        time.sleep(0.002)
    return True
