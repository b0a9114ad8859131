"""Which replicas may be suspended, and which suspended ones must be unloaded."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from cortexgrid_nb.placement.snapshot import Policy
from cortexgrid_nb.placement.victims import get_retention_score
from cortexgrid_nb.runtime.controller.allocations import estimate_start_duration
from cortexgrid_nb.runtime.controller.nodes import NodeTracker
from cortexgrid_nb.runtime.controller.state import DeploymentState, InstancePhase, Replica


def get_suspended_mib(replica: Replica) -> int:
    """Return the host memory that a replica holds, or will hold, while it is suspended."""
    return max(replica.status.suspended_mib, replica.status.spec.assignment.ram_mib)


def get_budget_mib(nodes: NodeTracker, node_id: str, policy: Policy) -> float:
    if policy.suspend_ram_gb is not None:
        return policy.suspend_ram_gb * 1024
    return report.total_ram_mib / 2 if (report := nodes.reports.get(node_id)) else 0


def can_suspend(state: DeploymentState, nodes: NodeTracker, policy: Policy) -> bool:
    instance = state.current
    if not (instance and instance.loaded_replicas) or instance.restart_reason or state.record.cannot_suspend:
        return False
    replica = instance.loaded_replicas[0]
    report = nodes.reports.get(replica.node)
    if report is None or (replica.status.has_gpu_context and report.checkpoint_error != ""):
        return False
    return 0 < get_suspended_mib(replica) <= get_budget_mib(nodes, replica.node, policy)


def sort_by_retention(states: Iterable[DeploymentState], now: float) -> list[DeploymentState]:
    """Return the models that are suspended and not requested, least worth keeping first."""
    idle = [s for s in states if s.is_in(InstancePhase.SUSPENDED) and not (s.pending_release or s.incoming)]
    return sorted(
        idle, key=lambda s: (s.record.pinned, get_retention_score(now - s.last_used, estimate_start_duration(s)))
    )


def select_over_budget(
    states: Iterable[DeploymentState], nodes: NodeTracker, policy: Policy, now: float
) -> list[DeploymentState]:
    """Nodes with one address share a machine, and so a budget."""
    by_machine: dict[str, dict[DeploymentState, Replica]] = defaultdict(dict)
    for state in states:
        # One that is about to resume does not count, or a swap of two models would unload one of them.
        is_suspended = state.is_in(InstancePhase.SUSPENDING, InstancePhase.SUSPENDED) and not state.pending_release
        if state.current and state.current.replicas and is_suspended:
            replica = state.current.replicas[0]
            if node := nodes.nodes.get(replica.node):
                by_machine[node.ip][state] = replica
    selected = []
    for replicas in by_machine.values():
        budget_mib = get_budget_mib(nodes, next(iter(replicas.values())).node, policy)
        excess_mib = sum(map(get_suspended_mib, replicas.values())) - budget_mib
        for state in sort_by_retention(replicas, now) if excess_mib > 0 else ():
            selected.append(state)
            if (excess_mib := excess_mib - get_suspended_mib(replicas[state])) <= 0:
                break
    return selected
