"""The one place where requests wait for a model to start or resume. The controller learns only their number."""

from __future__ import annotations

import asyncio
import contextlib
import logging
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Callable, Iterator

from cortexgrid_nb.errors import ServiceError
from cortexgrid_nb.runtime.backend import Clock, Signal
from cortexgrid_nb.runtime.http_error import HTTPError
from cortexgrid_nb.runtime.messages import (
    DEMAND_INTERVAL_S,
    LONG_POLL_TIMEOUT_S,
    MAX_QUEUED_REQUESTS,
    CatalogEntry,
    ControllerActor,
    ControllerLink,
    Demand,
    RequestRow,
)

logger = logging.getLogger(__name__)


class RequestQueue:
    def __init__(self, controller: ControllerLink, clock: Clock) -> None:
        self.catalog: dict[str, CatalogEntry] = {}
        self._controller, self._clock = controller, clock
        self._revision = ("", 0)
        self._entry_changed: defaultdict[str, Signal] = defaultdict(lambda: Signal(clock))
        self._counts = Counter[tuple[str, int]]()
        self._callers: dict[str, str] = {}
        self._refused_rows: list[tuple[str, RequestRow]] = []
        self._report_due = asyncio.Event()
        self._next_refresh: asyncio.Task[None] | None = None
        self._refresh_lock = asyncio.Lock()

    async def run(self) -> None:
        await asyncio.gather(self._follow_catalog(), self._report_demand())

    async def refresh_catalog(self) -> None:
        """Return with every change that preceded the call. Concurrent calls share one request to the controller."""

        async def refresh() -> None:
            async with self._refresh_lock:
                self._next_refresh = None
                await self._update_catalog(0)

        self._next_refresh = self._next_refresh or asyncio.create_task(refresh())
        await asyncio.shield(self._next_refresh)

    @contextlib.contextmanager
    def count_request(self, entry: CatalogEntry, caller: str) -> Iterator[Callable[[], None]]:
        """Count a request as queued until the block ends, or calls the function that it is given."""
        key = (str(entry.ref), entry.outage.number)
        if self._counts[key] >= MAX_QUEUED_REQUESTS:
            raise HTTPError(503, f"{MAX_QUEUED_REQUESTS} requests are already waiting for {entry.ref}")
        if not self._counts[key]:
            self._callers[key[0]] = caller
        self._add_to_count(key, 1)
        with contextlib.ExitStack() as stack:
            stack.callback(self._add_to_count, key, -1)
            yield stack.close

    async def wait_until_routed(self, entry: CatalogEntry, *, is_trusted: bool) -> None:
        """Raises HTTPError if the model, whose entry at the request's arrival was `entry`, cannot serve."""
        name = str(entry.ref)
        while True:
            if (latest := self.catalog.get(name)) is None:
                raise HTTPError(404, f"{name} is not deployed")
            if latest.is_disabled:
                raise HTTPError(503, f"{name} is disabled; its owner can call enable()")
            if cause := latest.failure or (latest.outage.message if latest.outage != entry.outage else ""):
                raise HTTPError(503, f"{name} could not start" + (f":\n{cause}" if is_trusted else ""))
            if latest.is_routed:
                return
            await self.wait_for_change(name, LONG_POLL_TIMEOUT_S)

    async def wait_for_change(self, name: str, timeout_s: float) -> None:
        await self._entry_changed[name].wait(timeout_s)

    def record_refusal(self, name: str, row: RequestRow) -> None:
        self._refused_rows.append((name, row))
        self._report_due.set()

    def _add_to_count(self, key: tuple[str, int], change: int) -> None:
        self._counts[key] += change
        if self._counts[key] == max(change, 0):  # the first has arrived, or the last has left
            self._report_due.set()

    async def _update_catalog(self, wait_s: float) -> None:
        update = await self._controller.call(ControllerActor.wait_for_catalog, self._revision, wait_s)
        if update.revision[0] != self._revision[0]:  # a new controller
            self._report_due.set()
        elif update.revision <= self._revision:
            return
        changed_names = (self.catalog.keys() - update.names) | update.entries.keys()
        entries = self.catalog | update.entries
        self.catalog, self._revision = {name: entries[name] for name in update.names}, update.revision
        for name in changed_names:
            if signal := self._entry_changed.pop(name, None):
                signal.notify()

    async def _follow_catalog(self) -> None:
        while True:
            async with self._log_outage():
                await self._update_catalog(LONG_POLL_TIMEOUT_S)

    async def _report_demand(self) -> None:
        while True:
            self._report_due.clear()
            self._counts, rows, self._refused_rows = +self._counts, self._refused_rows, []
            self._callers = {name: self._callers[name] for name, _ in self._counts}
            async with self._log_outage():
                demand = Demand(dict(self._counts), dict(self._callers), tuple(rows))
                await self._controller.call(ControllerActor.report_demand, demand)
            with contextlib.suppress(TimeoutError):
                async with self._clock.timeout(DEMAND_INTERVAL_S if self._counts else LONG_POLL_TIMEOUT_S):
                    await self._report_due.wait()

    @contextlib.asynccontextmanager
    async def _log_outage(self) -> AsyncIterator[None]:
        try:
            yield
        except ServiceError as error:
            logger.warning("cannot reach the controller: %s", error)
            await self._clock.sleep(1)
