"""After a restart of the controller: takes over the replicas that still run."""

from __future__ import annotations

from cortexgrid_nb.runtime.controller import record_edits
from cortexgrid_nb.runtime.controller.state import DeploymentState, Instance, InstanceState
from cortexgrid_nb.runtime.messages import ReplicaMode, ReplicaState

TERMINATING_MODES = (ReplicaMode.DRAIN, ReplicaMode.FORWARD)


def adopt_replicas(state: DeploymentState, live_ids: frozenset[str], now: float) -> None:
    """Move the replicas that serve a recorded release from `state.terminating` to a new current instance.

    `live_ids` are those that Serve has started and is not stopping.
    The others end, and an unfinished start begins again.
    """
    record = state.record
    usable = [
        r
        for r in state.terminating
        if r.is_loaded and r.assignment and r.id in live_ids and r.status.target_mode not in TERMINATING_MODES
    ]
    for release in filter(None, (record.candidate, record.release)):
        first = next((replica for replica in usable if replica.status.release_id == release.id), None)
        if first is None:
            continue
        replicas = sorted((r for r in usable if r.status.spec.id == first.status.spec.id), key=lambda r: r.started_at)
        is_suspended = not any(replica.holds_gpu for replica in replicas)
        instance_state = InstanceState.SUSPENDED if is_suspended else InstanceState.RESUMING
        if all(replica.status.state is ReplicaState.READY for replica in replicas):
            instance_state = InstanceState.RUNNING
        else:
            replicas = [first]
        for replica in replicas:
            state.terminating.remove(replica)
            replica.draining_since, replica.holds_gpu = None, not is_suspended
        state.current = Instance(first.status.spec, release, instance_state, now, replicas, routed=True)
        state.record = record_edits.commit_release(record, release)
        return
