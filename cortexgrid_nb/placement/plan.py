"""The planner: which model starts or resumes where, and which models it preempts."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from cortexgrid_nb.placement.call_planner import CallChainPlanner
from cortexgrid_nb.placement.planner import Planner, describe_external, is_busy, list_names
from cortexgrid_nb.placement.snapshot import (
    Plan,
    Snapshot,
)
from cortexgrid_nb.records import ModelRequirements

__all__ = ["describe_external", "is_busy", "list_names", "plan"]


def plan(snapshot: Snapshot, now: float, growing: Mapping[str, ModelRequirements] | None = None) -> Plan:
    """`growing` has the requirements of the running models that lack replicas."""
    planner = CallChainPlanner(snapshot, now) if snapshot.call_graph else Planner(snapshot, now)
    queue = sorted(snapshot.pending, key=lambda pending: pending.since)
    decisions = {pending.model: planner.decide_placement(pending) for pending in queue}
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
