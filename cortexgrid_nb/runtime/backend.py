"""The controller's boundaries: Ray behind `ServeBackend`, time behind `Clock`, and the store."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Collection
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Protocol

from cortexgrid_nb.placement.snapshot import Node
from cortexgrid_nb.protocol.schemas import ControllerInfo, NodeDisk
from cortexgrid_nb.runtime.messages import NodeReport, ProcessId, ReplicaSpec, RouterReport, Routes
from cortexgrid_nb.runtime.node.output_file import FinalOutput
from cortexgrid_nb.store.documents import Release
from cortexgrid_nb.store.store import Store


class Clock(Protocol):
    def now(self) -> float: ...

    async def sleep(self, seconds: float) -> None: ...

    def timeout(self, seconds: float) -> AbstractAsyncContextManager[object]:
        """Raise TimeoutError from the block after `seconds`."""


class SystemClock:
    """Monotonic, so that a change of the system time expires no timeout; it starts at the Unix time."""

    def __init__(self) -> None:
        self._offset = time.time() - time.monotonic()

    def now(self) -> float:
        return time.monotonic() + self._offset

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    def timeout(self, seconds: float) -> AbstractAsyncContextManager[object]:
        return asyncio.timeout(seconds)


class Signal:
    """Wakes every task that is waiting at the time."""

    def __init__(self, clock: Clock) -> None:
        self._clock, self._event = clock, asyncio.Event()

    def notify(self) -> None:
        self._event.set()
        self._event = asyncio.Event()

    async def wait(self, timeout_s: float) -> None:
        event = self._event
        with contextlib.suppress(TimeoutError):
            async with self._clock.timeout(timeout_s):
                await event.wait()


@dataclass(frozen=True, kw_only=True)
class ApplicationStatus:
    is_running: bool
    is_deleting: bool = False
    error: str = ""


@dataclass(frozen=True, kw_only=True)
class NodeResources:
    """A live node, and what Ray has not allocated on it."""

    node: Node
    free_gpus: float
    free_cpus: int
    free_ram_mib: int


class ServeBackend(Protocol):
    def get_info(self) -> ControllerInfo: ...

    async def preload_modules(self, modules: list[str], environment: dict[str, str] | None) -> None:
        """Start to import `modules` in the nodes' fork servers, and do not wait for them."""

    async def start_replica(self, spec: ReplicaSpec, release: Release, environment: dict[str, str] | None) -> None:
        """Create its application, and do not wait for its process. Raises CortexGridError for an unreadable bundle."""

    async def delete_application(self, app_name: str) -> None: ...

    async def list_applications(self) -> dict[str, ApplicationStatus]:
        """Return the applications of the grid's replicas, by name."""

    async def apply_routes(self, revision: str, routes: Routes) -> RouterReport:
        """On return, every new request follows `routes`."""

    async def watch_routes(self, known: RouterReport | None, timeout_s: float) -> RouterReport:
        """Return after `timeout_s`, or as soon as the report differs from `known`."""

    async def kill_replica(self, node: str, process: ProcessId) -> FinalOutput | None:
        """Return once the process and its descendants have exited."""

    async def list_nodes(self) -> list[NodeResources]:
        """`gpu_memory_mib` is 0 for a node that does not advertise it."""

    async def watch_node(
        self, node: str, replicas: Collection[ProcessId], holders: Collection[ProcessId], timeout_s: float
    ) -> NodeReport:
        """Return after `timeout_s`, or as soon as one of `replicas` has exited."""

    def stop_monitor(self, node: str) -> None:
        """Its actor would keep Ray's autoscaler from removing the node. `watch_node` starts it again."""

    async def request_capacity(self, bundles: list[dict[str, int]]) -> None:
        """Ask Ray's autoscaler for a cluster that can hold `bundles`, in place of the previous request."""

    async def check_store(self, node: str) -> str:
        """Return why the node cannot read the store, or ""."""

    async def inspect_disk(self, node: str, trim: bool) -> NodeDisk: ...

    async def list_leases(self) -> set[tuple[str, int]]:
        """Return (node, GPU index) of the leases that an earlier controller holds."""

    async def acquire_lease(self, node: Node) -> int | None:
        """Lease one more GPU of the node, which Ray chooses. Return its index, or None if none is free."""

    async def release_lease(self, node: str, gpu_id: int) -> None: ...


class AsyncStore(Protocol):
    """The methods of `Store` that the controller uses."""

    async def read[T](self, key: str, kind: type[T]) -> T: ...

    async def read_all_tolerant[T](self, prefix: str, kind: type[T]) -> tuple[dict[str, T], dict[str, str]]: ...

    async def write(self, key: str, document: object) -> None: ...

    async def delete(self, key: str) -> None: ...


class ThreadedStore:
    def __init__(self, store: Store) -> None:
        self._store = store

    async def read[T](self, key: str, kind: type[T]) -> T:
        return await asyncio.to_thread(self._store.read, key, kind)

    async def read_all_tolerant[T](self, prefix: str, kind: type[T]) -> tuple[dict[str, T], dict[str, str]]:
        return await asyncio.to_thread(self._store.read_all_tolerant, prefix, kind)

    async def write(self, key: str, document: object) -> None:
        await asyncio.to_thread(self._store.write, key, document)

    async def delete(self, key: str) -> None:
        await asyncio.to_thread(self._store.backend.delete, key)
