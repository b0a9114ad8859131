"""The one writer of deployments. It keeps nothing that the store and the replicas cannot give back after a restart."""

from __future__ import annotations

import asyncio
import contextlib
import secrets

from cortexgrid_nb.errors import NotFound, StoreError
from cortexgrid_nb.placement.snapshot import Policy
from cortexgrid_nb.records import ModelRef
from cortexgrid_nb.runtime.backend import AsyncStore, Clock, ServeBackend
from cortexgrid_nb.runtime.controller.capacity import Bundle
from cortexgrid_nb.runtime.controller.event_log import EventLog
from cortexgrid_nb.runtime.controller.jobs import JobManager
from cortexgrid_nb.runtime.controller.leases import LeaseManager
from cortexgrid_nb.runtime.controller.nodes import NodeTracker
from cortexgrid_nb.runtime.controller.recovery import select_replicas_to_adopt
from cortexgrid_nb.runtime.controller.replicas import ReplicaTracker
from cortexgrid_nb.runtime.controller.reservations import ReservationManager
from cortexgrid_nb.runtime.controller.routes import RouteSynchronizer
from cortexgrid_nb.runtime.controller.scheduler import Scheduler
from cortexgrid_nb.runtime.controller.state import DeploymentState, Goal, InstancePhase
from cortexgrid_nb.runtime.controller.sync import Synchronizer
from cortexgrid_nb.runtime.controller.tasks import BACKEND_TIMEOUT_S, TaskSet
from cortexgrid_nb.runtime.messages import ReplicaStatus
from cortexgrid_nb.store.documents import CREDENTIAL_KEY, DEPLOYMENTS, POLICY_KEY, DeploymentRecord
from cortexgrid_nb.store.keys import NAMED_KEYS, NamedKey

RECOVERY_TIMEOUT_S = 40
"""How long a new controller waits for the running replicas, and for the GPU nodes, to report."""
STARTING_REPLICA_TIMEOUT_S = 8
"""The same for a replica that Serve is starting or stopping, which may have no process."""
NODE_POLL_INTERVAL_S = 1.0
ORPHAN_SWEEP_INTERVAL_S = USAGE_INTERVAL_S = 60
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
        states, events, tasks = self.states, self.events, self._tasks
        self.jobs = JobManager(states, store, clock, events, tasks)
        self.reservations = ReservationManager(store, clock, events, tasks, self.nodes)
        self.scheduler = Scheduler(states, clock, events, self.nodes, self._leases, self.jobs, self.reservations)
        self.policy_lock = asyncio.Lock()
        self._requested_bundles: list[Bundle] | None = None
        self._synchronizer = Synchronizer(states, backend, store, clock, events, tasks, self.replicas)
        self._routes = RouteSynchronizer(states, backend, clock, events, tasks, self.replicas)
        self._reported_app_names: set[str] | None = set()
        """Until the controller has recovered."""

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
        self.unreadable_documents |= await self.jobs.load_jobs() | await self.reservations.load_reservations()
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
            expected_names = {name for name, status in applications.items() if is_early or status.is_running}
            have_nodes_reported = self.nodes.reports.keys() >= set(self.nodes.gpu_node_ids)
            if have_nodes_reported and expected_names <= (self._reported_app_names or set()):
                break
            await self.events.wait_for_change(ACTIVE_ROUND_INTERVAL_S)
        self._reported_app_names = None
        self._synchronizer.app_names.update(applications)
        live_names = {name for name, status in applications.items() if not status.is_deleting}
        for state in self.states.values():
            if state.goal is not Goal.DELETE and (action := select_replicas_to_adopt(state, live_names)):
                self.scheduler.executor.apply_action(state, action)
        self._tasks.start("control loop", self._run_control_loop)

    def stop(self) -> None:
        self._tasks.cancel_all()

    def record_status(self, status: ReplicaStatus) -> None:
        if self._reported_app_names is not None:
            self._reported_app_names.add(status.spec.app_name)
        if not self.replicas.has_exited(status.id):  # a report can arrive after its sender has died
            self.replicas.record_status(self._get_or_create_orphan(status.spec.ref), status)

    def _get_or_create_orphan(self, ref: ModelRef) -> DeploymentState:
        """A replica that has no record is deleted like an undeployed model."""
        if str(ref) not in self.states:
            state = self.states[str(ref)] = DeploymentState(DeploymentRecord(ref, "", secrets.token_urlsafe(32)))
            state.goal = Goal.DELETE
        return self.states[str(ref)]

    async def _run_control_loop(self) -> None:
        while True:
            self._tasks.start("round", self._run_rounds)
            self._tasks.start("nodes", self._poll_nodes)
            self._tasks.start("orphans", self._sweep_orphans)
            self._tasks.start("usage", self._save_usage)
            self._tasks.start("capacity", self._request_capacity)
            await self.clock.sleep(IDLE_ROUND_INTERVAL_S)

    async def _run_rounds(self) -> None:
        while True:
            self.scheduler.run_round()
            self._routes.sync_routes()
            self._synchronizer.sync_deployments()
            self._watch_nodes()
            is_active = any(map(self._is_changing, self.states.values()))
            await self.events.wait_for_change(ACTIVE_ROUND_INTERVAL_S if is_active else IDLE_ROUND_INTERVAL_S)

    @staticmethod
    def _is_changing(state: DeploymentState) -> bool:
        """Whether the passing of time alone can soon change what the deployment needs."""
        return state.pending_since is not None or state.is_in(InstancePhase.SUSPENDING) or bool(state.terminating)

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
                if replica.node not in self.nodes.nodes and replica.started_at < read_at:
                    self.replicas.remove_replica(state, replica)
            for instance in state.instances:
                if any(spec.assignment.node not in self.nodes.nodes for spec in instance.unbound):
                    instance.unbound_since = -float("inf")
        if before != self._get_node_fingerprint():
            self.events.notify_change()

    def _get_node_fingerprint(self) -> object:
        return self.nodes.nodes, list(self.nodes.iterate_external_allocations()), list(self.nodes.reports)

    def _watch_nodes(self) -> None:
        hosting = {replica.node for replica in self.replicas.list_replicas()} & self.nodes.nodes.keys()
        for node_id in filter(self._needs_monitor, {*self.nodes.gpu_node_ids, *hosting}):
            self._tasks.start(("monitor", node_id), self._watch_node, node_id)

    def _needs_monitor(self, node_id: str) -> bool:
        """Ray's autoscaler removes no node that has an actor, so an empty one is watched only while a model waits."""
        if (node := self.nodes.nodes.get(node_id)) is None:
            return False
        if not node.is_autoscaled or node_id not in self.nodes.reports or self.replicas.list_replicas(node_id):
            return True
        has_reservation = any(view.node_name in ("", node.name) for view in self.reservations.list_views())
        return has_reservation or any(state.pending_since is not None for state in self.states.values())

    async def _watch_node(self, node_id: str) -> None:
        while self._needs_monitor(node_id):
            holders = self.reservations.list_holders(node_id)
            processes = [replica.status.process for replica in self.replicas.list_replicas(node_id)]
            async with self.clock.timeout(BACKEND_TIMEOUT_S):
                report = await self.backend.watch_node(node_id, processes, holders, NODE_POLL_INTERVAL_S)
            before = self._get_node_fingerprint()
            self.nodes.observe_report(node_id, report, replicas := self.replicas.list_replicas(node_id))
            self.reservations.observe_holders(report)
            for replica in replicas:
                replica.node_report_count += 1
            for state in self.states.values() if report.exited else ():
                for replica in state.replicas:
                    if replica.node == node_id and replica.status.process in report.exited:
                        if output := report.final_output.get(replica.status.process):
                            self.replicas.record_final_output(state, replica, output)
                        self.replicas.remove_replica(state, replica)
            if before != self._get_node_fingerprint():
                self.events.notify_change()
        self.backend.stop_monitor(node_id)

    async def _request_capacity(self) -> None:
        """Ray keeps one request for the whole cluster, so the grid sets it only while a model needs a node."""
        if (bundles := self.scheduler.requested_bundles) != (self._requested_bundles or []):
            async with self.clock.timeout(BACKEND_TIMEOUT_S):
                await self.backend.request_capacity(bundles)
            self._requested_bundles = bundles

    async def _save_usage(self) -> None:
        await self.clock.sleep(USAGE_INTERVAL_S)
        self.events.history.write_usage_rows(self.clock.now())

    async def _sweep_orphans(self) -> None:
        """A call to Serve that timed out may take effect after the one that replaced it."""
        while True:
            await self.clock.sleep(ORPHAN_SWEEP_INTERVAL_S)
            async with self.clock.timeout(BACKEND_TIMEOUT_S):
                self._synchronizer.app_names.update(await self.backend.list_applications())
