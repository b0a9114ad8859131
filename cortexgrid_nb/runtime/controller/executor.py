"""Applies actions to a deployment's state. It never waits, so a later action can always supersede an earlier one."""

from __future__ import annotations

import secrets
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import assert_never

from cortexgrid_nb.placement.snapshot import ResourceAssignment
from cortexgrid_nb.records import format_gib
from cortexgrid_nb.runtime.backend import Clock
from cortexgrid_nb.runtime.controller import actions, record_edits
from cortexgrid_nb.runtime.controller.event_log import GRID, EventLog, current_user
from cortexgrid_nb.runtime.controller.nodes import NodeTracker
from cortexgrid_nb.runtime.controller.state import DeploymentState, Goal, Instance, InstancePhase, Replica
from cortexgrid_nb.runtime.messages import DEMAND_INTERVAL_S, ErrorKind, Outage, ReplicaSpec

START_RETRY_DELAY_S = 1.0
"""Long enough for the next reading of GPU memory."""
MAX_BACKOFF_S = 60
STABLE_AFTER_S = 120
"""A failure this long after the previous back-off is counted as a first one."""
QUEUED_COUNT_TTL_S = 5 * DEMAND_INTERVAL_S
"""The count expires, in case the gateway has exited."""


def _create_specs(
    state: DeploymentState, instance_id: str, assignments: Iterable[ResourceAssignment]
) -> list[ReplicaSpec]:
    ref = state.record.ref
    return [ReplicaSpec(id=secrets.token_hex(8), instance_id=instance_id, ref=ref, assignment=a) for a in assignments]


class Executor:
    def __init__(self, clock: Clock, events: EventLog, nodes: NodeTracker, remove: Callable[[str], object]) -> None:
        """`remove` takes the name of a deployment that no longer exists."""
        self._clock, self._events, self._nodes, self._remove = clock, events, nodes, remove

    def apply_action(self, state: DeploymentState, action: actions.Action) -> None:
        now, current, incoming = self._clock.now(), state.current, state.incoming
        state.caused_by = current_user.get() or state.caused_by
        match action:
            case actions.StartInstance():
                self._start_instance(state, action, now)
            case actions.CancelStart():
                state.incoming = None
                self._terminate_replicas(state, incoming.replicas if incoming else [], now)
            case actions.PromoteInstance():
                assert incoming is not None
                self._terminate_replicas(state, current.replicas if current else [], now)
                state.start_duration_s = now - incoming.state_since
                state.current, state.incoming = incoming, None
                state.record = record_edits.commit_release(state.record, incoming.release)
                self._transition_instance(state, incoming, actions.Transition(InstancePhase.RUNNING), now)
            case actions.Transition():
                assert current is not None
                self._transition_instance(state, current, action, now)
            case actions.DropInstance():
                state.current = None
                self._record_pause(state, action.event_kind, action.reason)
                self._terminate_replicas(state, current.replicas if current else [], now)
            case actions.AdoptReplicas():
                self._adopt_replicas(state, action, now)
            case actions.SetQueuedCount():
                state.queued_count, state.queued_until = action.count, now + QUEUED_COUNT_TTL_S
                state.last_used, state.caused_by = now, action.caller or state.caused_by
            case actions.SetCause():
                state.caused_by = action.user
            case actions.EndPin():
                state.record = replace(state.record, pinned=False, pinned_until=None)
                self._events.record_event(state.name, "unpinned", "its pin has expired")
            case actions.ClearFailures():
                state.restart_reason, state.retry_at, state.start_error = "", 0, ""
            case actions.ForbidSuspension():
                state.record = replace(state.record, cannot_suspend=True)
            case actions.AddReplicas():
                assert current is not None
                current.unbound, current.unbound_since = _create_specs(state, current.id, action.assignments), now
                self._record_event(state, "scaled", f"growing to {current.replica_count} replicas")
            case actions.RemoveReplicas():
                self._remove_replicas(state, action, now)
            case actions.KillReplica():
                action.replica.is_being_killed = True
                self._record_event(state, "killed", action.reason)
            case actions.RequestRestart():
                self._request_restart(state, action)
            case actions.CommitUpdate():
                assert current is not None
                current.release, state.restart_reason = action.release, ""
                state.record = record_edits.commit_release(state.record, action.release)
                self._record_event(state, "switched", f"switched in place to version {action.release.version}")
            case actions.FailRelease():
                self._fail_release(state, action, now)
            case actions.BackOff():
                self._back_off(state, action, now)
            case actions.SetGoal():
                state.goal = action.goal if state.goal is not Goal.DELETE else Goal.DELETE
                if action.goal in (Goal.SUSPEND, Goal.UNLOAD):
                    state.pause_reason = "paused by request"
                for replica in state.replicas:
                    if action.force or (replica not in state.terminating and action.goal is Goal.NONE):
                        replica.grace_period_s = 0 if action.force else None
            case actions.RemoveDeployment():
                self._remove(state.name)
                self._record_event(state, "undeployed", "undeployed")
            case _:
                assert_never(action)
        state.is_fully_planned = False
        self._events.notify_change()

    def _record_event(self, state: DeploymentState, kind: str, text: str) -> None:
        if text:
            self._events.record_event(state.name, kind, text, GRID if kind in ("lost", "killed") else state.caused_by)

    def _record_pause(self, state: DeploymentState, kind: str, reason: str) -> None:
        self._record_event(state, kind, reason)
        if reason and state.goal not in (Goal.SUSPEND, Goal.UNLOAD):
            state.pause_reason = reason

    @staticmethod
    def _adopt_replicas(state: DeploymentState, action: actions.AdoptReplicas, now: float) -> None:
        for replica in action.replicas:
            state.terminating.remove(replica)
            replica.draining_since, replica.holds_gpu = None, action.state is not InstancePhase.SUSPENDED
        instance_id = action.replicas[0].status.spec.instance_id
        state.current = Instance(instance_id, action.release, action.state, now, list(action.replicas))
        state.record = record_edits.commit_release(state.record, action.release)

    def _start_instance(self, state: DeploymentState, action: actions.StartInstance, now: float) -> None:
        first, instance_id = action.assignments[0], secrets.token_hex(8)
        specs = _create_specs(state, instance_id, action.assignments)
        state.start_error = ""
        state.incoming = Instance(instance_id, action.release, InstancePhase.STARTING, now, [], specs, now)
        if state.current:
            loading = tuple(replica for replica in state.current.replicas if not replica.is_loaded)
            self._remove_replicas(state, actions.RemoveReplicas(loading), now)
        node = self._nodes.nodes[first.node]
        gpu = f" ({format_gib(node.gpu_memory_mib)} GPU)" if first.gpu_ids else ""
        self._record_event(state, "placed", f"placed on {node.name}{gpu}")

    def _transition_instance(
        self, state: DeploymentState, current: Instance, action: actions.Transition, now: float
    ) -> None:
        previous_state, duration_s = current.state, now - current.state_since
        current.transition(action.state, now)
        is_draining = action.state is InstancePhase.SUSPENDING
        (self._record_event if action.state is InstancePhase.RESUMING else self._record_pause)(
            state, action.event_kind, action.reason
        )
        for replica in current.replicas:
            replica.draining_since = (replica.draining_since or now) if is_draining else None
        if action.state is InstancePhase.SUSPENDING:
            self._remove_replicas(
                state,
                actions.RemoveReplicas(tuple(r for r in current.replicas if r is not current.loaded_replicas[0])),
                now,
            )
        elif action.state in (InstancePhase.SUSPENDED, InstancePhase.RESUMING):
            current.replicas[0].holds_gpu = action.state is InstancePhase.RESUMING
        elif action.state is InstancePhase.RUNNING:
            state.last_used, state.failed_start_count = now, 0
            version = current.release.version
            if previous_state is InstancePhase.RESUMING:
                state.resume_duration_s = duration_s
                self._record_event(state, "resumed", f"version {version} resumed in {duration_s * 1000:.0f} ms")
            else:
                self._record_event(state, "started", f"version {version} is ready")

    def _remove_replicas(self, state: DeploymentState, action: actions.RemoveReplicas, now: float) -> None:
        instance = state.incoming if action.from_incoming else state.current
        assert instance is not None
        instance.replicas = [replica for replica in instance.replicas if replica not in action.replicas]
        instance.unbound, instance.error = [], None
        self._terminate_replicas(state, list(action.replicas), now)
        self._record_event(state, "scaled", action.reason)

    def _request_restart(self, state: DeploymentState, action: actions.RequestRestart) -> None:
        if state.current:
            state.current.restart_reason = state.restart_reason = action.reason
            self._record_event(state, "restarting", f"starting a new instance: {action.reason}")
        if action.grace_period_s is not None:
            for replica in state.replicas:
                replica.grace_period_s = action.grace_period_s

    @staticmethod
    def _back_off(state: DeploymentState, action: actions.BackOff, now: float) -> None:
        if action.is_start:
            state.failed_start_count += 1
            state.retry_at = now + state.failed_start_count * START_RETRY_DELAY_S
        else:
            state.failure_count = 1 if now > state.retry_at + STABLE_AFTER_S else state.failure_count + 1
            state.retry_at = now + min(2 ** (state.failure_count - 1) - 1, MAX_BACKOFF_S)

    def _fail_release(self, state: DeploymentState, action: actions.FailRelease, now: float) -> None:
        release, error = action.release, action.error
        state.failed_start_count, state.retry_at = 0, 0
        self._record_event(state, "failed", f"version {release.version} failed: {error.message.splitlines()[-1]}")
        is_served_release = release is state.record.release
        if state.current:  # the instance keeps serving
            state.current.restart_reason = ""
            state.retry_at = now + START_RETRY_DELAY_S if is_served_release else 0
            for replica in state.current.replicas:
                call = replica.find_long_call(now)
                if call and is_served_release and replica.grace_period_s is not None:  # it was meant to end this call
                    self.apply_action(state, actions.KillReplica(replica, f"ended by a restart: {call}"))
                replica.grace_period_s = None
        if is_served_release and state.goal is Goal.RUN:
            state.goal = Goal.NONE
        if is_served_release and error.kind in (ErrorKind.UNAVAILABLE, ErrorKind.OUT_OF_MEMORY):
            state.outage, state.start_error = Outage(state.outage.number + 1, error.message), error.message
            state.queued_count, state.pause_reason = 0, f"could not start: {error.message}"
        else:
            state.record = record_edits.fail_release(state.record, release, error.message)
        if is_served_release and state.current and state.is_in(InstancePhase.SUSPENDED):
            # Its queued requests get the error from the gateway; otherwise they would cause another start.
            self.apply_action(state, actions.DropInstance())

    @staticmethod
    def _terminate_replicas(state: DeploymentState, replicas: list[Replica], now: float) -> None:
        for replica in replicas:
            replica.draining_since = replica.draining_since or now
        state.terminating.extend(replicas)
