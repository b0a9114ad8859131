"""One actor on each node that has a GPU or a replica: it reads GPU memory, and watches and ends replica processes."""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
import time

import psutil

from cortexgrid_nb.errors import CortexGridError
from cortexgrid_nb.gpu.driver import GPU, MIB, select_visible_gpus
from cortexgrid_nb.protocol.schemas import NodeDisk
from cortexgrid_nb.runtime.gpu_driver import create_driver
from cortexgrid_nb.runtime.messages import NodeReport, ProcessId, Settings
from cortexgrid_nb.runtime.node import disk as node_disk
from cortexgrid_nb.runtime.node.output_file import FinalOutput, read_final_output
from cortexgrid_nb.store.cache import remove_tree
from cortexgrid_nb.store.documents import CREDENTIAL_KEY
from cortexgrid_nb.store.store import Store

EXIT_POLL_INTERVAL_S = 0.25
FINAL_OUTPUT_TIMEOUT_S = 5
KILL_POLL_INTERVAL_S = 0.005
CHECKPOINT_TEST_MIB = 1024
"""The free memory that the test process needs for its CUDA context."""


def _find_process(process: ProcessId) -> psutil.Process | None:
    with contextlib.suppress(psutil.NoSuchProcess):
        found = psutil.Process(process.pid)
        # A zombie keeps its GPU memory until its last thread has exited.
        is_alive = found.status() != psutil.STATUS_ZOMBIE or found.num_threads() > 1
        if is_alive and process.is_same_start(found.create_time()):
            return found
    return None


def _kill_process_group(process: ProcessId) -> None:
    """A forked child keeps the replica's sockets open, so that neither Ray nor a caller would notice its death."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


class NodeMonitor:
    def __init__(self, gpu_count: int, settings: Settings) -> None:
        self._cache, self._store = settings.cache, Store(settings.store)
        self._driver, self._gpu_count = create_driver(), gpu_count
        self._visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
        self._checkpoint_test: asyncio.Task[str] | None = None
        self._has_reported = False

    async def watch_processes(self, replicas: list[ProcessId], timeout_s: float) -> NodeReport:
        deadline = time.monotonic() + timeout_s
        while not (exited := {process for process in replicas if not _find_process(process)}):
            if not self._has_reported or time.monotonic() > deadline:
                break
            await asyncio.sleep(EXIT_POLL_INTERVAL_S)
        for process in exited:
            if not psutil.pid_exists(process.pid) or psutil.Process(process.pid).status() == psutil.STATUS_ZOMBIE:
                _kill_process_group(process)
            await self._remove_working_directory(process)
        self._has_reported = True
        all_gpus = await asyncio.to_thread(self._driver.list_gpus) if self._gpu_count else []
        gpus = select_visible_gpus(all_gpus, self._visible_devices)[: self._gpu_count]
        names, replica_pids, roots = {}, set(), {os.getpid(), *(process.pid for process in replicas)}
        for pid in {pid for gpu in gpus for pid in gpu.process_mib}:
            with contextlib.suppress(psutil.Error):
                found = psutil.Process(pid)
                names[pid] = found.name()
                if roots & {pid, *(parent.pid for parent in found.parents())}:
                    replica_pids.add(pid)
        return NodeReport(
            gpu_uuids=tuple(gpu.uuid for gpu in gpus) or self._list_undetected_gpus(),
            gpus=tuple(gpus),
            process_names=names,
            replica_pids=frozenset(replica_pids),
            exited=frozenset(exited),
            final_output=await self._read_final_output(exited),
            total_ram_mib=psutil.virtual_memory().total // MIB,
            checkpoint_error=self._get_checkpoint_error(gpus),
        )

    async def kill_process(self, process: ProcessId) -> FinalOutput | None:
        if found := _find_process(process):
            with contextlib.suppress(psutil.NoSuchProcess):
                found.kill()
            _kill_process_group(process)
        while _find_process(process):
            await asyncio.sleep(KILL_POLL_INTERVAL_S)
        await self._remove_working_directory(process)
        return (await self._read_final_output({process})).get(process)

    async def inspect_disk(self, trim: bool) -> NodeDisk:
        return await asyncio.to_thread(node_disk.inspect_disk, self._cache, self._store, trim)

    async def check_store(self, uri: str) -> str:
        try:
            await asyncio.to_thread(Store(uri).read, CREDENTIAL_KEY, str)
        except (CortexGridError, ImportError) as error:
            return str(error)
        return ""

    async def _remove_working_directory(self, process: ProcessId) -> None:
        await asyncio.to_thread(remove_tree, node_disk.get_working_directory(self._cache, process.pid))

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
