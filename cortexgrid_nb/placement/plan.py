"""The planner: which model starts or resumes where, and which models it preempts."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from cortexgrid_nb.placement.call_planner import CallChainPlanner
from cortexgrid_nb.placement.planner import Planner, describe_external, is_busy, list_names
from cortexgrid_nb.placement.snapshot import (
    Allocation,
    Decision,
    Plan,
    Snapshot,
)
from cortexgrid_nb.records import ModelRequirements

__all__ = ["describe_external", "is_busy", "list_names", "plan"]


def _plan_reservations(snapshot: Snapshot, now: float) -> tuple[dict[str, Decision], Snapshot]:
    """Return their decisions, and the snapshot in which the models are then planned."""
    decisions, allocations = {}, snapshot.allocations
    for pending in snapshot.pending:
        if pending.node_ids is not None:
            nodes = tuple(node for node in snapshot.nodes if node.id in pending.node_ids)
            on_nodes = tuple(allocation for allocation in allocations if allocation.assignment.node in pending.node_ids)
            decision = Planner(replace(snapshot, nodes=nodes, allocations=on_nodes), now).decide_placement(pending)
            decisions[pending.model] = decision
            allocations += tuple(Allocation(a, holder=pending.model, is_reservation=True) for a in decision.assignments)
    if not decisions:
        return decisions, snapshot
    models = tuple(pending for pending in snapshot.pending if pending.node_ids is None)
    return decisions, replace(snapshot, allocations=allocations, pending=models)


def plan(snapshot: Snapshot, now: float, growing: Mapping[str, ModelRequirements] | None = None) -> Plan:
    """`growing` has the requirements of the running models that lack replicas."""
    reservations, snapshot = _plan_reservations(snapshot, now)
    planner = CallChainPlanner(snapshot, now) if snapshot.call_graph else Planner(snapshot, now)
    queue = sorted(snapshot.pending, key=lambda pending: pending.since)
    decisions = reservations | {pending.model: planner.decide_placement(pending) for pending in queue}
    for pending in queue:
        decision = decisions[pending.model]
        if decision.ready and not decision.resume and pending.replica_count > 1:
            extras = planner.assign_extras(pending.model, pending.requirements, pending.replica_count - 1)
            decisions[pending.model] = replace(decision, assignments=decision.assignments + extras)
    paused = {model for decision in decisions.values() for model in decision.pause}
    grow = {
        model: planner.assign_extras(model, requirements, snapshot.running[model].missing_replicas)
        for model, requirements in (growing or {}).items()
        if model not in decisions and model not in paused
    }
    return Plan(decisions, {model: assignments for model, assignments in grow.items() if assignments})
