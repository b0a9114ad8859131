"""Applies actions to a deployment's state. It never waits, so a later action can always supersede an earlier one."""

from __future__ import annotations

import uuid
from collections.abc import Callable
from typing import assert_never

from cortexgrid_nb.records import format_gib
from cortexgrid_nb.runtime.backend import Clock
from cortexgrid_nb.runtime.controller import actions, record_edits
from cortexgrid_nb.runtime.controller.event_log import EventLog
from cortexgrid_nb.runtime.controller.nodes import NodeTracker
from cortexgrid_nb.runtime.controller.state import DeploymentState, Goal, Instance, InstanceState, Replica
from cortexgrid_nb.runtime.messages import ErrorKind, ReplicaSpec

START_RETRY_DELAY_S = 1.0
"""Long enough for the next reading of GPU memory."""
MAX_BACKOFF_S = 60
STABLE_AFTER_S = 120
"""A failure this long after the previous back-off is counted as a first one."""


class Executor:
    def __init__(self, clock: Clock, events: EventLog, nodes: NodeTracker, remove: Callable[[str], object]) -> None:
        """`remove` takes the name of a deployment that no longer exists."""
        self._clock, self._events, self._nodes, self._remove = clock, events, nodes, remove

    def apply_action(self, state: DeploymentState, action: actions.Action) -> None:
        now, current, incoming = self._clock.now(), state.current, state.incoming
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
                incoming.transition(InstanceState.ACTIVATING, now)
                state.current, state.incoming = incoming, None
                state.record = record_edits.commit_release(state.record, incoming.release)
            case actions.Transition():
                assert current is not None
                self._transition_instance(state, current, action, now)
            case actions.DropInstance():
                state.current = None
                self._terminate_replicas(state, current.replicas if current else [], now)
            case actions.AddRoute():
                assert current is not None
                current.routed = True
            case actions.AddReplicas():
                assert current is not None
                current.unbound, current.unbound_since = list(action.assignments), now
                self._events.record_event(state.name, "scaled", f"growing to {current.replica_count} replicas")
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
            self._events.record_event(state.name, kind, text)

    def _start_instance(self, state: DeploymentState, action: actions.StartInstance, now: float) -> None:
        first, current = action.assignments[0], state.current
        spec = ReplicaSpec(
            id=uuid.uuid4().hex, ref=state.record.ref, node=first.node, cpus=first.cpus, ram_mib=first.ram_mib
        )
        state.outage = (0, "")
        state.incoming = Instance(
            spec,
            action.release,
            InstanceState.STARTING,
            now,
            unbound=list(action.assignments),
            unbound_since=now,
            routed=current is not None and current.routed,
            surge=current is not None,
        )
        if current:  # Serve stops the replicas of the old spec that are still starting
            loading = tuple(replica for replica in current.replicas if not replica.is_loaded)
            self._remove_replicas(state, actions.RemoveReplicas(loading), now)
        node = self._nodes.nodes[first.node]
        gpu = f" ({format_gib(node.gpu_memory_mib)} GPU)" if first.gpu_ids else ""
        self._record_event(state, "placed", f"placed on {node.name}{gpu}")

    def _transition_instance(
        self, state: DeploymentState, current: Instance, action: actions.Transition, now: float
    ) -> None:
        previous_state, duration_s = current.state, now - current.state_since
        current.transition(action.state, now)
        self._record_event(state, action.event_kind, action.reason)
        if (
            action.reason
            and action.state is not InstanceState.RESUMING
            and state.goal not in (Goal.SUSPEND, Goal.UNLOAD)
        ):
            state.pause_reason = action.reason
        is_draining = action.state in (InstanceState.SUSPENDING, InstanceState.UNROUTING)
        for replica in current.replicas:
            replica.draining_since = (replica.draining_since or now) if is_draining else None
        if action.state is InstanceState.SUSPENDING:
            self._remove_replicas(
                state,
                actions.RemoveReplicas(tuple(r for r in current.replicas if r is not current.loaded_replicas[0])),
                now,
            )
        elif action.state in (InstanceState.SUSPENDED, InstanceState.RESUMING):
            current.replicas[0].holds_gpu = action.state is InstanceState.RESUMING
        elif action.state is InstanceState.RUNNING:
            state.last_used, state.failed_start_count = now, 0
            version = current.release.version
            if previous_state is InstanceState.RESUMING:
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
        for replica in state.replicas:
            replica.restart_reason = ""
            if action.grace_period_s is not None:
                if replica.draining_since is not None and replica.grace_period_s is None:
                    replica.draining_since = self._clock.now()  # it needs the period to redirect its queued calls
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
            state.outage, state.pause_reason = (now, error.message), f"could not start: {error.message}"
            state.queued_requests.clear()
        else:
            state.record = record_edits.fail_release(state.record, release, error.message)
        if is_served_release and state.current and state.is_in(InstanceState.SUSPENDED):
            # Its queued requests get the error from the gateway; otherwise they would cause another start.
            self._transition_instance(state, state.current, actions.Transition(InstanceState.UNROUTING), now)

    @staticmethod
    def _terminate_replicas(state: DeploymentState, replicas: list[Replica], now: float) -> None:
        for replica in replicas:
            replica.draining_since = replica.draining_since or now
        state.terminating.extend(replicas)
