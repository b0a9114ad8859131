"""Carries the deployments' state out to Serve, to the replicas' processes and to the store."""

from __future__ import annotations

from collections.abc import Mapping

from cortexgrid_nb.errors import CortexGridError, ServiceError
from cortexgrid_nb.runtime.backend import AsyncStore, Clock, ServeBackend
from cortexgrid_nb.runtime.controller.event_log import EventLog
from cortexgrid_nb.runtime.controller.replicas import ReplicaTracker
from cortexgrid_nb.runtime.controller.state import DeploymentState, Goal, Instance, Replica
from cortexgrid_nb.runtime.controller.tasks import BACKEND_TIMEOUT_S, TaskSet
from cortexgrid_nb.runtime.messages import ErrorKind, ReplicaError, ReplicaSpec
from cortexgrid_nb.store.documents import get_record_key

START_CHECK_INTERVAL_S = 2.0
"""How often Serve is asked why a replica has not reported."""


class Synchronizer:
    def __init__(
        self,
        states: Mapping[str, DeploymentState],
        backend: ServeBackend,
        store: AsyncStore,
        clock: Clock,
        events: EventLog,
        tasks: TaskSet,
        replicas: ReplicaTracker,
    ) -> None:
        self._states, self._backend, self._store, self._clock = states, backend, store, clock
        self._events, self._tasks, self._replicas = events, tasks, replicas
        self.app_names: set[str] = set()
        """The applications that Serve may have."""
        self._created_names: set[str] = set()

    def sync_deployments(self) -> None:
        """Start a task for each difference."""
        expected_names = set()
        for state in self._states.values():
            for instance in state.instances:
                for spec in instance.unbound:
                    expected_names.add(spec.app_name)
                    self._tasks.start("starts", self._check_starts)
                    if spec.app_name not in self._created_names and instance.error is None:
                        self._tasks.start(spec.app_name, self._start_replica, state, instance, spec)
            for replica in state.replicas:
                expected_names.add(replica.status.spec.app_name)
                if replica.is_being_killed:
                    self._tasks.start(("kill", replica.id), self._kill_replica, state, replica)
            if state.record != state.saved_record and state.goal is not Goal.DELETE:
                self._tasks.start(("record", state.name), self._save_record, state)
        for app_name in self.app_names - expected_names:
            self._tasks.start(app_name, self._delete_application, app_name)

    async def _start_replica(self, state: DeploymentState, instance: Instance, spec: ReplicaSpec) -> None:
        self.app_names.add(spec.app_name)
        try:
            async with self._clock.timeout(BACKEND_TIMEOUT_S):
                await self._backend.start_replica(spec, instance.release, state.get_environment(instance.release))
        except (CortexGridError, TimeoutError) as error:
            kind = ErrorKind.UNAVAILABLE if isinstance(error, ServiceError | TimeoutError) else ErrorKind.MODEL
            instance.error = ReplicaError(kind, str(error) or "the store or Ray Serve did not respond")
        except Exception as error:
            self._events.record_event(state.name, "error", f"Ray Serve failed, trying again: {error!r}")
            raise
        self._created_names.add(spec.app_name)
        self._events.notify_change()

    async def _check_starts(self) -> None:
        await self._clock.sleep(START_CHECK_INTERVAL_S)
        if instances := [instance for s in self._states.values() for instance in s.instances if instance.unbound]:
            async with self._clock.timeout(BACKEND_TIMEOUT_S):
                statuses = await self._backend.list_applications()
            for instance in instances:
                for status in filter(None, (statuses.get(spec.app_name) for spec in instance.unbound)):
                    if status.error:
                        instance.error = ReplicaError(ErrorKind.MODEL, status.error)
            self._events.notify_change()

    async def _delete_application(self, app_name: str) -> None:
        async with self._clock.timeout(BACKEND_TIMEOUT_S):
            await self._backend.delete_application(app_name)
        self.app_names.discard(app_name)
        self._created_names.discard(app_name)

    async def _save_record(self, state: DeploymentState) -> None:
        """An outcome holds whether or not the store is up, and is saved when it is."""
        async with state.record_lock:
            if state.goal is not Goal.DELETE:
                await self._store.write(get_record_key(state.record.ref), record := state.record)
                state.saved_record = record
        self._events.notify_change()

    async def _kill_replica(self, state: DeploymentState, replica: Replica) -> None:
        self.app_names.add(replica.status.spec.app_name)
        async with self._clock.timeout(BACKEND_TIMEOUT_S):
            output = await self._backend.kill_replica(replica.node, replica.status.process)
        if output:
            self._replicas.record_final_output(state, replica, output)
        self._replicas.remove_replica(state, replica)
