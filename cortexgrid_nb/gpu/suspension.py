"""Takes a process tree off its GPUs and puts it back, and checks each step against the driver's own figures."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Collection, Sequence

from .driver import GPU, Driver, GPUError
from .limits import CONTEXT_MIB, get_torch_cuda, get_torch_reserved_mib

RELEASE_TIMEOUT_S = 5
RELEASE_POLL_INTERVAL_S = 0.02
MIN_RELEASED_MIB = 64
"""Less than any CUDA context holds."""


class InsufficientMemory(Exception):
    """A resume was not attempted, because the driver would block for ever. The processes are still suspended."""

    def __init__(self, uuid: str, required_mib: int, free_mib: int) -> None:
        super().__init__(f"resuming needs {required_mib} MiB on {uuid}, and {free_mib} MiB are free")


class GPUProcess:
    """This process and its descendants on the GPUs `uuids`.

    A driver call can block for ever, so the caller must enforce a timeout.
    """

    def __init__(self, driver: Driver, uuids: Sequence[str], list_descendants: Callable[[], Collection[int]] = tuple):
        self._driver, self._uuids, self._list_descendants = driver, uuids, list_descendants
        self._checkpointed_pids: list[int] = []
        self._checkpointed_mib: list[int] = []
        self.has_context = False
        self.descendant_mib = [0] * len(uuids)

    def measure_memory(self) -> list[int]:
        """Return the MiB that the tree holds on each of its GPUs."""
        if self._checkpointed_pids or not (pids := self._list_holders()):
            return [0] * len(self._uuids)
        gpus, own_pid = self._read_gpus(), os.getpid()
        self.descendant_mib = [sum(gpu.process_mib.get(pid, 0) for pid in pids if pid != own_pid) for gpu in gpus]
        return [
            self.descendant_mib[index] + (gpu.process_mib.get(own_pid) or self._estimate_memory(index))
            for index, gpu in enumerate(gpus)
        ]

    def suspend(self) -> None:
        """Return once the driver reports the memory as released. Raises GPUError if that cannot be confirmed."""
        if not self._uuids or not (pids := self._list_holders()):
            return
        if cuda := get_torch_cuda():
            cuda.empty_cache()
        held_mib, before = self.measure_memory(), self._read_gpus()
        # A process that has only initialized CUDA is not listed, and holds nothing.
        listed_pids = [pid for pid in pids if any(pid in gpu.process_mib for gpu in before)]
        self._checkpointed_pids = listed_pids or pids
        self._driver.checkpoint_processes(self._checkpointed_pids)
        deadline = time.monotonic() + RELEASE_TIMEOUT_S
        while True:
            after = self._read_gpus()
            released_mib = [old.used_mib - new.used_mib for old, new in zip(before, after, strict=True)]
            if listed_pids and not any(pid in gpu.process_mib for gpu in after for pid in listed_pids):
                self._checkpointed_mib = held_mib
                return
            # Where NVML does not list the processes, only the GPU's total can show the release and its size.
            if not listed_pids and sum(released_mib) >= max(sum(held_mib) // 2, MIN_RELEASED_MIB):
                self._checkpointed_mib = list(map(max, held_mib, released_mib))
                return
            if time.monotonic() > deadline:
                raise GPUError(f"the checkpoint released {sum(released_mib)} of {sum(held_mib)} MiB")
            time.sleep(RELEASE_POLL_INTERVAL_S)

    def resume(self) -> None:
        """Raises InsufficientMemory or GPUError."""
        if not self._checkpointed_pids:
            return
        for gpu, required_mib in zip(self._read_gpus(), self._checkpointed_mib, strict=True):
            if required_mib > gpu.free_mib:
                raise InsufficientMemory(gpu.uuid, required_mib, gpu.free_mib)
        self._driver.restore_processes(self._checkpointed_pids)
        self._checkpointed_pids = []

    def _list_holders(self) -> list[int]:
        pids = list(filter(self._driver.has_context, (os.getpid(), *self._list_descendants())))
        self.has_context = bool(pids)
        return pids

    def _read_gpus(self) -> list[GPU]:
        by_uuid = {gpu.uuid: gpu for gpu in self._driver.list_gpus()}
        return [by_uuid.get(uuid) or GPU(uuid=uuid, name="", total_mib=0, used_mib=0) for uuid in self._uuids]

    @staticmethod
    def _estimate_memory(device_index: int) -> int:
        reserved_mib = get_torch_reserved_mib(device_index)
        return reserved_mib + CONTEXT_MIB if reserved_mib else 0
