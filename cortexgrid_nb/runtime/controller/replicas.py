"""Keeps track of every model's live replicas, from their status reports and from their nodes."""

from __future__ import annotations

import contextlib
from dataclasses import replace

from cortexgrid_nb.protocol.schemas import Usage
from cortexgrid_nb.runtime.backend import Clock
from cortexgrid_nb.runtime.controller.event_log import EventLog
from cortexgrid_nb.runtime.controller.nodes import NodeTracker
from cortexgrid_nb.runtime.controller.state import DeploymentState, InstancePhase, Replica, Routing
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
        sum(usage.tokens for usage in usages),
        round(sum(usage.tokens_per_second for usage in usages), 1),
    )


class ReplicaTracker:
    def __init__(self, clock: Clock, events: EventLog, nodes: NodeTracker) -> None:
        self._clock, self._events, self._nodes = clock, events, nodes
        self._by_id: dict[str, Replica] = {}
        self._exited: dict[str, None] = {}

    def list_replicas(self, node_id: str | None = None) -> list[Replica]:
        return [replica for replica in self._by_id.values() if node_id in (None, replica.node)]

    def has_exited(self, replica_id: str) -> bool:
        return replica_id in self._exited

    def record_status(self, state: DeploymentState, status: ReplicaStatus) -> None:
        now = self._clock.now()
        replica = self._by_id.get(status.id) or self._add_replica(state, status, now)
        previous = replica.status
        self._events.history.record_logs(state.record.ref, status.logs)
        self._events.history.record_requests(state.record.ref, status.requests)
        token_count = max(status.usage.tokens - previous.usage.tokens, 0)
        self._events.history.add_usage(state.name, state.record.owner, 0, len(status.requests), token_count)
        if state.current and state.current.release.min_replicas:
            state.load.add_requests(status.requests, state.current.state_since)
        state.log_count += len(status.logs)
        if status.sequence < previous.sequence:
            return
        replica.status, replica.reported_at, replica.node_report_count = status, now, 0
        if status.idle_s is not None:
            state.last_used = max(state.last_used, now - status.idle_s)
        if (status.state, status.vram_mib) != (previous.state, previous.vram_mib):
            self._nodes.changed_at[replica.node] = now
        # So are all replicas while a new controller recovers.
        if replica in state.terminating and status.state not in (ReplicaState.STOPPING, ReplicaState.STOPPED):
            # Until it has acknowledged this controller's target, an earlier one may still resume it.
            may_resume = status.target_mode is ReplicaMode.SERVE or (
                replica.holds_gpu and replica.target is not None and not replica.has_acknowledged
            )
            replica.holds_gpu = status.state is not ReplicaState.SUSPENDED or may_resume
        self._record_peak(state, replica)
        unchanging = {"sequence": 0, "idle_s": 0, "age_s": 0, "suspended_mib": 0}
        if previous is status or replace(previous, logs=(), **unchanging) != replace(status, **unchanging):  # type: ignore[arg-type]
            self._events.notify_change()

    async def wait_for_target(self, replica_id: str, known_tag: object) -> ReplicaTargetState | None:
        if (replica := self._by_id.get(replica_id)) is None:
            await self._clock.sleep(LONG_POLL_TIMEOUT_S if self.has_exited(replica_id) else 0)
            return None
        with contextlib.suppress(TimeoutError):
            async with self._clock.timeout(LONG_POLL_TIMEOUT_S):
                while replica.target is None or replica.target.tag == known_tag:
                    replica.target_changed.clear()
                    await replica.target_changed.wait()
                return replica.target
        return None

    def record_final_output(self, state: DeploymentState, replica: Replica, output: FinalOutput) -> None:
        lines = output.list_lines_after(replica.status.log_offset)
        self._events.history.record_logs(state.record.ref, [(self._clock.now(), line) for line in lines])
        state.log_count += len(lines)
        replica.crash_cause = replica.crash_cause or describe_crash(output.list_lines_after(0))
        rows = [
            (started_at, caller, endpoint, version, 502, round(max(self._clock.now() - started_at, 0) * 1000, 2), 0.0)
            for started_at, caller, endpoint, version in output.interrupted_calls
        ]
        self._events.history.record_requests(state.record.ref, rows)

    def remove_replica(self, state: DeploymentState, replica: Replica) -> None:
        """Forget a replica whose process has exited."""
        if self._by_id.pop(replica.id, None) is None:
            return
        past, own = state.past_usage, replica.status.usage
        state.past_usage = replace(
            sum_usage(state),
            requests=past.requests + own.requests,
            errors=past.errors + own.errors,
            per_second=0,
            tokens=past.tokens + own.tokens,
            tokens_per_second=0,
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
        self._exited[replica.id] = None
        if len(self._exited) > MAX_EXITED_IDS:
            del self._exited[next(iter(self._exited))]
        self._nodes.changed_at[replica.node] = self._clock.now()
        self._events.notify_change()

    def _add_replica(self, state: DeploymentState, status: ReplicaStatus, now: float) -> Replica:
        spec = status.spec
        replica = self._by_id[status.id] = Replica(status, now - status.age_s, now)
        self._nodes.changed_at[replica.node] = now
        if instance := next((instance for instance in state.instances if spec in instance.unbound), None):
            instance.unbound.remove(spec)
            instance.replicas.append(replica)
        else:
            replica.draining_since = replica.target_since = now
            state.terminating.append(replica)
        if instance or status.target_mode:
            replica.assignment = spec.assignment
        if status.release_id and not instance:  # an earlier controller's route may lead to it
            replica.routing = Routing.PENDING
        return replica

    @staticmethod
    def _record_peak(state: DeploymentState, replica: Replica) -> None:
        current, peak_mib = state.current, replica.status.usage.peak_vram_mib
        if not (current and peak_mib and replica in current.replicas and current.state is InstancePhase.RUNNING):
            return
        if peak_mib > (state.record.peak_vram_mib or 0) * PEAK_HYSTERESIS:
            state.record = replace(state.record, peak_vram_mib=peak_mib)
