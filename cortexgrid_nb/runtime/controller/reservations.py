"""Reservations: each is planned like a pending model on its own machine, and then held like work outside the grid."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator
from dataclasses import dataclass, replace

from cortexgrid_nb.errors import DoesNotFit, NotFound
from cortexgrid_nb.placement.fit import explain_infeasible
from cortexgrid_nb.placement.plan import list_names
from cortexgrid_nb.placement.snapshot import Allocation, Decision, PendingModel, ResourceAssignment
from cortexgrid_nb.protocol.schemas import ReservationView
from cortexgrid_nb.records import format_duration
from cortexgrid_nb.runtime.backend import AsyncStore, Clock
from cortexgrid_nb.runtime.controller.event_log import EventLog
from cortexgrid_nb.runtime.controller.nodes import NodeTracker
from cortexgrid_nb.runtime.controller.tasks import TaskSet
from cortexgrid_nb.runtime.messages import NodeReport, ProcessId
from cortexgrid_nb.store.reservations import RESERVATIONS, Grant, ReservationRecord, get_reservation_key

HEARTBEAT_TTL_S = 60
"""For a holder whose process no monitor sees, as in another container."""


@dataclass
class ReservationState:
    record: ReservationRecord
    saved_record: ReservationRecord
    alive_at: float
    reason: str = ""
    is_ready: bool = False
    """Its grant is stored, and NVML has shown the memory free."""
    has_holder_exited: bool = False


class ReservationManager:
    def __init__(self, store: AsyncStore, clock: Clock, events: EventLog, tasks: TaskSet, nodes: NodeTracker) -> None:
        self._store, self._clock, self._events, self._tasks, self._nodes = store, clock, events, tasks, nodes
        self._states: dict[str, ReservationState] = {}
        self._lock = asyncio.Lock()

    async def load_reservations(self) -> dict[str, str]:
        """Return the error for each record that cannot be read."""
        records, errors = await self._store.read_all_tolerant(RESERVATIONS, ReservationRecord)
        self._states = {r.id: ReservationState(r, r, self._clock.now()) for r in records.values()}
        return errors

    async def create_reservation(self, record: ReservationRecord) -> None:
        nodes = [self._nodes.nodes[node_id] for node_id in self._list_node_ids(record)]
        if not nodes:
            names = list_names(node.name for node in self._nodes.nodes.values() if node.gpu_count) or "none"
            subject = f"node={record.node_name!r}" if record.node_name else f"this machine ({record.machine.hostname})"
            raise NotFound(f"{subject} is no GPU node of the grid; the GPU nodes are: {names}")
        if reason := explain_infeasible(nodes, record.requirements):
            raise DoesNotFit(f"the reservation {reason}")
        async with self._lock:
            if record.id not in self._states:
                await self._store.write(get_reservation_key(record.id), record)
                self._states[record.id] = ReservationState(record, record, self._clock.now())
        self._events.notify_change()

    def renew_reservation(self, reservation_id: str) -> ReservationView | None:
        """Return None if it has ended."""
        if state := self._states.get(reservation_id):
            state.alive_at = self._clock.now()
        return self._describe(state) if state else None

    async def end_reservation(self, reservation_id: str, cause: str) -> None:
        async with self._lock:
            if state := self._states.get(reservation_id):
                await self._store.delete(get_reservation_key(reservation_id))
                del self._states[reservation_id]
                self._events.record_event("", "reservation", f"{state.record} {cause}", state.record.owner)

    def list_views(self) -> tuple[ReservationView, ...]:
        return tuple(map(self._describe, self._states.values()))

    def list_holders(self, node_id: str) -> list[ProcessId]:
        """Return the holders that are in the PID namespace of the node's monitor."""
        machine = report.machine if (report := self._nodes.reports.get(node_id)) else None
        return [ProcessId(*state.record.holder) for state in self._states.values() if state.record.machine == machine]

    def observe_holders(self, report: NodeReport) -> None:
        for state in self._states.values():
            if state.record.machine == report.machine:
                state.has_holder_exited |= state.record.holder in report.exited_holders
                if state.record.holder in report.live_holders:
                    state.alive_at = self._clock.now()
                self._events.notify_change()

    def list_pending(self) -> list[PendingModel]:
        return [
            PendingModel(str(state.record), state.record.requirements, 0, node_ids=self._list_node_ids(state.record))
            for state in self._states.values()
            if state.record.grant is None
        ]

    def iterate_allocations(self) -> Iterator[Allocation]:
        for state in self._states.values():
            if assignment := self._find_assignment(state.record):
                yield Allocation(assignment, holder=str(state.record), is_reservation=True)

    def discount_holders(self, allocations: list[Allocation]) -> list[Allocation]:
        """Leave out the memory that a holder has allocated within its reservation."""
        for state in self._states.values():
            if (assignment := self._find_assignment(state.record)) is None:
                continue
            for gpu_id, growth_mib in zip(assignment.gpu_ids, self._measure_growth(state.record), strict=True):
                discount_mib = min(growth_mib, self._nodes.get_reserved_mib(assignment))
                for index, allocation in enumerate(allocations):
                    if discount_mib and self._is_held_by(allocation, state.record, assignment.node, gpu_id):
                        held = allocation.assignment
                        remaining_mib = max(held.vram_mib - discount_mib, 0)
                        discount_mib -= held.vram_mib - remaining_mib
                        allocations[index] = replace(allocation, assignment=replace(held, vram_mib=remaining_mib))
        return [a for a in allocations if a.assignment.vram_mib or not a.holder_pid]

    def find_owner(self, name: str) -> str:
        return next(state.record.owner for state in self._states.values() if str(state.record) == name)

    def apply_decision(self, decision: Decision, *, holds_leases: bool) -> None:
        state = next(state for state in self._states.values() if str(state.record) == decision.model)
        record = state.record
        if decision.reason != state.reason:
            state.reason = decision.reason
            self._events.notify_change()
        if decision.ready and holds_leases:
            assignment = decision.assignments[0]
            grant = Grant(
                node_name=self._nodes.nodes[assignment.node].name,
                gpu_uuids=self._nodes.get_gpu_uuids(assignment),
                share=assignment.share,
                vram_mib=assignment.vram_mib,
                held_before_mib=tuple(self._measure_holder(record, assignment.node, i) for i in assignment.gpu_ids),
                expires_at=self._clock.now() + record.duration_s,
            )
            state.record = replace(record, grant=grant)
            text = f"{record} holds {record.requirements} on {grant.node_name} for {format_duration(record.duration_s)}"
            self._events.record_event("", "reservation", text, record.owner)

    def sync_reservations(self) -> None:
        now = self._clock.now()
        for key, state in self._states.items():
            grant = state.record.grant
            if grant and now > grant.expires_at:
                self._tasks.start(("reservation", key), self.end_reservation, key, "has expired")
            elif state.has_holder_exited or now > state.alive_at + HEARTBEAT_TTL_S:
                self._tasks.start(("reservation", key), self.end_reservation, key, "ended with its process")
            elif state.record != state.saved_record:
                self._tasks.start(("reservation", key), self._save_record, state)
            elif not state.is_ready and self._is_free(state.record):
                state.is_ready = True
                self._events.notify_change()

    async def _save_record(self, state: ReservationState) -> None:
        async with self._lock:
            if (record := state.record).id in self._states:
                await self._store.write(get_reservation_key(record.id), record)
                state.saved_record = record
        self._events.notify_change()

    def _describe(self, state: ReservationState) -> ReservationView:
        record, assignment = state.record, self._find_assignment(state.record)
        return ReservationView(
            id=record.id,
            owner=record.owner,
            requirements=record.requirements,
            is_ready=state.is_ready,
            reason="" if state.is_ready else "the GPU's memory to be free" if record.grant else state.reason,
            node_name=record.grant.node_name if record.grant else "",
            gpu_ids=assignment.gpu_ids if assignment else (),
            gpu_uuids=record.grant.gpu_uuids if record.grant else (),
            expires_at=record.grant.expires_at if record.grant else None,
        )

    def _is_on_machine(self, record: ReservationRecord, node_id: str) -> bool:
        machines = {key: report.machine for key, report in self._nodes.reports.items()}
        if node_id not in machines:
            return False
        if any(machine.hostname == record.machine.hostname for machine in machines.values()):
            return machines[node_id].hostname == record.machine.hostname
        return machines[node_id].boot_id == record.machine.boot_id != ""

    def _list_node_ids(self, record: ReservationRecord) -> frozenset[str]:
        return frozenset(
            node.id
            for node in self._nodes.nodes.values()
            if node.gpu_count
            and (node.name == record.node_name if record.node_name else self._is_on_machine(record, node.id))
        )

    def _find_assignment(self, record: ReservationRecord) -> ResourceAssignment | None:
        for node in self._nodes.nodes.values() if (grant := record.grant) else ():
            uuids = self._nodes.reports[node.id].gpu_uuids[: node.gpu_count] if node.gpu_count else ()
            if grant and node.name == grant.node_name and set(grant.gpu_uuids) <= set(uuids):
                return ResourceAssignment(
                    node.id, tuple(map(uuids.index, grant.gpu_uuids)), grant.share, grant.vram_mib
                )
        return None

    def _is_held_by(self, allocation: Allocation, record: ReservationRecord, node_id: str, gpu_id: int) -> bool:
        """Memory that NVML gives to no visible process is taken to be the holder's."""
        held, ancestors = allocation.assignment, self._nodes.reports[node_id].ancestor_pids
        is_holder = allocation.holder_pid < 0 or record.holder[0] in ancestors.get(allocation.holder_pid, ())
        return is_holder and (held.node, held.gpu_ids) == (node_id, (gpu_id,))

    def _measure_holder(self, record: ReservationRecord, node_id: str, gpu_id: int) -> int:
        allocations = self._nodes.iterate_external_allocations()
        return sum(a.assignment.vram_mib for a in allocations if self._is_held_by(a, record, node_id, gpu_id))

    def _measure_growth(self, record: ReservationRecord) -> list[int]:
        """Return how much the holder has allocated on each GPU since the grant."""
        if not (record.grant and (assignment := self._find_assignment(record))):
            return []
        pairs = zip(assignment.gpu_ids, record.grant.held_before_mib, strict=True)
        return [max(self._measure_holder(record, assignment.node, gpu_id) - mib, 0) for gpu_id, mib in pairs]

    def _is_free(self, record: ReservationRecord) -> bool:
        if (assignment := self._find_assignment(record)) is None:
            return False
        gpus, growths_mib = self._nodes.reports[assignment.node].gpus, self._measure_growth(record)
        return not gpus or all(
            gpus[gpu_id].total_mib - gpus[gpu_id].used_mib + growth_mib >= assignment.vram_mib
            for gpu_id, growth_mib in zip(assignment.gpu_ids, growths_mib, strict=True)
        )
