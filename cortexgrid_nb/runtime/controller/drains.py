"""Decides when a replica that drains is killed. It is pure."""

from __future__ import annotations

from cortexgrid_nb.runtime.controller.actions import KillReplica
from cortexgrid_nb.runtime.controller.state import (
    STALL_AFTER_S,
    STOPPING_GOALS,
    DeploymentState,
    Replica,
    Routing,
)
from cortexgrid_nb.runtime.messages import LONG_CALL_S, ReplicaMode, ReplicaState

STOP_TIMEOUT_S = 60
"""For a terminating replica that has no call and still does not stop."""
FORCED_DRAIN_TIMEOUT_S = 10
"""How long a restart lets short calls run beyond its grace period."""
REPLICA_GRACE_S = 1.0
"""The controller enforces a timeout this much later than the replica does."""


def select_replicas_to_kill(state: DeploymentState, now: float, drain_timeout_s: float) -> list[KillReplica]:
    kills = []
    for replica in state.replicas:
        if replica.draining_since is None or replica.is_being_killed:
            continue
        status, long_call = replica.status, replica.find_long_call(now)
        is_blocking = state.goal in STOPPING_GOALS or replica.is_awaited(now)
        is_overdue = is_blocking and not replica.has_job and now > replica.draining_since + drain_timeout_s
        has_calls = bool(status.in_flight or long_call or replica.has_job or replica.routing is Routing.DRAINING)
        if has_calls and (is_overdue or _is_grace_period_over(replica, now)):
            calls = replica.job or long_call or f"{status.in_flight} requests were in flight"
            kills.append(KillReplica(replica, f"ended a replica that did not finish draining: {calls}"))
        elif status.state is ReplicaState.FAILED and long_call and _is_blocked(replica, now):
            kills.append(KillReplica(replica, f"{long_call} and blocks the event loop"))
        elif replica.routing is not Routing.NONE or (replica.has_job and replica.is_loaded):
            continue
        elif replica in state.terminating and _has_stopped(replica, now):
            kills.append(KillReplica(replica))
        elif long_call and _is_abandoned(replica, now, is_blocking=is_blocking or replica not in state.terminating):
            kills.append(KillReplica(replica, f"{long_call} and its caller has left"))
    return kills


def _is_grace_period_over(replica: Replica, now: float) -> bool:
    """The replica needs the period, from when it learns of it, to give its queued calls back to the router."""
    grace_s, target = replica.grace_period_s, replica.target
    if not grace_s:
        return grace_s is not None
    if not (target and target.is_forced and target.mode is not ReplicaMode.SERVE):
        return False
    call, elapsed_s = replica.find_long_call(now), now - replica.target_since - grace_s
    is_hung = call is not None and call.age_s > LONG_CALL_S + REPLICA_GRACE_S
    return elapsed_s >= (0 if is_hung else FORCED_DRAIN_TIMEOUT_S)


def _has_stopped(replica: Replica, now: float) -> bool:
    if replica.status.state is ReplicaState.STOPPING:
        return now > replica.target_since + STOP_TIMEOUT_S
    is_stuck = not replica.status.in_flight and now > replica.target_since + STOP_TIMEOUT_S
    return not replica.is_loaded or (replica.target is not None and is_stuck)


def _is_abandoned(replica: Replica, now: float, *, is_blocking: bool) -> bool:
    """For a replica to which the router has no open request. Its application may still run a background task."""
    if replica.has_acknowledged:
        is_waiting = replica.status.state is ReplicaState.QUIESCING
        return is_waiting and not replica.status.in_flight and not replica.is_silent(now)
    return is_blocking and _is_blocked(replica, now)


def _is_blocked(replica: Replica, now: float) -> bool:
    return not replica.has_acknowledged and now > replica.target_since + STALL_AFTER_S
