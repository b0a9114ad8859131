"""What has happened on the grid, and a way to wait for the next change."""

from __future__ import annotations

import uuid
from collections import deque
from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import replace

from cortexgrid_nb.placement.snapshot import ResourceAssignment
from cortexgrid_nb.protocol.schemas import AllocationInterval, Event
from cortexgrid_nb.runtime.backend import Clock, Signal
from cortexgrid_nb.runtime.controller.history import HistoryRecorder
from cortexgrid_nb.store.store import Store

MAX_EVENTS = 500
MAX_INTERVALS = 1000
GRID = "(grid)"
"""The cause of an event that no user or request has caused."""

current_user: ContextVar[str] = ContextVar("current_user", default="")
"""Who has made the API call that is running."""


class EventLog:
    def __init__(self, clock: Clock) -> None:
        self.events: deque[Event] = deque(maxlen=MAX_EVENTS)
        self.history = HistoryRecorder()
        self.revision = uuid.uuid4().hex
        self._clock, self._changed = clock, Signal(clock)
        self._closed_intervals: deque[AllocationInterval] = deque(maxlen=MAX_INTERVALS)
        self._open_intervals: dict[str, AllocationInterval] = {}

    def notify_change(self) -> None:
        self.revision = uuid.uuid4().hex
        self._changed.notify()

    async def wait_for_change(self, timeout_s: float) -> None:
        await self._changed.wait(timeout_s)

    def record_event(self, model: str, kind: str, text: str, user: str = "") -> None:
        self.events.append(event := Event(self._clock.now(), model, kind, text, current_user.get() or user or GRID))
        self.history.record_event(event)
        self.notify_change()

    def start_saving(self, store: Store) -> None:
        """Also put the events of earlier controllers before this one's."""

        def restore_events(stored_events: list[Event]) -> None:
            self.events.extendleft(stored_events[::-1][: MAX_EVENTS - len(self.events)])

        self.history.start_saving(store, MAX_EVENTS, restore_events)

    def record_allocations(self, by_replica: Mapping[str, tuple[str, ResourceAssignment]]) -> None:
        """`by_replica` has the model and the assignment of every replica that holds a GPU now."""
        now = self._clock.now()
        for replica_id in self._open_intervals.keys() - by_replica.keys():
            self._closed_intervals.append(replace(self._open_intervals.pop(replica_id), end=now))
        for replica_id in by_replica.keys() - self._open_intervals.keys():
            self._open_intervals[replica_id] = AllocationInterval(*by_replica[replica_id], now)

    @property
    def intervals(self) -> tuple[AllocationInterval, ...]:
        return (*self._closed_intervals, *self._open_intervals.values())
