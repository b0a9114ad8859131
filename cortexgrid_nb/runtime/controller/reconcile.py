"""Decides the next step for one deployment from its state. It is pure, and takes no new resources."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass

from cortexgrid_nb.placement.snapshot import Policy
from cortexgrid_nb.records import format_duration
from cortexgrid_nb.runtime.controller.actions import (
    Action,
    BackOff,
    CancelStart,
    CommitUpdate,
    DropInstance,
    EndPin,
    FailRelease,
    ForbidSuspension,
    KillReplica,
    PromoteInstance,
    RemoveDeployment,
    RemoveReplicas,
    RequestRestart,
    SetCause,
    SetGoal,
    SetQueuedCount,
    Transition,
)
from cortexgrid_nb.runtime.controller.drains import REPLICA_GRACE_S, select_replicas_to_kill
from cortexgrid_nb.runtime.controller.event_log import GRID
from cortexgrid_nb.runtime.controller.state import (
    AWAITED_TTL_S,
    STALL_AFTER_S,
    STOPPING_GOALS,
    DeploymentState,
    Goal,
    Instance,
    InstancePhase,
    Replica,
)
from cortexgrid_nb.runtime.messages import (
    IDLE_REPORT_INTERVAL_S,
    SWITCH_DRAIN_TIMEOUT_S,
    ErrorKind,
    ReplicaError,
    ReplicaState,
)
from cortexgrid_nb.store.documents import Release

REPLICA_START_TIMEOUT_S = 60
"""A replica that Ray has not started by then lost its CPUs or RAM to other work, and is planned again."""
GPU_OPERATION_TIMEOUT_S = 600
"""For a replica that cannot enforce its own, shorter timeout."""
SWITCH_TIMEOUT_S = 120
MAX_START_ATTEMPTS = 3


@dataclass(frozen=True)
class Context:
    now: float
    policy: Policy
    drained_node_ids: Collection[str]
    can_suspend: Callable[[DeploymentState], bool]


def reconcile(state: DeploymentState, context: Context) -> list[Action]:
    """Return the actions of one step. The caller applies them and asks again, until there are none."""
    if state.queued_count and context.now > state.queued_until:
        return [SetQueuedCount(0)]
    if state.record.pinned_until and context.now > state.record.pinned_until:
        return [EndPin()]
    return (
        list[Action](select_replicas_to_kill(state, context.now, context.policy.drain_timeout_s))
        or (_reconcile_incoming(state, state.incoming, context) if state.incoming else [])
        or (_reconcile_current(state, state.current, context) if state.current else [])
        or _reconcile_goal(state)
    )


def pause_model(state: DeploymentState, reason: str, context: Context) -> Action:
    if context.can_suspend(state):
        return Transition(InstancePhase.SUSPENDING, "paused", reason)
    return DropInstance("paused", reason)


def _reconcile_incoming(state: DeploymentState, incoming: Instance, context: Context) -> list[Action]:
    release, newest = incoming.release, state.newest_release
    # A start continues after its caller has left, or a caller with a short timeout could never succeed.
    if state.goal in STOPPING_GOALS or newest is None or newest.id != release.id:
        return [CancelStart()]
    if not set(_list_nodes(incoming)).isdisjoint(context.drained_node_ids):
        return [CancelStart()]
    errors = [incoming.error, *(replica.status.error for replica in incoming.replicas)]
    if error := next(filter(None, errors), None):
        if error.kind is ErrorKind.NEEDS_RESTART:
            return [CancelStart()]
        is_retryable = error.kind is ErrorKind.CRASH or (
            error.kind is ErrorKind.OUT_OF_MEMORY and release is state.record.release
        )
        if is_retryable and state.failed_start_count + 1 < MAX_START_ATTEMPTS:
            return [CancelStart(), BackOff(is_start=True)]
        if error.kind is ErrorKind.CRASH:
            message = f"the replica's process died {MAX_START_ATTEMPTS} times while loading"
            message += (
                error.message.removeprefix("its process died") if ": " in error.message else "; it may lack memory"
            )
            error = ReplicaError(ErrorKind.CRASH, message)
        return [CancelStart(), FailRelease(release, error)]
    for replica in incoming.replicas:
        call = replica.find_long_call(context.now)
        if call and replica.is_awaited(context.now) and call.age_s > context.policy.drain_timeout_s:
            message = f"{call.stack}\n{call} while another model waited; the limit is drain_timeout_s".lstrip()
            return [CancelStart(), FailRelease(release, ReplicaError(ErrorKind.MODEL, message))]
    if incoming.unbound and context.now > incoming.unbound_since + REPLICA_START_TIMEOUT_S:
        return [RemoveReplicas((), from_incoming=True) if incoming.replicas else CancelStart()]
    loaded_count = len(incoming.loaded_replicas)
    is_complete = loaded_count == incoming.replica_count or state.current is None
    return [PromoteInstance()] if loaded_count and is_complete else []


def _reconcile_current(state: DeploymentState, current: Instance, context: Context) -> list[Action]:
    return (
        _reconcile_faults(state, current, context)
        or _reconcile_progress(state, current, context)
        or _reconcile_pause(state, current, context)
        or _reconcile_drained_nodes(state, current, context)
        or (_reconcile_update(state, current, context) if current.state is InstancePhase.RUNNING else [])
        or _reconcile_replica_count(state, current)
    )


def _reconcile_faults(state: DeploymentState, current: Instance, context: Context) -> list[Action]:
    now = context.now
    failed = [r for r in current.replicas if r.status.state in (ReplicaState.FAILED, ReplicaState.STOPPED)]
    error = current.error or next((replica.status.error for replica in failed), None)
    is_restart = error is not None and error.kind is ErrorKind.NEEDS_RESTART
    back_off: list[Action] = [] if is_restart else [BackOff()]
    if current.loaded_replicas:
        if error or failed:
            return [RemoveReplicas(tuple(failed), f"lost a replica: {_get_last_line(error)}"), *back_off]
        if current.unbound and now > current.unbound_since + REPLICA_START_TIMEOUT_S:
            return [RemoveReplicas((), "Ray did not start a replica in time"), BackOff()]
        is_transitional = current.state is InstancePhase.RESUMING or (
            current.state is InstancePhase.SUSPENDING
            and current.loaded_replicas[0].status.state is ReplicaState.CHECKPOINTING
        )
        if not is_transitional or now < current.loaded_replicas[0].target_since + GPU_OPERATION_TIMEOUT_S:
            return []
        error = ReplicaError(ErrorKind.CRASH, f"it was still {current.state} after {GPU_OPERATION_TIMEOUT_S} s")
    reason = f"its replica was lost: {_get_last_line(error)}"
    actions: list[Action] = [ForbidSuspension()] if error and error.kind is ErrorKind.GPU else []
    if current.state in (InstancePhase.SUSPENDING, InstancePhase.SUSPENDED):
        return [*actions, DropInstance("lost", f"{state.pause_reason}; then {reason}")]
    candidate = state.record.candidate
    if error and is_restart:
        actions += [RequestRestart(error.message), DropInstance()]
    elif candidate and state.can_update_in_place and current.state is InstancePhase.RUNNING and not state.incoming:
        message = "the replica died while it switched to the new code"
        actions += [DropInstance("lost", reason), FailRelease(candidate, ReplicaError(ErrorKind.CRASH, message))]
    else:
        actions.append(DropInstance("lost", reason))
    return [*actions, *([SetGoal(Goal.RUN)] if state.goal is Goal.NONE else []), *back_off]


def _get_last_line(error: ReplicaError | None) -> str:
    return error.message.splitlines()[-1] if error else "its process had to be replaced"


def _reconcile_progress(state: DeploymentState, current: Instance, context: Context) -> list[Action]:
    """Leave a transitional state once the replica has confirmed it."""
    primary = current.loaded_replicas[0]
    status = primary.status
    if current.state is InstancePhase.SUSPENDING:
        if primary.has_acknowledged and status.state is ReplicaState.SUSPENDED:
            return [Transition(InstancePhase.SUSPENDED)]
        stalled_at = max(primary.awaited_at, current.state_since + STALL_AFTER_S)
        if primary.is_stalled(context.now) and context.now > stalled_at + AWAITED_TTL_S and state.goal is Goal.NONE:
            return [Transition(InstancePhase.RESUMING, "resumed", "no longer pausing: no other model waits for it")]
    elif current.state is InstancePhase.RESUMING and primary.has_acknowledged:
        if status.state in (ReplicaState.READY, ReplicaState.SWITCHING):
            return [Transition(InstancePhase.RUNNING)]
        if status.state is ReplicaState.SUSPENDED:
            reason = f"could not resume, and is planned again: {_get_last_line(status.error)}"
            actions: list[Action] = [Transition(InstancePhase.SUSPENDED, "error", reason), BackOff(is_start=True)]
            if state.failed_start_count + 1 >= MAX_START_ATTEMPTS:
                actions.append(RequestRestart("its GPU stayed too full for a resume"))
            return actions
    return []


def _reconcile_pause(state: DeploymentState, current: Instance, context: Context) -> list[Action]:
    if state.goal is Goal.DELETE:
        return [DropInstance()]
    if state.goal is Goal.UNLOAD:
        return [DropInstance("paused", "paused by request")]
    if state.goal is Goal.SUSPEND and current.state is InstancePhase.RUNNING:
        return [pause_model(state, "paused by request", context)]
    if current.state is not InstancePhase.RUNNING or state.record.candidate or state.incoming:
        return []
    if state.record.is_disabled:
        return [pause_model(state, "paused by request", context)]
    timeout_s = _get_idle_timeout(state, current, context.policy)
    if timeout_s and context.now > state.last_used + timeout_s and state.goal is Goal.NONE:
        has_work = state.queued_job_count or any(
            r.status.in_flight or r.status.long_call or r.has_job for r in current.replicas
        )
        reason = f"paused after {format_duration(timeout_s)} without a call"
        return [] if has_work else [SetCause(GRID), pause_model(state, reason, context)]
    return []


def _get_idle_timeout(state: DeploymentState, current: Instance, policy: Policy) -> float:
    has_gpu = any(replica.assignment and replica.assignment.gpu_ids for replica in current.replicas)
    return current.release.idle_timeout or (policy.idle_timeout_s if has_gpu and not state.record.pinned else 0)


def _list_nodes(instance: Instance) -> list[str]:
    return [replica.node for replica in instance.replicas] + [spec.assignment.node for spec in instance.unbound]


def _reconcile_drained_nodes(state: DeploymentState, current: Instance, context: Context) -> list[Action]:
    """A running model starts elsewhere first. The scheduler unloads it if that has to wait."""
    drained = context.drained_node_ids
    if not drained or set(_list_nodes(current)).isdisjoint(drained) or current.restart_reason:
        return []
    if current.state is not InstancePhase.RUNNING:
        return [DropInstance("unloaded", f"{state.pause_reason}; then its node was drained")]
    if any(replica.node not in drained for replica in current.loaded_replicas):
        return [RemoveReplicas(tuple(r for r in current.replicas if r.node in drained), "left a drained node")]
    return [RequestRestart("its node is drained")]


def _reconcile_update(state: DeploymentState, current: Instance, context: Context) -> list[Action]:
    release, replicas = state.newest_release, current.loaded_replicas
    timeout_s = current.release.request_timeout
    for replica in replicas:
        call, grace_s = replica.status.long_call, REPLICA_GRACE_S
        if replica.is_holding_gil(context.now):  # its call began at most one report interval after its last status
            call, grace_s = replica.find_long_call(context.now), IDLE_REPORT_INTERVAL_S
        # The replica enforces the timeout itself, unless its event loop is blocked.
        if timeout_s and call and not (replica.is_being_killed or replica.has_job) and call.age_s > timeout_s + grace_s:
            return [KillReplica(replica, f"{call}, beyond request_timeout={timeout_s:g}")]
    if release is None or not state.can_update_in_place:
        return []
    for replica in replicas:
        error = replica.status.error
        if error and error.release_id == release.id != replica.status.release_id:
            if error.kind is ErrorKind.NEEDS_RESTART:
                return [RequestRestart(error.message)]
            is_candidate = release is state.record.candidate
            return [FailRelease(release, error) if is_candidate else RequestRestart("it could not switch back")]
        if replica.status.release_id != release.id and (reason := _explain_stuck_switch(replica, release, context.now)):
            return [RequestRestart(reason)]
    if release is state.record.candidate and all(replica.status.release_id == release.id for replica in replicas):
        return [CommitUpdate(release)]
    return []


def _explain_stuck_switch(replica: Replica, release: Release, now: float) -> str:
    """A replica gives up an in-place update by itself, unless its event loop is blocked or the bundle never loads."""
    if replica.is_silent(now):
        return "its replica does not respond"
    if not (replica.target and replica.target.release and replica.target.release.id == release.id):
        return ""
    elapsed_s, call = now - replica.target_since, replica.status.long_call
    if call and min(call.age_s, elapsed_s) > SWITCH_DRAIN_TIMEOUT_S + REPLICA_GRACE_S:
        return f"a call to {call.name} on the previous code was still running"
    return f"the update in place took more than {SWITCH_TIMEOUT_S} s" if elapsed_s > SWITCH_TIMEOUT_S else ""


def _reconcile_replica_count(state: DeploymentState, current: Instance) -> list[Action]:
    max_count = state.target_replica_count if current.state is InstancePhase.RUNNING else 1
    if state.incoming or current.replica_count <= max_count:
        return []
    ordered = sorted(current.replicas, key=lambda replica: (not replica.is_loaded, not replica.has_job))
    return [RemoveReplicas(tuple(ordered[max_count:]), f"shrinking to {max_count} replica{'s' * (max_count > 1)}")]


def _reconcile_goal(state: DeploymentState) -> list[Action]:
    if state.goal is Goal.DELETE:
        return [] if state.instances or state.terminating else [RemoveDeployment()]
    if state.goal is Goal.RUN:
        is_reached = (
            state.is_failed
            or state.record.is_disabled
            or (state.is_in(InstancePhase.RUNNING) and state.can_update_in_place)
        )
    elif state.goal is Goal.SUSPEND:
        is_reached = state.is_paused
    else:
        is_reached = state.goal is Goal.UNLOAD and not (state.instances or state.terminating)
    return [SetGoal(Goal.NONE)] if is_reached else []
