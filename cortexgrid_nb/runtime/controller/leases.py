"""Holds a lease from Ray on each GPU that the grid uses, so that other Ray work stays off it."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping

from cortexgrid_nb.placement.snapshot import Node
from cortexgrid_nb.runtime.backend import Clock, ServeBackend
from cortexgrid_nb.runtime.controller.event_log import EventLog
from cortexgrid_nb.runtime.controller.tasks import TaskSet

type GPUKey = tuple[str, int]
"""A node id and a GPU index."""

LEASE_IDLE_TIMEOUT_S = 1.0
"""A lease outlives its last replica by this long, so that a swap of two models keeps it."""
RESOURCE_PROPAGATION_DELAY_S = 1.0
"""How long Ray's view of free resources may trail a change on a node."""
DENIAL_TTL_S = 10.0


class LeaseManager:
    def __init__(self, backend: ServeBackend, clock: Clock, events: EventLog, tasks: TaskSet) -> None:
        self._backend, self._clock, self._events, self._tasks = backend, clock, events, tasks
        self._last_needed: dict[GPUKey, float] = {}
        """Has a key for each lease that is held."""
        self._changed_at: dict[str, float] = {}
        self._denied_at: dict[GPUKey, float] = {}
        self._external_counts: dict[str, int] = {}

    async def recover_leases(self) -> None:
        self._last_needed = dict.fromkeys(await self._backend.list_leases(), math.inf)

    def holds_leases(self, gpus: Collection[GPUKey]) -> bool:
        return all(gpu in self._last_needed for gpu in gpus)

    def sync_leases(self, needed: set[GPUKey], nodes: Mapping[str, Node]) -> None:
        """Start to acquire the leases in `needed`, and to release the others."""
        now = self._clock.now()
        for gpu, last_needed in list(self._last_needed.items()):
            self._last_needed[gpu] = now if gpu in needed else min(last_needed, now)
            if now > self._last_needed[gpu] + LEASE_IDLE_TIMEOUT_S and not self._tasks.is_running(("lease", gpu[0])):
                self._tasks.start(("lease", gpu[0]), self._release_lease, gpu)
        missing = {gpu for gpu in needed - self._last_needed.keys() if gpu[0] in nodes and not self._is_denied(gpu)}
        for node_id in {node_id for node_id, _ in missing}:
            self._tasks.start(
                ("lease", node_id), self._acquire_leases, nodes[node_id], {g for g in missing if g[0] == node_id}
            )

    def observe_free_gpus(self, node: Node, free_gpus: float, read_at: float) -> None:
        is_settled = read_at > self._changed_at.get(node.id, -math.inf) + RESOURCE_PROPAGATION_DELAY_S
        if is_settled and not self._tasks.is_running(("lease", node.id)):
            held_count = sum(node_id == node.id for node_id, _ in self._last_needed)
            count = math.ceil(round(node.gpu_count - free_gpus - held_count, 3))
            if count != self._external_counts.get(node.id, 0):
                self._external_counts[node.id] = count
                self._events.notify_change()

    def list_external_gpus(self, node: Node) -> list[int]:
        """Return the GPUs that other Ray work holds. Ray gives only their number, so this is a guess until a denial."""
        unleased = [(node.id, gpu_id) for gpu_id in range(node.gpu_count) if (node.id, gpu_id) not in self._last_needed]
        unleased.sort(key=lambda gpu: -self._denied_at.get(gpu, -math.inf))
        count = max(self._external_counts.get(node.id, 0), sum(map(self._is_denied, unleased)))
        return [gpu_id for _, gpu_id in unleased[:count]]

    def _is_denied(self, gpu: GPUKey) -> bool:
        return self._clock.now() < self._denied_at.get(gpu, -math.inf) + DENIAL_TTL_S

    async def _acquire_leases(self, node: Node, gpus: set[GPUKey]) -> None:
        """Ray chooses which GPU a lease gets, so lease more until these are among them. The surplus expires."""
        try:
            while not self.holds_leases(gpus):
                gpu_id = await self._backend.acquire_lease(node)
                if gpu_id is None:
                    unleased = {(node.id, index) for index in range(node.gpu_count)} - self._last_needed.keys()
                    self._denied_at |= dict.fromkeys(unleased, self._clock.now())
                    return
                self._last_needed[node.id, gpu_id] = math.inf
                self._denied_at.pop((node.id, gpu_id), None)
        finally:
            self._changed_at[node.id] = self._clock.now()
            self._events.notify_change()

    async def _release_lease(self, gpu: GPUKey) -> None:
        if self._clock.now() <= self._last_needed[gpu] + LEASE_IDLE_TIMEOUT_S:
            return
        del self._last_needed[gpu]
        try:
            await self._backend.release_lease(*gpu)
        finally:
            self._changed_at[gpu[0]] = self._clock.now()
            self._events.notify_change()
