"""Keeps one planning round from deadlocking a call chain."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from cortexgrid_nb.placement.call_graph import ChainChecker, find_descendants, iterate_assignments
from cortexgrid_nb.placement.fit import ResourceRequest
from cortexgrid_nb.placement.snapshot import Allocation, PendingModel, ResourceAssignment, Snapshot


def holds_resources(assignment: ResourceAssignment) -> bool:
    return bool(assignment.gpu_ids or assignment.cpus or assignment.ram_mib)


class CallSafety:
    def __init__(self, snapshot: Snapshot) -> None:
        graph, pending = snapshot.call_graph, {pending.model for pending in snapshot.pending}
        self.descendants = {model: find_descendants(graph, model) for model, node in graph.items() if node.callees}
        self.blocked = {m for m, callees in self.descendants.items() if graph[m].is_active and callees & pending}
        """The callers that may be waiting for a pending model. They release nothing until it has run."""
        self.awaited = {callee for model in self.blocked for callee in self.descendants[model]}
        self.snapshot = replace(snapshot, allocations=tuple(map(self._hold_if_blocked, snapshot.allocations)))
        pinned = {model for model, running in snapshot.running.items() if running.pinned}
        active = [a for a in self.snapshot.allocations if not a.terminating or self._is_draining_caller(a)]
        self._fixed = [a for a in active if a.model is None or (a.model in pinned and not a.extra)]
        self.checker = ChainChecker(graph, snapshot.nodes, self._fixed)
        for allocation in active:
            is_fixed = allocation.model in pinned and not allocation.extra
            if allocation.model in self.descendants and not is_fixed and holds_resources(allocation.assignment):
                self.checker.add_holder(allocation.model, [allocation.assignment])

    def list_placements(self, pending: PendingModel) -> list[ResourceAssignment]:
        """Return where a caller could run if every other model made way, on the smallest GPUs first."""
        others = [allocation for allocation in self._fixed if allocation.model != pending.model]
        capacities = ChainChecker({}, self.snapshot.nodes, others).capacities.values()
        ordered = sorted(capacities, key=lambda capacity: capacity.node.gpu_memory_mib)
        placements = (a for capacity in ordered for a in iterate_assignments(capacity, pending.requirements))
        return list(filter(holds_resources, placements))

    def select_safe(self, model: str, assignments: Iterable[ResourceAssignment]) -> list[ResourceAssignment]:
        """Return those that fit beside the other callers, and leave each of them a way to finish."""
        deadlocked, capacities = self.checker.find_deadlocked(), self.checker.capacities
        return [
            assignment
            for assignment in assignments
            if capacities[assignment.node].find_gpus(ResourceRequest.from_assignment(assignment)) is not None
            and self.checker.is_safe(model, assignment, deadlocked)
        ]

    def select_beside(self, assignments: list[ResourceAssignment], models: set[str]) -> list[ResourceAssignment]:
        """Return those that fit while `models`, the other callers and the pinned models all keep their resources."""
        kept = {*models, *self.checker.holders}
        held = [a for a in self.snapshot.allocations if a.model in kept and not (a.extra or a.terminating)]
        capacities = ChainChecker(
            {}, self.snapshot.nodes, [*self._fixed, *(a for a in held if a not in self._fixed)]
        ).capacities
        return [a for a in assignments if capacities[a.node].find_gpus(ResourceRequest.from_assignment(a)) is not None]

    def admit_replica(self, model: str, assignment: ResourceAssignment) -> bool:
        """Record one more replica of `model`, unless it could deadlock a call chain."""
        if model not in self.descendants or not holds_resources(assignment):
            return True
        if is_safe := bool(self.select_safe(model, [assignment])):
            self.checker.add_holder(model, [assignment])
        return is_safe

    def _is_draining_caller(self, allocation: Allocation) -> bool:
        return allocation.model in self.descendants and self.snapshot.call_graph[allocation.model].is_active

    def _hold_if_blocked(self, allocation: Allocation) -> Allocation:
        if allocation.model not in self.blocked:
            return allocation
        return replace(allocation, extra=False, terminating=False, stalled=False)
