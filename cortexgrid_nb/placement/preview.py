"""What the scheduler would do with one more pending model, tier by tier."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any

from cortexgrid_nb.errors import DoesNotFit
from cortexgrid_nb.placement.fit import Capacity, could_fit, count_gpus, explain_refusal
from cortexgrid_nb.placement.plan import describe_external, list_names, plan
from cortexgrid_nb.placement.selectors import create_selector
from cortexgrid_nb.placement.snapshot import WHOLE, Decision, Node, PendingModel, ResourceAssignment, Snapshot
from cortexgrid_nb.records import Displayed, ModelRequirements, Records, format_gib


class Verdict(StrEnum):
    CHOSEN = "chosen"
    FALLBACK = "fallback"
    AFTER_PAUSING = "fits after pausing"
    FULL = "full"
    TOO_SMALL = "too small"


@dataclass(frozen=True)
class TierPreview(Displayed):
    gpu_memory_mib: int
    gpu_count: int
    free_mib: int
    total_mib: int
    verdict: Verdict
    pauses: tuple[str, ...]
    simulated: bool


@dataclass(frozen=True, repr=False)
class PlacementPreview(Displayed):
    """`vram_mib` is the chosen GPU size: 0 for a model without a GPU, None while it would have to wait."""

    requirements: ModelRequirements
    num_replicas: int
    tiers: Records[TierPreview]
    vram_mib: int | None
    assignments: tuple[ResourceAssignment, ...]
    pauses: tuple[str, ...]
    summary: str
    label_selector: dict[str, str]
    fallback_strategy: list[dict[str, Any]]
    snapshot: Snapshot = field(compare=False)
    model: str

    def __repr__(self) -> str:
        lines = [f"{self.requirements}: {self.summary}"]
        for tier in self.tiers:
            verb = "pauses " if tier.verdict is Verdict.CHOSEN else ""
            lines.append(
                f"  {format_gib(tier.gpu_memory_mib)} x{tier.gpu_count}: {format_gib(tier.free_mib)} of "
                f"{format_gib(tier.total_mib)} free; {tier.verdict}"
                + (f" ({verb}{list_names(tier.pauses)})" if tier.pauses else "")
            )
        return "\n".join(lines)


def preview_placement(
    snapshot: Snapshot, now: float, requirements: ModelRequirements, replica_count: int, model: str
) -> PlacementPreview:
    """Raises DoesNotFit if no node could ever fit a replica."""
    if reason := explain_refusal(snapshot.nodes, requirements):
        raise DoesNotFit(f"{model or 'the model'} {reason}")
    others = tuple(pending for pending in snapshot.pending if pending.model != model)
    extended = replace(snapshot, pending=(*others, PendingModel(model, requirements, now, replica_count)))
    decision = plan(extended, now).decisions[model]
    nodes = {node.id: node for node in snapshot.nodes}
    node = nodes[decision.assignments[0].node] if decision.assignments else None
    uses_gpu = bool(count_gpus(requirements))
    chosen_size = (node.gpu_memory_mib if uses_gpu else 0) if node else None
    sizes = sorted({other.gpu_memory_mib for other in snapshot.nodes if other.gpu_count}) if uses_gpu else []
    tiers = [_preview_tier(extended, now, size, decision if size == chosen_size else None) for size in sizes]
    feasible = [other for other in snapshot.nodes if other != node and could_fit(other, requirements)]
    fallbacks = [[other for other in feasible if other.gpu_memory_mib == size] for size in sizes] or [feasible]
    summary = _summarize_decision(decision, node, replica_count) if node else f"would wait for {decision.reason}"
    processes = [allocation for allocation in snapshot.allocations if allocation.holder_pid]
    if node and uses_gpu and processes:
        summary += "; " + list_names(describe_external(a, nodes[a.assignment.node]) for a in processes)
    return PlacementPreview(
        requirements,
        replica_count,
        Records(sorted(tiers, key=lambda tier: tier.verdict is Verdict.TOO_SMALL)),
        chosen_size,
        decision.assignments,
        decision.pause,
        summary,
        create_selector([node]) if node else {},
        [{"label_selector": create_selector(tier)} for tier in fallbacks if tier and node],
        snapshot,
        model,
    )


def _summarize_decision(decision: Decision, node: Node, replica_count: int) -> str:
    if gpu_ids := "+".join(map(str, decision.assignments[0].gpu_ids)):
        simulated = ", simulated" if node.simulated else ""
        summary = f"{node.name}, GPU {gpu_ids} ({format_gib(node.gpu_memory_mib)}{simulated})"
    else:
        summary = f"{node.name}, no GPU"
    if decision.pause:
        summary += f", after pausing {list_names(decision.pause)}"
    if decision.shrink:
        models = dict.fromkeys(allocation.model or "" for allocation in decision.shrink)
        summary += f", in place of an extra replica of {list_names(models)}"
    if decision.ready and len(decision.assignments) < replica_count:
        summary += f"; capacity for {len(decision.assignments)} of {replica_count} replicas"
    return summary


def _preview_tier(snapshot: Snapshot, now: float, size: int, chosen: Decision | None) -> TierPreview:
    pending = snapshot.pending[-1]
    nodes = tuple(node for node in snapshot.nodes if node.gpu_count and node.gpu_memory_mib == size)
    capacities = {node.id: Capacity(node) for node in nodes}
    allocations = tuple(allocation for allocation in snapshot.allocations if allocation.assignment.node in capacities)
    for allocation in allocations:
        capacities[allocation.assignment.node].allocate(allocation.assignment)
    free_mib = sum(
        max(min(mib, math.ceil(share * size / WHOLE)), 0)
        for capacity in capacities.values()
        for share, mib in zip(capacity.shares, capacity.vram_mib, strict=True)
    )
    tier_only = replace(snapshot, nodes=nodes, allocations=allocations, pending=(pending,))
    decision = chosen or plan(tier_only, now).decisions[pending.model]
    if chosen:
        verdict = Verdict.CHOSEN
    elif not any(could_fit(node, pending.requirements) for node in nodes):
        verdict = Verdict.TOO_SMALL
    elif decision.pause:
        verdict = Verdict.AFTER_PAUSING
    else:
        verdict = Verdict.FALLBACK if decision.assignments else Verdict.FULL
    gpu_count, simulated = sum(node.gpu_count for node in nodes), any(node.simulated for node in nodes)
    return TierPreview(size, gpu_count, free_mib, gpu_count * size, verdict, decision.pause, simulated)
