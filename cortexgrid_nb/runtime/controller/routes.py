"""Keeps the router's routes equal to the running replicas, and learns when a replica has no request left."""

from __future__ import annotations

import uuid
from collections.abc import Mapping

from cortexgrid_nb.runtime.backend import Clock, ServeBackend
from cortexgrid_nb.runtime.controller.event_log import EventLog
from cortexgrid_nb.runtime.controller.replicas import ReplicaTracker
from cortexgrid_nb.runtime.controller.state import DeploymentState, Routing
from cortexgrid_nb.runtime.controller.tasks import BACKEND_TIMEOUT_S, TaskSet
from cortexgrid_nb.runtime.messages import LONG_POLL_TIMEOUT_S, RouterReport, Routes


class RouteSynchronizer:
    def __init__(
        self,
        states: Mapping[str, DeploymentState],
        backend: ServeBackend,
        clock: Clock,
        events: EventLog,
        tasks: TaskSet,
        replicas: ReplicaTracker,
    ) -> None:
        self._states, self._backend, self._clock, self._events = states, backend, clock, events
        self._tasks, self._replicas = tasks, replicas
        self._routes: Routes = {}
        self._revision, self._applied_revision = uuid.uuid4().hex, ""

    def sync_routes(self) -> None:
        routes: Routes = {}
        for state in self._states.values():
            for replica in state.routed_replicas:
                routes.setdefault(state.route, {})[replica.id] = replica.status.address
                if replica.routing is not Routing.ACTIVE:
                    replica.routing = Routing.PENDING
        if routes != self._routes:
            self._routes, self._revision = routes, uuid.uuid4().hex
        if self._applied_revision != self._revision:
            self._tasks.start("routes", self._apply_routes)
        self._tasks.start("router", self._watch_router)

    async def _apply_routes(self) -> None:
        while self._applied_revision != (revision := self._revision):
            async with self._clock.timeout(BACKEND_TIMEOUT_S):
                report = await self._backend.apply_routes(revision, self._routes)
            self._applied_revision = revision
            self._observe_report(report)

    async def _watch_router(self) -> None:
        report = None
        while True:
            applied_revision = self._applied_revision
            async with self._clock.timeout(BACKEND_TIMEOUT_S):
                report = await self._backend.watch_routes(report, LONG_POLL_TIMEOUT_S)
            # The router has restarted, or a call that timed out has arrived late.
            if report.revision != applied_revision == self._applied_revision and not self._tasks.is_running("routes"):
                self._applied_revision = ""
                self._events.notify_change()
            self._observe_report(report)

    def _observe_report(self, report: RouterReport) -> None:
        if not report.revision == self._revision == self._applied_revision:
            return
        routed_ids = {replica_id for addresses in self._routes.values() for replica_id in addresses}
        for replica in self._replicas.list_replicas():
            routing = Routing.DRAINING if replica.id in report.draining_ids else Routing.NONE
            routing = Routing.ACTIVE if replica.id in routed_ids else routing
            # An older report can arrive after a newer one, and a replica never starts to drain again by itself.
            if routing is not replica.routing and (replica.routing, routing) != (Routing.NONE, Routing.DRAINING):
                replica.routing = routing
                self._events.notify_change()
