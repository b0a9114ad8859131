"""One actor on each node that has a GPU or a replica: it reads GPU memory, and watches and ends replica processes."""

from __future__ import annotations

import asyncio
import contextlib
import os
import time

import psutil

from cortexgrid_nb.errors import CortexGridError
from cortexgrid_nb.gpu.driver import GPU, MIB, list_visible_gpus
from cortexgrid_nb.protocol.schemas import NodeDisk
from cortexgrid_nb.runtime.gpu_driver import create_driver
from cortexgrid_nb.runtime.messages import NodeReport, ProcessId, Settings
from cortexgrid_nb.runtime.node import disk as node_disk
from cortexgrid_nb.runtime.node.host_limits import read_memory_limit
from cortexgrid_nb.runtime.node.output_file import FinalOutput, read_final_output
from cortexgrid_nb.runtime.node.process_tree import (
    find_process,
    get_descendants_path,
    has_exited,
    list_dead_replicas,
    list_descendants,
    read_marked_replica,
)
from cortexgrid_nb.store.cache import remove_tree
from cortexgrid_nb.store.documents import CREDENTIAL_KEY
from cortexgrid_nb.store.reservations import identify_machine
from cortexgrid_nb.store.store import Store

EXIT_POLL_INTERVAL_S = 0.25
FINAL_OUTPUT_TIMEOUT_S = 5
KILL_POLL_INTERVAL_S = 0.005
CHECKPOINT_TEST_MIB = 1024
"""The free memory that the test process needs for its CUDA context."""


class NodeMonitor:
    def __init__(self, gpu_count: int, settings: Settings) -> None:
        self._cache, self._store = settings.cache, Store(settings.store)
        self._driver, self._gpu_count = create_driver(), gpu_count
        self._visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
        self._checkpoint_test: asyncio.Task[str] | None = None
        self._has_reported, self._ram_mib = False, read_memory_limit() // MIB

    async def watch_processes(
        self, replicas: list[ProcessId], holders: list[ProcessId], timeout_s: float
    ) -> NodeReport:
        deadline = time.monotonic() + timeout_s
        while not (exited := {process for process in replicas if not find_process(process)}):
            if not self._has_reported or time.monotonic() > deadline:
                break
            await asyncio.sleep(EXIT_POLL_INTERVAL_S)
        # A replica can also die while no monitor runs.
        for process in exited if self._has_reported else exited | await asyncio.to_thread(list_dead_replicas):
            await self._end_tree(process)
        self._has_reported = True
        gpus = (
            await asyncio.to_thread(list_visible_gpus, self._driver, self._visible_devices) if self._gpu_count else []
        )
        gpus = gpus[: self._gpu_count]
        names, ancestor_pids, replica_pids, roots = {}, {}, set(), {os.getpid(), *(process.pid for process in replicas)}
        for pid in {pid for gpu in gpus for pid in gpu.process_mib}:
            with contextlib.suppress(psutil.Error):
                found = psutil.Process(pid)
                names[pid] = found.name()
                ancestor_pids[pid] = frozenset({pid, *(parent.pid for parent in found.parents())})
                if roots & ancestor_pids[pid] or read_marked_replica(found) in replicas:
                    replica_pids.add(pid)
        return NodeReport(
            gpu_uuids=tuple(gpu.uuid for gpu in gpus) or self._list_undetected_gpus(),
            gpus=tuple(gpus),
            process_names=names,
            replica_pids=frozenset(replica_pids),
            ancestor_pids=ancestor_pids,
            live_holders=frozenset(filter(find_process, holders)),
            exited_holders=frozenset(filter(has_exited, holders)),
            machine=identify_machine(),
            exited=frozenset(exited),
            final_output=await self._read_final_output(exited),
            total_ram_mib=self._ram_mib,
            checkpoint_error=self._get_checkpoint_error(gpus),
        )

    async def kill_process(self, process: ProcessId) -> FinalOutput | None:
        await self._end_tree(process)
        return (await self._read_final_output({process})).get(process)

    async def inspect_disk(self, trim: bool) -> NodeDisk:
        return await asyncio.to_thread(node_disk.inspect_disk, self._cache, self._store, trim)

    async def check_store(self, uri: str) -> str:
        try:
            await asyncio.to_thread(Store(uri).read, CREDENTIAL_KEY, str)
        except (CortexGridError, ImportError) as error:
            return str(error)
        return ""

    async def _end_tree(self, root: ProcessId) -> None:
        """Return once `root` and its descendants have exited, since any may hold its sockets or a GPU."""
        while processes := await asyncio.to_thread(list_descendants, root, self._cache) | set(
            filter(find_process, [root])
        ):
            for process in filter(None, map(find_process, processes)):
                with contextlib.suppress(psutil.Error):
                    process.kill()
            while any(map(find_process, processes)):
                await asyncio.sleep(KILL_POLL_INTERVAL_S)
        get_descendants_path(self._cache, root.pid).unlink(missing_ok=True)
        await asyncio.to_thread(remove_tree, node_disk.get_working_directory(self._cache, root.pid))

    async def _read_final_output(self, exited: set[ProcessId]) -> dict[ProcessId, FinalOutput]:
        """It reads the secrets from the store, whose outage must not delay the report of an exit."""
        outputs = {}
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(FINAL_OUTPUT_TIMEOUT_S):
                for process in exited:
                    outputs[process] = await asyncio.to_thread(read_final_output, self._cache, self._store, process.pid)
        return outputs

    def _list_undetected_gpus(self) -> tuple[str, ...]:
        """Return the node's own names for GPUs that Ray was told about, and that NVML does not report."""
        names = self._visible_devices.split(",") if self._visible_devices else map(str, range(self._gpu_count))
        return tuple(names)[: self._gpu_count]

    def _get_checkpoint_error(self, gpus: list[GPU]) -> str | None:
        """The test runs once, as soon as a GPU has the memory for it."""
        emptiest = max(gpus, key=lambda gpu: gpu.free_mib, default=None)
        if (
            self._checkpoint_test is None
            and emptiest
            and emptiest.free_mib >= min(CHECKPOINT_TEST_MIB, emptiest.total_mib) > 0
        ):
            self._checkpoint_test = asyncio.create_task(asyncio.to_thread(self._driver.test_checkpoint, emptiest.uuid))
        return self._checkpoint_test.result() if self._checkpoint_test and self._checkpoint_test.done() else None
