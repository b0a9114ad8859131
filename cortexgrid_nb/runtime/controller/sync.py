"""Carries a deployment's state out to Serve, to its replicas' processes and to the store."""

from __future__ import annotations

from collections.abc import Callable

from cortexgrid_nb.errors import CortexGridError, ServiceError
from cortexgrid_nb.runtime.backend import AsyncStore, Clock, ServeBackend
from cortexgrid_nb.runtime.controller.event_log import EventLog
from cortexgrid_nb.runtime.controller.state import DeploymentState, Goal, Instance, InstanceState, Replica
from cortexgrid_nb.runtime.controller.targets import get_application_spec, is_application_synced
from cortexgrid_nb.runtime.controller.tasks import TaskSet
from cortexgrid_nb.runtime.messages import ErrorKind, ReplicaError
from cortexgrid_nb.store.documents import get_record_key

BACKEND_TIMEOUT_S = 60
MIN_POLL_INTERVAL_S, MAX_POLL_INTERVAL_S = 0.005, 0.5


class Synchronizer:
    def __init__(
        self,
        backend: ServeBackend,
        store: AsyncStore,
        clock: Clock,
        events: EventLog,
        tasks: TaskSet,
        remove_replica: Callable[[DeploymentState, Replica], None],
    ) -> None:
        self._backend, self._store, self._clock, self._events, self._tasks = backend, store, clock, events, tasks
        self._remove_replica = remove_replica

    def sync_deployment(self, state: DeploymentState) -> None:
        """Start a task for each difference. Every task reads the state anew before each of its steps."""
        if not is_application_synced(state):
            self._tasks.start(("application", state.name), self._apply_application, state)
        elif self._get_observed_instance(state):
            self._tasks.start(("observe", state.name), self._observe_application, state)
        if state.record != state.saved_record and state.goal is not Goal.DELETE:
            self._tasks.start(("record", state.name), self._save_record, state)
        for replica in state.replicas:
            if replica.is_being_killed:
                self._tasks.start(("kill", replica.id), self._kill_replica, state, replica)

    async def _apply_application(self, state: DeploymentState) -> None:
        application = state.application
        while not is_application_synced(state):
            expected = get_application_spec(state)
            if state.incoming and state.incoming.spec.runtime_env is None:
                if not await self._prepare_instance(state, state.incoming):
                    return
                continue
            # If the call fails, Serve may have either the old or the new application.
            application.applied, application.exists, application.observed = None, True, None
            try:
                async with self._clock.timeout(BACKEND_TIMEOUT_S):
                    if expected:
                        await self._backend.apply_application(expected)
                    else:
                        await self._backend.delete_application(state.record.ref)
            except Exception as error:
                self._events.record_event(state.name, "error", f"Ray Serve failed, trying again: {error!r}")
                raise
            application.applied, application.exists = expected, expected is not None
            self._events.notify_change()

    async def _prepare_instance(self, state: DeploymentState, instance: Instance) -> bool:
        try:
            async with self._clock.timeout(BACKEND_TIMEOUT_S):
                instance.spec = await self._backend.prepare_replica_spec(
                    instance.spec, instance.release, state.environment
                )
        except (CortexGridError, TimeoutError) as error:
            kind = ErrorKind.UNAVAILABLE if isinstance(error, ServiceError | TimeoutError) else ErrorKind.MODEL
            instance.error = ReplicaError(kind, str(error) or "the store did not respond")
            self._events.notify_change()
        return instance.error is None

    @staticmethod
    def _get_observed_instance(state: DeploymentState) -> Instance | None:
        """Return the instance that waits for a change in Serve."""
        if state.is_in(InstanceState.ACTIVATING, InstanceState.UNROUTING):
            return state.current
        return state.incoming if state.incoming and not state.incoming.replicas else None

    async def _observe_application(self, state: DeploymentState) -> None:
        application, ref = state.application, state.record.ref
        while (instance := self._get_observed_instance(state)) and is_application_synced(state):
            applied = application.applied
            if instance.state is InstanceState.STARTING:  # it only looks for an error, and a replica may report first
                await self._events.wait_for_change(MAX_POLL_INTERVAL_S)
                if self._clock.now() < instance.state_since + 2 * MAX_POLL_INTERVAL_S:
                    continue
            async with self._clock.timeout(BACKEND_TIMEOUT_S):
                observed = (await self._backend.list_applications()).get(ref)
                is_routed = instance.state is not InstanceState.UNROUTING or await self._backend.is_routed(ref)
            if application.applied is applied and (observed, is_routed) != (
                application.observed,
                application.is_routed,
            ):
                application.observed, application.is_routed = observed, is_routed
                self._events.notify_change()
            elapsed_s = self._clock.now() - instance.state_since
            await self._clock.sleep(min(max(MIN_POLL_INTERVAL_S, elapsed_s / 20), MAX_POLL_INTERVAL_S))

    async def _save_record(self, state: DeploymentState) -> None:
        """An outcome holds whether or not the store is up, and is saved when it is."""
        async with state.record_lock:
            if state.goal is not Goal.DELETE:
                await self._store.write(get_record_key(state.record.ref), record := state.record)
                state.saved_record = record
        self._events.notify_change()

    async def _kill_replica(self, state: DeploymentState, replica: Replica) -> None:
        async with self._clock.timeout(BACKEND_TIMEOUT_S):
            await self._backend.kill_replica(replica.status.node, replica.status.process)
        self._remove_replica(state, replica)
