"""After a restart of the controller: chooses the replicas that still run, and can be taken over."""

from __future__ import annotations

from collections.abc import Collection

from cortexgrid_nb.runtime.controller.actions import AdoptReplicas
from cortexgrid_nb.runtime.controller.state import DeploymentState, InstancePhase
from cortexgrid_nb.runtime.messages import ReplicaMode, ReplicaState


def select_replicas_to_adopt(state: DeploymentState, live_app_names: Collection[str]) -> AdoptReplicas | None:
    """Choose, from `state.terminating`, the newest instance that serves a recorded release.

    The others end, and an unfinished start begins again.
    """
    usable = [
        replica
        for replica in sorted(state.terminating, key=lambda replica: replica.started_at)
        if replica.is_loaded
        and replica.status.spec.app_name in live_app_names
        and replica.status.target_mode is not ReplicaMode.STOP
    ]
    for release in filter(None, (state.record.candidate, state.record.release)):
        if not (serving := [replica for replica in usable if replica.status.release_id == release.id]):
            continue
        newest = max(serving, key=lambda r: (r.status.target_mode is ReplicaMode.SERVE, r.started_at))
        replicas = [r for r in usable if r.status.spec.instance_id == newest.status.spec.instance_id]
        if ready := [r for r in replicas if r.status.state in (ReplicaState.READY, ReplicaState.SWITCHING)]:
            return AdoptReplicas(release, tuple(ready), InstancePhase.RUNNING)
        return AdoptReplicas(
            release, (newest,), InstancePhase.RESUMING if newest.holds_gpu else InstancePhase.SUSPENDED
        )
    return None
