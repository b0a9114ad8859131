"""HAProxy in memory, with the real queue of the gateway behind it."""

import asyncio
from collections import Counter

from cortexgrid_nb.runtime.backend import Signal
from cortexgrid_nb.runtime.gateway.queue import RequestQueue
from cortexgrid_nb.runtime.http_error import HTTPError
from cortexgrid_nb.runtime.messages import RouterReport
from support.simulation.replica import CallFailed

CONNECT_RETRY_DELAY_S = 0.3


class SimulatedRouter:
    def __init__(self, world):
        self._world, self._changed, self._open_counts = world, Signal(world.clock), Counter()
        self.revision, self.routes = "", {}
        self.queue = RequestQueue(world, world.clock)
        self._queue_task = asyncio.create_task(self.queue.run())

    def forget_routes(self):
        self.revision, self.routes = "", {}
        self._changed.notify()

    async def apply_routes(self, revision, routes):
        await self._world.delay()
        self.revision, self.routes = revision, routes
        self._changed.notify()
        report = self._create_report()
        await self._world.delay()
        return report

    async def watch_routes(self, known, timeout_s):
        if self._create_report() == known:
            await self._changed.wait(timeout_s)
        report = self._create_report()
        await self._world.delay()
        return report

    async def call_model(self, ref, duration_s):
        has_returned = False
        while True:
            if not (replica_ids := list(self.routes.get(ref.route, ()))):
                await self._wait_in_gateway(str(ref), has_returned)
                has_returned = True
            elif release_id := await self._call_replica(self._world.rng.choice(replica_ids), duration_s):
                return release_id

    async def _call_replica(self, replica_id, duration_s):
        self._open_counts[replica_id] += 1
        try:
            await self._world.delay()
            if replica := next((r for r in self._world.replicas if r.id == replica_id and r.is_alive), None):
                return await replica.call(duration_s)
        finally:
            self._open_counts[replica_id] -= 1
            self._changed.notify()
        return await asyncio.sleep(CONNECT_RETRY_DELAY_S)

    async def _wait_in_gateway(self, name, has_returned):
        await self.queue.refresh_catalog()
        if (entry := self.queue.catalog.get(name)) is None:
            raise CallFailed("404")
        try:
            with self.queue.count_request(entry, "caller"):
                if has_returned and entry.is_routed:
                    await self.queue.wait_for_change(name, 1)
                await self.queue.wait_until_routed(entry, is_trusted=True)
        except HTTPError as error:
            raise CallFailed(f"{error.status} {error.error['message']}") from None

    def _create_report(self):
        routed_ids = {replica_id for addresses in self.routes.values() for replica_id in addresses}
        return RouterReport(self.revision, frozenset((+self._open_counts).keys() - routed_ids))
