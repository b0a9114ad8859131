"""What Serve and each replica should be doing, derived from a deployment's state."""

from __future__ import annotations

import uuid
from collections.abc import Iterable
from dataclasses import replace

from cortexgrid_nb.runtime.access import create_model_access
from cortexgrid_nb.runtime.backend import ApplicationSpec
from cortexgrid_nb.runtime.controller.state import DeploymentState, InstanceState, Replica
from cortexgrid_nb.runtime.messages import ReplicaMode, ReplicaTargetState
from cortexgrid_nb.store.documents import Release
from cortexgrid_nb.store.keys import NamedKey


def get_application_spec(state: DeploymentState) -> ApplicationSpec | None:
    instance = state.incoming or state.current
    if instance is None:
        return None
    return ApplicationSpec(
        replica_spec=instance.spec,
        replica_count=max(instance.replica_count, 1),
        routed=instance.routed and instance.state is not InstanceState.UNROUTING,
        surge=instance.surge,
        start_nodes=tuple(assignment.node for assignment in instance.unbound),
        retained_replicas=frozenset(replica.id for replica in instance.replicas),
        has_surplus_replicas=any(replica.status.spec.id == instance.spec.id for replica in state.terminating),
    )


def is_application_synced(state: DeploymentState) -> bool:
    expected, application = get_application_spec(state), state.application
    return application.applied == expected and application.exists == (expected is not None)


def _get_mode(state: DeploymentState, replica: Replica) -> tuple[ReplicaMode, Release | None]:
    if state.incoming and replica in state.incoming.replicas:
        return ReplicaMode.LOAD, state.incoming.release
    current = state.current
    if current is None or replica not in current.replicas:
        has_successor = state.is_in(InstanceState.ACTIVATING, InstanceState.RUNNING)
        is_outdated = state.record.release is not None and replica.status.release_id != state.record.release.id
        may_serve = replica.holds_gpu and not is_outdated
        return ReplicaMode.DRAIN if may_serve and not has_successor else ReplicaMode.FORWARD, None
    if current.state is InstanceState.SUSPENDING or not replica.holds_gpu:
        return ReplicaMode.SUSPEND, None
    is_updating = current.state is InstanceState.RUNNING and state.can_update_in_place and replica.is_loaded
    return ReplicaMode.SERVE, state.newest_release if is_updating else current.release


def update_replica_target(
    state: DeploymentState,
    replica: Replica,
    gpu_uuids: tuple[str, ...],
    memory_limits_mib: tuple[int, ...],
    named_keys: Iterable[NamedKey],
    now: float,
) -> None:
    """Set `replica.target`, and notify the replica if it has changed."""
    mode, release = _get_mode(state, replica)
    previous = replica.target
    # Serve must have dropped a terminating replica, and have another to use, before it closes its port.
    may_retire = is_application_synced(state) and not state.is_in(InstanceState.ACTIVATING)
    target = ReplicaTargetState(
        revision=previous.revision if previous else "",
        mode=mode,
        release=release,
        access=previous.access if previous else create_model_access(state.record, named_keys),
        report_id=previous.report_id if previous else uuid.uuid4().hex,
        assignment=replica.assignment,
        gpu_uuids=gpu_uuids,
        retire=replica in state.terminating and (may_retire or bool(previous and previous.retire)),
        is_route_changing=mode is ReplicaMode.FORWARD or (mode is ReplicaMode.DRAIN and state.current is not None),
        is_forced=replica.grace_period_s is not None,
        may_queue_forwarded=mode is ReplicaMode.FORWARD and not replica.holds_gpu,
        environment=state.environment,
        memory_limits_mib=memory_limits_mib,
    )
    if target != previous:
        target, replica.target_since = replace(target, revision=uuid.uuid4().hex), now
    elif previous and previous.memory_limits_mib == memory_limits_mib:
        return
    replica.target = target
    replica.target_changed.set()
