"""What each replica should be doing, derived from its deployment's state."""

from __future__ import annotations

import uuid
from collections.abc import Iterable
from dataclasses import replace

from cortexgrid_nb.records import JobPhase
from cortexgrid_nb.runtime.access import create_model_access
from cortexgrid_nb.runtime.controller.state import DeploymentState, InstancePhase, Replica, Routing
from cortexgrid_nb.runtime.messages import ReplicaMode, ReplicaTargetState
from cortexgrid_nb.store.documents import Release
from cortexgrid_nb.store.keys import NamedKey


def _get_mode(state: DeploymentState, replica: Replica) -> tuple[ReplicaMode, Release | None]:
    if state.incoming and replica in state.incoming.replicas:
        return ReplicaMode.SERVE, state.incoming.release
    current = state.current
    if current is None or replica not in current.replicas:
        final_mode = ReplicaMode.STOP
    elif current.state is InstancePhase.SUSPENDING or not replica.holds_gpu:
        final_mode = ReplicaMode.SUSPEND
    else:
        is_updating = current.state is InstancePhase.RUNNING and state.can_update_in_place and replica.is_loaded
        return ReplicaMode.SERVE, state.newest_release if is_updating else current.release
    return final_mode if replica.routing is Routing.NONE and not replica.has_job else ReplicaMode.DRAIN, None


def update_replica_target(
    state: DeploymentState,
    replica: Replica,
    gpu_uuids: tuple[str, ...],
    memory_limits_mib: tuple[int, ...],
    named_keys: Iterable[NamedKey],
    now: float,
) -> None:
    """Set `replica.target`, and notify the replica if it has changed."""
    (mode, release), previous = _get_mode(state, replica), replica.target
    if mode is ReplicaMode.DRAIN and replica.routing in (Routing.PENDING, Routing.ACTIVE):
        return  # a route changes before the replica does
    is_forced = replica.grace_period_s is not None
    job = replica.job if replica.job and replica.job.phase is JobPhase.RUNNING else None
    if previous and (previous.mode, previous.release, previous.job, previous.is_forced) == (
        mode,
        release,
        job,
        is_forced,
    ):
        if previous.memory_limits_mib == memory_limits_mib:
            return
        replica.target = replace(previous, memory_limits_mib=memory_limits_mib)
    else:
        replica.target_since = now
        replica.target = ReplicaTargetState(
            revision=uuid.uuid4().hex,
            mode=mode,
            release=release,
            job=job,
            is_forced=is_forced,
            access=previous.access if previous else create_model_access(state.record, named_keys),
            report_id=previous.report_id if previous else uuid.uuid4().hex,
            gpu_uuids=gpu_uuids,
            memory_limits_mib=memory_limits_mib,
            environment=state.get_environment(release) if release and not replica.status.release_id else None,
        )
    replica.target_changed.set()
