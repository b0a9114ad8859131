"""A deployment's state as the planner sees it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from cortexgrid_nb.placement.fit import count_gpus, explain_infeasible
from cortexgrid_nb.placement.snapshot import Allocation, Node, PendingModel, Policy, ResourceAssignment, RunningModel
from cortexgrid_nb.records import ModelRequirements
from cortexgrid_nb.runtime.controller.state import DeploymentState, Instance, InstancePhase, Replica
from cortexgrid_nb.store.documents import Release

DEFAULT_START_DURATION_S = 10.0
SWAP_COSTS_PER_TURN = 4
"""A busy model keeps its GPU for this many times what a swap costs, so that swaps take a small share of the time."""
MIN_TURN_S = 0.25
RESUME_S_PER_GIB = 0.2
"""The estimate for a model that has not been resumed yet."""


def get_measured_assignment(replica: Replica, assignment: ResourceAssignment) -> ResourceAssignment:
    measured_mib = replica.status.vram_mib
    return replace(assignment, vram_mib=measured_mib) if measured_mib > assignment.vram_mib else assignment


def iterate_allocations(
    state: DeploymentState, now: float, turn_after_s: float
) -> Iterator[tuple[Allocation, Replica | None]]:
    """Yield each allocation with its replica, which is None until it has reported."""
    is_stable = state.is_in(InstancePhase.RUNNING) and not state.incoming
    for instance in state.instances:
        for index, replica in enumerate(instance.replicas):
            call = replica.find_long_call(now)
            # A load has no limit of its own. It counts as stalled, so that a model which waits for it sets one.
            is_stuck = (
                instance is state.incoming and not state.record.pinned and bool(call and call.age_s > turn_after_s)
            )
            yield from _allocate_replica(state, replica, now, extra=index > 0 and is_stable, is_stuck=is_stuck)
        for spec in instance.unbound:
            yield Allocation(spec.assignment, state.name), None
    for replica in state.terminating:
        yield from _allocate_replica(state, replica, now)


def _allocate_replica(
    state: DeploymentState, replica: Replica, now: float, *, extra: bool = False, is_stuck: bool = False
) -> Iterator[tuple[Allocation, Replica]]:
    if replica.assignment is None:
        return
    assignment = get_measured_assignment(replica, replica.assignment)
    if not replica.holds_gpu:
        # A suspended replica keeps its CPUs and RAM in Ray. The scheduler unloads it when they are needed.
        if assignment.cpus or assignment.ram_mib:
            host_only = ResourceAssignment(assignment.node, cpus=assignment.cpus, ram_mib=assignment.ram_mib)
            yield Allocation(host_only, state.name, terminating=True), replica
    elif replica.has_job:
        yield Allocation(assignment, state.name, job=str(replica.job or "a cancelled job")), replica
    elif is_stuck or replica.is_stalled(now):
        yield Allocation(assignment, state.name, stalled=True), replica
    else:
        yield Allocation(assignment, state.name, extra=extra, terminating=replica.draining_since is not None), replica


def estimate_resume_duration(state: DeploymentState, instance: Instance) -> float:
    if state.resume_duration_s is not None:
        return state.resume_duration_s
    return max((replica.status.vram_mib for replica in instance.replicas), default=0) / 1024 * RESUME_S_PER_GIB


def estimate_start_duration(state: DeploymentState) -> float:
    return DEFAULT_START_DURATION_S if state.start_duration_s is None else state.start_duration_s


def get_requirements(state: DeploymentState, release: Release, nodes: Sequence[Node]) -> ModelRequirements:
    """A measured peak with its headroom may exceed every GPU, although the model has run on one."""
    requirements = state.get_requirements(release)
    if requirements is not release.requirements and explain_infeasible(nodes, requirements):
        largest_gb = max((node.gpu_memory_mib for node in nodes), default=0) / 1024
        return replace(requirements, vram_gb=largest_gb * count_gpus(requirements) or requirements.vram_gb)
    return requirements


def describe_running(state: DeploymentState, now: float, policy: Policy, *, can_suspend: bool) -> RunningModel:
    current = state.current
    statuses = [replica.status for replica in (current.replicas if current else ())]
    is_switching = state.record.candidate is not None and state.can_update_in_place
    is_stable = state.is_in(InstancePhase.RUNNING) and not state.incoming and not is_switching
    missing_count = 0
    is_shrinking = any(not (replica.is_stalled(now) or replica.has_job) for replica in state.terminating)
    if current and is_stable and not (current.unbound or is_shrinking) and now >= state.retry_at:
        missing_count = max(state.target_replica_count - current.replica_count, 0)
    has_long_call = any(status.long_call for status in statuses)
    cost_s = estimate_resume_duration(state, current) if current and can_suspend else estimate_start_duration(state)
    in_flight = sum(status.in_flight for status in statuses) + state.queued_count or int(has_long_call)
    is_busy = in_flight or state.queued_job_count or now - state.last_used < policy.idle_after_s
    turn_s = max(min(SWAP_COSTS_PER_TURN * cost_s, policy.turn_after_s), cost_s, MIN_TURN_S)
    is_in_turn = current is not None and is_busy and now < current.state_since + turn_s
    return RunningModel(
        last_used=state.last_used,
        in_flight=in_flight,
        pinned=state.record.pinned,
        protected=not is_stable or bool(state.queued_count or is_in_turn),
        missing_replicas=missing_count,
        has_long_call=has_long_call or any(replica.is_silent(now) for replica in state.replicas),
        is_between_jobs=state.queued_job_count > 0,
        resume_cost_s=cost_s,
    )


def describe_pending(state: DeploymentState, release: Release, nodes: Sequence[Node], now: float) -> PendingModel:
    pending = PendingModel(
        state.name,
        get_requirements(state, release, nodes),
        now if state.pending_since is None else state.pending_since,
        state.get_target_replica_count(release),
    )
    current = state.current
    if current and state.is_in(InstancePhase.SUSPENDED) and state.can_update_in_place and current.replicas:
        replica = current.replicas[0]
        if replica.assignment and any(node.id == replica.assignment.node for node in nodes):
            gpus_only = replace(get_measured_assignment(replica, replica.assignment), cpus=0, ram_mib=0)
            gain_s = estimate_start_duration(state) - estimate_resume_duration(state, current)
            return replace(pending, suspended_at=gpus_only, resume_gain_s=gain_s)
    return pending
