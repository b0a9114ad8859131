"""Decides the next step for one deployment from its state. It is pure, and takes no new resources."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from cortexgrid_nb.runtime.controller.actions import (
    Action,
    AddRoute,
    BackOff,
    CancelStart,
    CommitUpdate,
    DropInstance,
    FailRelease,
    KillReplica,
    PromoteInstance,
    RemoveDeployment,
    RemoveReplicas,
    RequestRestart,
    SetGoal,
    Transition,
)
from cortexgrid_nb.runtime.controller.state import (
    STALL_AFTER_S,
    DeploymentState,
    Goal,
    Instance,
    InstanceState,
    Replica,
)
from cortexgrid_nb.runtime.controller.targets import is_application_synced
from cortexgrid_nb.runtime.messages import (
    IDLE_REPORT_INTERVAL_S,
    LONG_CALL_S,
    SWITCH_DRAIN_TIMEOUT_S,
    ErrorKind,
    ReplicaError,
    ReplicaState,
)
from cortexgrid_nb.store.documents import Release

REPLICA_START_TIMEOUT_S = 60
"""A replica that Ray has not started by then lost its CPUs or RAM to other work, and is planned again."""
ROUTE_CHANGE_TIMEOUT_S = 10
ACTIVATION_TIMEOUT_S = 120
GPU_OPERATION_TIMEOUT_S = 600
"""For a replica that cannot enforce its own, shorter timeout."""
ROUTE_PROPAGATION_DELAY_S = 0.25
"""Adding the route takes a replica out of service for a moment, so the first requests go through the gateway."""
RETIREMENT_TIMEOUT_S = 60
"""For a terminating replica that has no call and still does not retire."""
AWAITED_TTL_S = 1.0
REPLICA_GRACE_S = 1.0
"""The controller enforces a timeout this much later than the replica does."""
SWITCH_TIMEOUT_S = 120
MAX_START_ATTEMPTS = 3
STOPPING_GOALS = (Goal.SUSPEND, Goal.UNLOAD, Goal.DELETE)


@dataclass(frozen=True)
class Context:
    now: float
    drain_timeout_s: float
    can_suspend: Callable[[Instance], bool]


def reconcile(state: DeploymentState, context: Context) -> list[Action]:
    """Return the actions of one step. The caller applies them and asks again, until there are none."""
    return (
        _reconcile_drains(state, context)
        or (_reconcile_incoming(state, state.incoming, context) if state.incoming else [])
        or (_reconcile_current(state, state.current, context) if state.current else [])
        or _reconcile_goal(state)
    )


def pause_instance(instance: Instance, reason: str, context: Context) -> Transition:
    next_state = InstanceState.SUSPENDING if context.can_suspend(instance) else InstanceState.UNROUTING
    return Transition(next_state, "paused", reason)


def _is_awaited(replica: Replica, now: float) -> bool:
    return now < replica.awaited_at + AWAITED_TTL_S


def _is_abandoned(replica: Replica) -> bool:
    return replica.status.long_call is not None and not replica.status.in_flight


def _kill_abandoned(replica: Replica) -> KillReplica:
    return KillReplica(replica, f"{replica.status.long_call} and its caller has left")


def _is_grace_period_over(replica: Replica, draining_since: float, now: float) -> bool:
    if (grace_s := replica.grace_period_s) is None:
        return False
    # Until this timeout, a proxy that is slow to change its routes may send requests, which a restart should not end.
    if not grace_s or now >= draining_since + grace_s + ROUTE_CHANGE_TIMEOUT_S:
        return True
    # The replica needs the period to redirect its queued calls. Those that it has forwarded would end with it.
    target, call = replica.target, replica.find_long_call(now)
    has_redirected = target and target.retire and target.is_forced and now >= replica.target_since + grace_s
    return bool(has_redirected and call and call.age_s > LONG_CALL_S + REPLICA_GRACE_S and not replica.status.forwarded)


def _reconcile_drains(state: DeploymentState, context: Context) -> list[Action]:
    """Kill the replicas that have finished draining, and those whose calls have blocked others for too long."""
    now, actions = context.now, list[Action]()
    for replica in state.replicas:
        status = replica.status
        if replica.draining_since is None or replica.is_being_killed:
            continue
        is_blocking = state.goal in STOPPING_GOALS or _is_awaited(replica, now)
        is_overdue = is_blocking and now > replica.draining_since + context.drain_timeout_s
        long_call = replica.find_long_call(now)
        has_calls = bool(status.in_flight or long_call)
        if has_calls and (is_overdue or _is_grace_period_over(replica, replica.draining_since, now)):
            calls = long_call or f"{status.in_flight} requests were in flight"
            actions.append(KillReplica(replica, f"ended a replica that did not finish draining: {calls}"))
        elif replica in state.terminating and is_application_synced(state):
            has_requests = status.state is ReplicaState.FAILED and status.release_id is not None
            is_stuck = not has_calls and now > replica.draining_since + RETIREMENT_TIMEOUT_S
            if is_stuck or not (replica.is_loaded or has_requests):
                actions.append(KillReplica(replica))
            elif is_blocking and replica.is_stalled(now) and not replica.has_acknowledged and _is_abandoned(replica):
                actions.append(_kill_abandoned(replica))  # its event loop is blocked, so it cannot retire
    return actions


def _reconcile_incoming(state: DeploymentState, incoming: Instance, context: Context) -> list[Action]:
    release, newest = incoming.release, state.newest_release
    # A start continues after its caller has left, or a caller with a short timeout could never succeed.
    if state.goal in STOPPING_GOALS or newest is None or newest.id != release.id:
        return [CancelStart()]
    errors = [incoming.error, *(replica.status.error for replica in incoming.replicas)]
    if error := next(filter(None, errors), None):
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
    if any(replica.status.state is ReplicaState.RETIRED for replica in incoming.replicas):
        return [CancelStart()]
    for replica in incoming.replicas:
        call = replica.find_long_call(context.now)
        if call and _is_awaited(replica, context.now) and call.age_s > context.drain_timeout_s:
            message = f"{call.stack}\n{call} while another model waited; the limit is drain_timeout_s".lstrip()
            return [CancelStart(), FailRelease(release, ReplicaError(ErrorKind.MODEL, message))]
    observed = state.application.observed
    if observed and observed.error and not incoming.replicas:
        return [CancelStart(), FailRelease(release, ReplicaError(ErrorKind.MODEL, observed.error))]
    if incoming.unbound and context.now > incoming.unbound_since + REPLICA_START_TIMEOUT_S:
        return [RemoveReplicas((), from_incoming=True) if incoming.replicas else CancelStart()]
    loaded_count = len(incoming.loaded_replicas)
    is_complete = loaded_count == incoming.replica_count or state.current is None
    return [PromoteInstance()] if loaded_count and is_complete else []


def _reconcile_current(state: DeploymentState, current: Instance, context: Context) -> list[Action]:
    if current.state is InstanceState.UNROUTING:
        return [DropInstance()] if _is_unrouted(state, current, context.now) else []
    return (
        _reconcile_faults(state, current, context)
        or _reconcile_progress(state, current, context)
        or _reconcile_pause(state, current, context)
        or (_reconcile_update(state, current, context) if current.state is InstanceState.RUNNING else [])
        or _reconcile_application(state, current, context.now)
    )


def _is_unrouted(state: DeploymentState, current: Instance, now: float) -> bool:
    if not current.replicas or state.incoming:
        return True
    if state.forwarded_requests and current.loaded_replicas:
        return False
    if not current.routed or now > current.state_since + ROUTE_CHANGE_TIMEOUT_S:
        return True
    # Losing its route takes a replica out of the proxy for a moment, and a request may be waiting for it.
    observed = state.application.observed if is_application_synced(state) else None
    return observed is not None and not observed.is_changing and not state.application.is_routed


def _reconcile_faults(state: DeploymentState, current: Instance, context: Context) -> list[Action]:
    now = context.now
    failed = [r for r in current.replicas if r.status.state in (ReplicaState.FAILED, ReplicaState.RETIRED)]
    error = current.error or next((replica.status.error for replica in failed), None)
    if current.loaded_replicas:
        if error or failed:
            return [RemoveReplicas(tuple(failed), f"lost a replica: {_get_last_line(error)}"), BackOff()]
        if current.unbound and now > current.unbound_since + REPLICA_START_TIMEOUT_S:
            return [RemoveReplicas((), "Ray did not start a replica in time"), BackOff()]
        timeout_s = ACTIVATION_TIMEOUT_S if current.state is InstanceState.ACTIVATING else GPU_OPERATION_TIMEOUT_S
        is_transitional = current.state in (InstanceState.ACTIVATING, InstanceState.RESUMING)
        if not is_transitional or now < current.state_since + timeout_s:
            return []
        error = ReplicaError(ErrorKind.CRASH, f"it was still {current.state} after {timeout_s} s")
    was_active = current.state not in (InstanceState.SUSPENDING, InstanceState.SUSPENDED)
    reason = f"its replica was lost: {_get_last_line(error)}"
    actions: list[Action] = [
        Transition(InstanceState.UNROUTING, "lost", reason if was_active else f"{state.pause_reason}; then {reason}")
    ]
    candidate = state.record.candidate
    if candidate and state.can_update_in_place and current.state is InstanceState.RUNNING and not state.incoming:
        message = "the replica died while it switched to the new code"
        actions.append(FailRelease(candidate, ReplicaError(ErrorKind.CRASH, message)))
    if was_active and state.goal is Goal.NONE:
        actions.append(SetGoal(Goal.RUN))
    return [*actions, BackOff()] if was_active else actions


def _get_last_line(error: ReplicaError | None) -> str:
    return error.message.splitlines()[-1] if error else "its process had to be replaced"


def _reconcile_progress(state: DeploymentState, current: Instance, context: Context) -> list[Action]:
    """Leave a transitional state once Serve or the replica has confirmed it."""
    primary = current.loaded_replicas[0]
    status = primary.status
    if current.state is InstanceState.ACTIVATING:
        observed = state.application.observed if is_application_synced(state) else None
        own_ids = {replica.id for replica in current.loaded_replicas}
        if observed and observed.running_replicas and observed.running_replicas <= own_ids:
            return [Transition(InstanceState.RUNNING)]
    elif current.state is InstanceState.SUSPENDING:
        if primary.has_acknowledged and status.state is ReplicaState.SUSPENDED:
            return [Transition(InstanceState.SUSPENDED)]
        if _is_abandoned(primary):
            return [_kill_abandoned(primary)]
        stalled_at = max(primary.awaited_at, current.state_since + STALL_AFTER_S)
        if primary.is_stalled(context.now) and context.now > stalled_at + AWAITED_TTL_S and state.goal is Goal.NONE:
            return [Transition(InstanceState.RESUMING, "resumed", "no longer pausing: no other model waits for it")]
    elif current.state is InstanceState.RESUMING and primary.has_acknowledged:
        if status.state is ReplicaState.READY and not status.queued:
            return [Transition(InstanceState.RUNNING)]
        if status.state is ReplicaState.SUSPENDED:
            reason = f"could not resume, and is planned again: {_get_last_line(status.error)}"
            actions: list[Action] = [Transition(InstanceState.SUSPENDED, "error", reason), BackOff(is_start=True)]
            if state.failed_start_count + 1 >= MAX_START_ATTEMPTS:
                actions.append(RequestRestart("its GPU stayed too full for a resume"))
            return actions
    return []


def _reconcile_pause(state: DeploymentState, current: Instance, context: Context) -> list[Action]:
    if state.goal is Goal.DELETE:
        return [Transition(InstanceState.UNROUTING)]
    if state.goal is Goal.UNLOAD:
        return [Transition(InstanceState.UNROUTING, "paused", "paused by request")]
    if state.goal is Goal.SUSPEND and current.state is InstanceState.RUNNING:
        return [pause_instance(current, "paused by request", context)]
    return []


def _reconcile_update(state: DeploymentState, current: Instance, context: Context) -> list[Action]:
    release, replicas = state.newest_release, current.loaded_replicas
    timeout_s = current.release.request_timeout
    for replica in replicas:
        call, grace_s = replica.status.long_call, REPLICA_GRACE_S
        if replica.is_holding_gil(context.now):  # its call began at most one report interval after its last status
            call, grace_s = replica.find_long_call(context.now), IDLE_REPORT_INTERVAL_S
        # The replica enforces the timeout itself, unless its event loop is blocked or a restart has failed.
        if (
            timeout_s
            and call
            and not (current.restart_reason or replica.restart_reason or replica.is_being_killed)
            and call.age_s > timeout_s + grace_s
        ):
            return [KillReplica(replica, f"{call}, beyond request_timeout={timeout_s:g}")]
    if release is None or not state.can_update_in_place:
        return []
    if reason := next(filter(None, (replica.restart_reason for replica in replicas)), ""):
        return [RequestRestart(reason)]
    for replica in replicas:
        error = replica.status.error
        if error and error.release_id == release.id != replica.status.release_id:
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


def _reconcile_application(state: DeploymentState, current: Instance, now: float) -> list[Action]:
    if state.incoming or current.state is InstanceState.ACTIVATING:
        return []
    max_count = state.record.num_replicas if current.state is InstanceState.RUNNING else 1
    if current.replica_count > max_count:
        ordered = sorted(current.replicas, key=lambda replica: not replica.is_loaded)
        return [RemoveReplicas(tuple(ordered[max_count:]))]
    if not current.routed and now > current.state_since + ROUTE_PROPAGATION_DELAY_S:
        return [AddRoute()]
    return []


def _reconcile_goal(state: DeploymentState) -> list[Action]:
    if state.goal is Goal.DELETE:
        is_gone = not (state.instances or state.terminating or state.application.exists)
        return [RemoveDeployment()] if is_gone else []
    if state.goal is Goal.RUN:
        is_reached = state.is_failed or (state.is_in(InstanceState.RUNNING) and state.can_update_in_place)
    elif state.goal is Goal.SUSPEND:
        is_reached = state.is_paused
    else:
        # A replica that forwards a request lives until the model has started again for it.
        has_exited = state.current is None and all(replica.status.in_flight for replica in state.terminating)
        is_reached = state.goal is Goal.UNLOAD and state.is_paused and has_exited
    return [SetGoal(Goal.NONE)] if is_reached else []
