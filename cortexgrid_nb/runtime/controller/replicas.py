"""Keeps track of every model's live replicas, from their status reports and from their nodes."""

from __future__ import annotations

import contextlib
from collections import deque
from dataclasses import replace

from cortexgrid_nb.protocol.schemas import Usage
from cortexgrid_nb.runtime.backend import Clock
from cortexgrid_nb.runtime.controller.event_log import EventLog
from cortexgrid_nb.runtime.controller.nodes import NodeTracker
from cortexgrid_nb.runtime.controller.state import DeploymentState, Instance, InstanceState, Replica
from cortexgrid_nb.runtime.messages import (
    LONG_POLL_TIMEOUT_S,
    ErrorKind,
    ReplicaError,
    ReplicaMode,
    ReplicaState,
    ReplicaStatus,
    ReplicaTargetState,
)
from cortexgrid_nb.runtime.node.output_file import FinalOutput, describe_crash

MAX_EXITED_IDS = 1000
PEAK_HYSTERESIS = 1.05


def sum_usage(state: DeploymentState) -> Usage:
    usages = [state.past_usage, *(replica.status.usage for replica in state.replicas)]
    return Usage(
        sum(usage.requests for usage in usages),
        sum(usage.errors for usage in usages),
        round(sum(usage.per_second for usage in usages), 1),
        next((usage.latency_ms for usage in reversed(usages) if usage.latency_ms is not None), None),
        max(usage.peak_vram_mib or 0 for usage in usages) or None,
    )


class ReplicaTracker:
    def __init__(self, clock: Clock, events: EventLog, nodes: NodeTracker) -> None:
        self._clock, self._events, self._nodes = clock, events, nodes
        self._by_id: dict[str, Replica] = {}
        self._exited_ids: deque[str] = deque(maxlen=MAX_EXITED_IDS)

    def list_replicas(self, node_id: str | None = None) -> list[Replica]:
        return [replica for replica in self._by_id.values() if node_id in (None, replica.status.node)]

    def has_exited(self, replica_id: str) -> bool:
        return replica_id in self._exited_ids

    def record_status(self, state: DeploymentState, status: ReplicaStatus) -> None:
        now = self._clock.now()
        replica = self._by_id.get(status.id) or self._add_replica(state, status, now)
        previous = replica.status
        self._events.history.record_logs(state.record.ref, status.logs)
        self._events.history.record_requests(state.record.ref, status.requests)
        state.log_count += len(status.logs)
        replica.restart_reason = replica.restart_reason or status.restart_reason
        if status.sequence < previous.sequence:
            return
        replica.status, replica.reported_at, replica.node_report_count = status, now, 0
        if status.idle_s is not None:
            state.last_used = max(state.last_used, now - status.idle_s)
        if (status.state, status.vram_mib) != (previous.state, previous.vram_mib):
            self._nodes.changed_at[status.node] = now
        if status.state is ReplicaState.FAILED and status.release_id and not status.has_gpu_context:
            replica.holds_gpu = False
        elif (
            replica in state.terminating and status.state is not ReplicaState.RETIRED
        ):  # so are all replicas while a new controller recovers
            # Until it has acknowledged this controller's target, an earlier one may still resume it.
            may_resume = status.target_mode is ReplicaMode.SERVE or (
                replica.holds_gpu and replica.target is not None and not replica.has_acknowledged
            )
            replica.holds_gpu = status.state is not ReplicaState.SUSPENDED or may_resume
        self._record_peak(state, replica)
        unchanging = {"sequence": 0, "idle_s": 0, "age_s": 0, "suspended_mib": 0}
        if previous is status or replace(previous, logs=(), **unchanging) != replace(status, **unchanging):  # type: ignore[arg-type]
            self._events.notify_change()

    async def wait_for_target(
        self, replica_id: str, known: tuple[str, tuple[int, ...]], report_id: str = ""
    ) -> ReplicaTargetState | None:
        """Return the replica's target once its revision or limits differ from `known`; None if they do not in time."""
        with contextlib.suppress(TimeoutError):
            async with self._clock.timeout(LONG_POLL_TIMEOUT_S):
                while (replica := self._by_id.get(replica_id)) is None:
                    await self._events.wait_for_change(LONG_POLL_TIMEOUT_S)
                while (target := replica.target) is None or (
                    (target.revision, target.memory_limits_mib) == known and report_id in ("", target.report_id)
                ):
                    replica.target_changed.clear()
                    await replica.target_changed.wait()
                return target
        return None

    def record_final_output(self, state: DeploymentState, replica: Replica, output: FinalOutput) -> None:
        lines = output.list_lines_after(replica.status.log_offset)
        self._events.history.record_logs(state.record.ref, [(self._clock.now(), line) for line in lines])
        state.log_count += len(lines)
        replica.crash_cause = describe_crash(output.list_lines_after(0))

    def remove_replica(self, state: DeploymentState, replica: Replica) -> None:
        """Forget a replica whose process has exited."""
        if self._by_id.pop(replica.id, None) is None:
            return
        past, own = state.past_usage, replica.status.usage
        state.past_usage = replace(
            sum_usage(state), requests=past.requests + own.requests, errors=past.errors + own.errors, per_second=0
        )
        if replica in state.terminating:
            state.terminating.remove(replica)
        for instance in state.instances:
            if replica in instance.replicas:
                instance.replicas.remove(replica)
                cause = "it was ended during a call" if replica.is_being_killed else "its process died"
                cause += f": {replica.crash_cause}" if replica.crash_cause else ""
                instance.error = (
                    replica.status.error
                    if replica.status.state is ReplicaState.FAILED
                    else ReplicaError(ErrorKind.CRASH, cause)
                )
        self._exited_ids.append(replica.id)
        self._nodes.changed_at[replica.status.node] = self._clock.now()
        self._events.notify_change()

    def _add_replica(self, state: DeploymentState, status: ReplicaStatus, now: float) -> Replica:
        replica = self._by_id[status.id] = Replica(status, now - status.age_s, now, status.assignment)
        self._nodes.changed_at[status.node] = now
        instance = next((instance for instance in state.instances if instance.spec.id == status.spec.id), None)
        if instance and status.assignment is None and self._bind_assignment(instance, replica):
            instance.replicas.append(replica)
        else:
            replica.draining_since = now
            state.terminating.append(replica)
        return replica

    @staticmethod
    def _bind_assignment(instance: Instance, replica: Replica) -> bool:
        for assignment in instance.unbound:
            if assignment.node == replica.status.node:
                instance.unbound.remove(assignment)
                replica.assignment = assignment
                return True
        if instance.unbound:  # Serve ignored the node, so stop waiting for the planned replicas
            instance.unbound_since = -float("inf")
        return False

    @staticmethod
    def _record_peak(state: DeploymentState, replica: Replica) -> None:
        current, peak_mib = state.current, replica.status.usage.peak_vram_mib
        if not (current and peak_mib and replica in current.replicas and current.state is InstanceState.RUNNING):
            return
        if peak_mib > (state.record.peak_vram_mib or 0) * PEAK_HYSTERESIS:
            state.record = replace(state.record, peak_vram_mib=peak_mib)
