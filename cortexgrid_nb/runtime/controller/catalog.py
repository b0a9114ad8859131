"""What the gateway knows about the deployed models, and what it reports about the requests that wait for them."""

from __future__ import annotations

from cortexgrid_nb.runtime.access import create_model_access
from cortexgrid_nb.runtime.controller import actions
from cortexgrid_nb.runtime.controller.controller import Controller
from cortexgrid_nb.runtime.controller.state import DeploymentState, Goal
from cortexgrid_nb.runtime.messages import CatalogEntry, CatalogUpdate, Demand


class Catalog:
    def __init__(self, controller: Controller) -> None:
        self._controller = controller
        self._counter = 0
        self._entries: dict[str, tuple[int, object, CatalogEntry]] = {}
        """The counter at each entry's last change, what the entry was made from, and the entry."""

    async def wait_for_update(self, known_revision: tuple[str, int], wait_s: float) -> CatalogUpdate:
        controller = self._controller
        known_counter = known_revision[1] if known_revision[0] == controller.instance_id else -1
        deadline = controller.clock.now() + wait_s
        while self._update_entries() == known_counter and (remaining_s := deadline - controller.clock.now()) > 1e-3:
            await controller.events.wait_for_change(remaining_s)
        changed = {name: entry for name, (counter, _, entry) in self._entries.items() if counter > known_counter}
        return CatalogUpdate((controller.instance_id, self._counter), frozenset(self._entries), changed)

    def record_demand(self, demand: Demand) -> None:
        controller = self._controller
        for name, row in demand.refused_rows:
            if state := controller.states.get(name):
                controller.events.history.record_requests(state.record.ref, [row])
        for name, state in controller.states.items():
            count = demand.queued_counts.get((name, state.outage.number), 0)
            if count or state.queued_count:
                controller.scheduler.executor.apply_action(
                    state, actions.SetQueuedCount(count, demand.callers.get(name, ""))
                )

    def _update_entries(self) -> int:
        states, named_keys = self._controller.states, self._controller.scheduler.named_keys
        keys = tuple(named_keys.values())
        listed = {name: s for name, s in states.items() if s.goal is not Goal.DELETE and s.record.active_releases}
        for name in self._entries.keys() - listed.keys():
            del self._entries[name]
            self._counter += 1
        for name, state in listed.items():
            sources = (state.record, keys, state.is_routed, state.is_failed, state.outage)
            if name not in self._entries or self._entries[name][1] != sources:
                self._counter += 1
                self._entries[name] = (self._counter, sources, self._create_entry(state))
        return self._counter

    def _create_entry(self, state: DeploymentState) -> CatalogEntry:
        record = state.record
        return CatalogEntry(
            ref=record.ref,
            owner=record.owner,
            release=record.active_releases[0],
            access=create_model_access(record, self._controller.scheduler.named_keys.values()),
            is_disabled=record.is_disabled,
            is_routed=state.is_routed,
            failure=record.failure.message if record.failure and state.is_failed else "",
            outage=state.outage,
        )
