"""The grid's free capacity while a plan is made: now, and once every terminating allocation is released."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Iterable, Iterator

from cortexgrid_nb.placement.fit import Capacity, ResourceRequest, count_gpus, create_request
from cortexgrid_nb.placement.snapshot import Allocation, Node, ResourceAssignment, Snapshot
from cortexgrid_nb.records import ModelRequirements


class NodeState:
    __slots__ = ("allocations", "node", "now", "soon", "terminating")

    def __init__(self, node: Node, allocations: list[Allocation]) -> None:
        self.node = node
        self.terminating = [allocation for allocation in allocations if allocation.terminating]
        self.allocations = [a for a in allocations if not a.terminating] if self.terminating else allocations
        # One object until they differ, which saves a copy for most nodes.
        self.now = Capacity(node, allocations)
        self.soon = Capacity(node, self.allocations) if self.terminating else self.now

    def separate_capacities(self) -> None:
        if self.soon is self.now:
            self.soon = self.now.copy()

    def find_assignment(self, request: ResourceRequest, *, now: bool) -> ResourceAssignment | None:
        capacity = self.now if now else self.soon
        gpu_ids = capacity.find_gpus(request)
        return None if gpu_ids is None else capacity.create_assignment(request, gpu_ids)


class ClusterState:
    def __init__(self, snapshot: Snapshot) -> None:
        by_node: dict[str, list[Allocation]] = defaultdict(list)
        self.allocations_by_model: dict[str | None, list[Allocation]] = defaultdict(list)
        for allocation in snapshot.allocations:
            by_node[allocation.assignment.node].append(allocation)
            if not (allocation.terminating or allocation.stalled or allocation.job):
                self.allocations_by_model[allocation.model].append(allocation)
        self.extras = [allocation for allocation in snapshot.allocations if allocation.extra]
        self.nodes = {node.id: NodeState(node, by_node[node.id]) for node in snapshot.nodes}
        # For each GPU size, smallest first: (free share, node id) of every GPU, so that a search skips full ones.
        self._tiers: dict[int, list[tuple[int, str]]] = {
            size: [] for size in sorted({node.gpu_memory_mib for node in snapshot.nodes if node.gpu_count})
        }
        for node in snapshot.nodes:
            if node.gpu_count:
                self._tiers[node.gpu_memory_mib] += [(share, node.id) for share in self.nodes[node.id].soon.shares]
        for tier in self._tiers.values():
            tier.sort()
        self._cpu_order: list[NodeState] = []
        """Sorted on first use, and cleared when a node's allocations change."""
        self._full_tiers: set[tuple[int, ResourceRequest, bool]] = set()
        """Searches that found nothing. Only an eviction can change that."""

    def find_assignment(self, requirements: ModelRequirements, *, now: bool) -> ResourceAssignment | None:
        """Return the tightest fit on the smallest GPUs: free now, or once the terminating allocations are released."""
        if not count_gpus(requirements):
            # Spare the GPU nodes, and a head that offers no CPU.
            self._cpu_order = self._cpu_order or sorted(
                self.nodes.values(), key=lambda s: (not s.node.cpus, s.node.gpu_count, len(s.allocations))
            )
            request = create_request(requirements, 0)
            return self._find_first(self._cpu_order, request, now) if request else None
        for size in self._tiers:
            request = create_request(requirements, size)
            if request and (size, request, now) not in self._full_tiers:
                if assignment := self._find_first(self._iterate_tier(size, request), request, now):
                    return assignment
                self._full_tiers.add((size, request, now))
        return None

    def reserve_assignment(self, assignment: ResourceAssignment) -> None:
        """Keep `assignment` from the pending models that are planned later."""
        state = self.nodes[assignment.node]
        state.separate_capacities()
        state.now.allocate(assignment)
        self._update_soon(state, assignment, 1)

    def overlap_reservation(self, reserved: ResourceAssignment, awaited: ResourceAssignment) -> None:
        """`reserved` takes over what `awaited` holds, so it keeps only the remainder of what is free now."""
        overlap = ResourceAssignment(
            reserved.node,
            tuple(gpu_id for gpu_id in reserved.gpu_ids if gpu_id in awaited.gpu_ids),
            min(reserved.share, awaited.share),
            min(reserved.vram_mib, awaited.vram_mib),
            min(reserved.cpus, awaited.cpus),
            min(reserved.ram_mib, awaited.ram_mib),
        )
        self.nodes[reserved.node].now.allocate(overlap, -1)
        self._full_tiers.clear()

    def evict_allocation(self, allocation: Allocation) -> None:
        state = self.nodes[allocation.assignment.node]
        state.separate_capacities()
        state.allocations.remove(allocation)
        self._cpu_order = []
        self._full_tiers.clear()
        if not allocation.stalled:
            self.allocations_by_model[allocation.model].remove(allocation)
        self._update_soon(state, allocation.assignment, -1)

    def restore_allocation(self, allocation: Allocation) -> None:
        """Undo `evict_allocation`."""
        state = self.nodes[allocation.assignment.node]
        state.allocations.append(allocation)
        self._cpu_order = []
        if not allocation.stalled:
            self.allocations_by_model[allocation.model].append(allocation)
        self._update_soon(state, allocation.assignment, 1)

    def _update_soon(self, state: NodeState, assignment: ResourceAssignment, sign: int) -> None:
        for gpu_id in assignment.gpu_ids:
            tier, share = self._tiers[state.node.gpu_memory_mib], state.soon.shares[gpu_id]
            del tier[bisect.bisect_left(tier, (share, assignment.node))]
            bisect.insort(tier, (share - assignment.share * sign, assignment.node))
        state.soon.allocate(assignment, sign)

    def _iterate_tier(self, size: int, request: ResourceRequest) -> Iterator[NodeState]:
        tier = self._tiers[size]
        for index in range(bisect.bisect_left(tier, (request.share, "")), len(tier)):
            yield self.nodes[tier[index][1]]

    @staticmethod
    def _find_first(states: Iterable[NodeState], request: ResourceRequest, now: bool) -> ResourceAssignment | None:
        contended = None
        for state in states:
            if assignment := state.find_assignment(request, now=now):
                if state.now.contended.isdisjoint(assignment.gpu_ids):
                    return assignment
                contended = contended or assignment
        return contended
