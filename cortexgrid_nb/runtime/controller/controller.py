"""The one writer of deployments. It keeps nothing that the store and the replicas cannot give back after a restart."""

from __future__ import annotations

import contextlib
import secrets

from cortexgrid_nb.errors import NotFound, StoreError
from cortexgrid_nb.placement.snapshot import Policy
from cortexgrid_nb.records import ModelRef
from cortexgrid_nb.runtime.backend import AsyncStore, Clock, ServeBackend
from cortexgrid_nb.runtime.controller.event_log import EventLog
from cortexgrid_nb.runtime.controller.leases import LeaseManager
from cortexgrid_nb.runtime.controller.nodes import NodeTracker
from cortexgrid_nb.runtime.controller.recovery import adopt_replicas
from cortexgrid_nb.runtime.controller.replicas import ReplicaTracker
from cortexgrid_nb.runtime.controller.scheduler import Scheduler
from cortexgrid_nb.runtime.controller.state import DeploymentState, Goal, InstanceState
from cortexgrid_nb.runtime.controller.sync import BACKEND_TIMEOUT_S, Synchronizer
from cortexgrid_nb.runtime.controller.tasks import TaskSet
from cortexgrid_nb.runtime.messages import ReplicaStatus
from cortexgrid_nb.store.documents import CREDENTIAL_KEY, DEPLOYMENTS, POLICY_KEY, DeploymentRecord
from cortexgrid_nb.store.keys import NAMED_KEYS, NamedKey

RECOVERY_TIMEOUT_S = 40
"""How long a new controller waits for the running replicas, and for the GPU nodes, to report."""
STARTING_REPLICA_TIMEOUT_S = 8
"""The same for a replica that Serve is starting or stopping, which may have no process."""
NODE_POLL_INTERVAL_S = 1.0
ORPHAN_SWEEP_INTERVAL_S = 60
ACTIVE_ROUND_INTERVAL_S, IDLE_ROUND_INTERVAL_S = 0.05, 1.0


class Controller:
    def __init__(self, backend: ServeBackend, store: AsyncStore, clock: Clock) -> None:
        self.backend, self.store, self.clock = backend, store, clock
        self.states: dict[str, DeploymentState] = {}
        self.credential, self.instance_id = "", secrets.token_hex(8)
        self.unreadable_documents: dict[str, str] = {}
        self.events = EventLog(clock)
        self._tasks = TaskSet(clock)
        self._leases = LeaseManager(backend, clock, self.events, self._tasks)
        self.nodes = NodeTracker(clock, self._leases)
        self.replicas = ReplicaTracker(clock, self.events, self.nodes)
        self.scheduler = Scheduler(self.states, clock, self.events, self.nodes, self._leases)
        self._synchronizer = Synchronizer(backend, store, clock, self.events, self._tasks, self.replicas.remove_replica)

    async def load_documents(self) -> None:
        """Raises ServiceError if the store is unusable. A damaged document affects only what it describes."""
        self.unreadable_documents.clear()
        with contextlib.suppress(NotFound, StoreError):
            self.credential = await self.store.read(CREDENTIAL_KEY, str)
        if not self.credential:
            await self.store.write(CREDENTIAL_KEY, credential := secrets.token_urlsafe(32))
            self.credential = credential
        try:
            self.scheduler.policy = await self.store.read(POLICY_KEY, Policy)
        except NotFound:
            pass
        except StoreError as error:
            self.unreadable_documents[POLICY_KEY] = str(error)
        records, errors = await self.store.read_all_tolerant(DEPLOYMENTS, DeploymentRecord)
        named_keys, key_errors = await self.store.read_all_tolerant(NAMED_KEYS, NamedKey)
        self.scheduler.named_keys = {key.name: key for key in named_keys.values()}
        self.unreadable_documents |= errors | key_errors
        self.states.update({str(record.ref): DeploymentState(record) for record in records.values()})
        for key, message in self.unreadable_documents.items():
            self.events.record_event(key, "error", message)

    async def recover(self) -> None:
        """Take over what is running, then start the control loop."""
        applications = await self.backend.list_applications()
        await self._leases.recover_leases()
        await self._read_nodes()
        started_at = self.clock.now()
        while (elapsed_s := self.clock.now() - started_at) < RECOVERY_TIMEOUT_S:
            self._watch_nodes()
            is_early = elapsed_s < STARTING_REPLICA_TIMEOUT_S
            expected_ids = {i for s in applications.values() for i in (s.all_replicas if is_early else s.live_replicas)}
            missing_ids = expected_ids - {replica.id for replica in self.replicas.list_replicas()}
            have_nodes_reported = self.nodes.reports.keys() >= set(self.nodes.gpu_node_ids)
            if have_nodes_reported and all(map(self.replicas.has_exited, missing_ids)):
                break
            await self.events.wait_for_change(ACTIVE_ROUND_INTERVAL_S)
        for ref, status in applications.items():
            state = self._get_or_create_orphan(ref)
            state.application.exists = True
            adopt_replicas(state, status.live_replicas, self.clock.now())
        self._tasks.start("control loop", self._run_control_loop)

    def stop(self) -> None:
        self._tasks.cancel_all()

    def record_status(self, status: ReplicaStatus) -> None:
        if not self.replicas.has_exited(status.id):  # a report can arrive after its sender has died
            self.replicas.record_status(self._get_or_create_orphan(status.spec.ref), status)

    def _get_or_create_orphan(self, ref: ModelRef) -> DeploymentState:
        """An application or a replica that has no record is deleted like an undeployed model."""
        if str(ref) not in self.states:
            state = self.states[str(ref)] = DeploymentState(DeploymentRecord(ref, "", secrets.token_urlsafe(32)))
            state.goal, state.application.exists = Goal.DELETE, True
        return self.states[str(ref)]

    async def _run_control_loop(self) -> None:
        while True:
            self._tasks.start("round", self._run_rounds)
            self._tasks.start("nodes", self._poll_nodes)
            self._tasks.start("orphans", self._sweep_orphans)
            await self.clock.sleep(IDLE_ROUND_INTERVAL_S)

    async def _run_rounds(self) -> None:
        while True:
            self.scheduler.run_round()
            for state in self.states.values():
                self._synchronizer.sync_deployment(state)
            self._watch_nodes()
            is_active = any(map(self._is_changing, self.states.values()))
            await self.events.wait_for_change(ACTIVE_ROUND_INTERVAL_S if is_active else IDLE_ROUND_INTERVAL_S)

    @staticmethod
    def _is_changing(state: DeploymentState) -> bool:
        """Whether the passing of time alone can soon change what the deployment needs."""
        current = state.current
        is_steady = current is None or (current.routed and state.is_in(InstanceState.RUNNING, InstanceState.SUSPENDED))
        return state.pending_since is not None or not is_steady

    async def _poll_nodes(self) -> None:
        while True:
            await self.clock.sleep(NODE_POLL_INTERVAL_S)
            await self._read_nodes()

    async def _read_nodes(self) -> None:
        read_at = self.clock.now()
        async with self.clock.timeout(BACKEND_TIMEOUT_S):
            readings = await self.backend.list_nodes()
        before = self._get_node_fingerprint()
        self.nodes.observe_resources(readings, self.replicas.list_replicas(), read_at)
        for state in self.states.values():
            for replica in state.replicas:
                if replica.status.node not in self.nodes.nodes and replica.started_at < read_at:
                    self.replicas.remove_replica(state, replica)
            for instance in state.instances:
                if any(assignment.node not in self.nodes.nodes for assignment in instance.unbound):
                    instance.unbound_since = -float("inf")
        if before != self._get_node_fingerprint():
            self.events.notify_change()

    def _get_node_fingerprint(self) -> object:
        return self.nodes.nodes, list(self.nodes.iterate_external_allocations()), list(self.nodes.reports)

    def _watch_nodes(self) -> None:
        hosting = {replica.status.node for replica in self.replicas.list_replicas()} & self.nodes.nodes.keys()
        for node_id in (*self.nodes.gpu_node_ids, *hosting):
            self._tasks.start(("monitor", node_id), self._watch_node, node_id)

    async def _watch_node(self, node_id: str) -> None:
        while node_id in self.nodes.nodes:
            processes = [replica.status.process for replica in self.replicas.list_replicas(node_id)]
            async with self.clock.timeout(BACKEND_TIMEOUT_S):
                report = await self.backend.watch_node(node_id, processes, NODE_POLL_INTERVAL_S)
            before = self._get_node_fingerprint()
            self.nodes.observe_report(node_id, report, replicas := self.replicas.list_replicas(node_id))
            for replica in replicas:
                replica.node_report_count += 1
            for state in self.states.values() if report.exited else ():
                for replica in state.replicas:
                    if replica.status.node == node_id and replica.status.process in report.exited:
                        if output := report.final_output.get(replica.status.process):
                            self.replicas.record_final_output(state, replica, output)
                        self.replicas.remove_replica(state, replica)
            if before != self._get_node_fingerprint():
                self.events.notify_change()

    async def _sweep_orphans(self) -> None:
        """A call to Serve that timed out may take effect after the one that replaced it."""
        while True:
            await self.clock.sleep(ORPHAN_SWEEP_INTERVAL_S)
            async with self.clock.timeout(BACKEND_TIMEOUT_S):
                applications = await self.backend.list_applications()
            for ref in applications:
                state = self._get_or_create_orphan(ref)
                if not state.instances:
                    state.application.exists = True
