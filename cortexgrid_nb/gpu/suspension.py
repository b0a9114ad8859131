"""Takes this process off its GPUs and puts it back, and checks each step against the driver's own figures."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence

from .driver import Driver, GPUError
from .limits import CONTEXT_MIB, get_torch_cuda, get_torch_reserved_mib

RELEASE_TIMEOUT_S = 5
RELEASE_POLL_INTERVAL_S = 0.02


class InsufficientMemory(Exception):
    """A resume was not attempted, because the driver would block for ever. The process is still suspended."""

    def __init__(self, uuid: str, required_mib: int, free_mib: int) -> None:
        super().__init__(f"resuming needs {required_mib} MiB on {uuid}, and {free_mib} MiB are free")


class GPUProcess:
    """This process on the GPUs `uuids`. A driver call can block for ever, so the caller must enforce a timeout."""

    def __init__(self, driver: Driver, uuids: Sequence[str]) -> None:
        self._driver, self._uuids = driver, uuids
        self._checkpointed_mib: list[int] | None = None

    def measure_memory(self) -> list[int]:
        """Return the MiB that this process holds on each of its GPUs."""
        if self._checkpointed_mib is not None or not self._driver.has_context():
            return [0] * len(self._uuids)
        by_uuid = {gpu.uuid: gpu.process_mib.get(os.getpid()) for gpu in self._driver.list_gpus()}
        return [by_uuid.get(uuid) or self._estimate_memory(index) for index, uuid in enumerate(self._uuids)]

    def suspend(self) -> None:
        """Return once the driver reports the memory as released. Raises GPUError."""
        if not self._uuids or not self._driver.has_context():
            return
        if cuda := get_torch_cuda():
            cuda.empty_cache()
        held_mib, used_before_mib = self.measure_memory(), self._read_used_memory()
        is_listed = self._is_listed()
        self._driver.checkpoint_process()
        self._checkpointed_mib = held_mib
        deadline = time.monotonic() + RELEASE_TIMEOUT_S
        while True:
            # Where NVML does not list this process, only the GPU's total can show the release.
            released_mib = used_before_mib - self._read_used_memory()
            if not self._is_listed() if is_listed else released_mib >= sum(held_mib) // 2:
                return
            if time.monotonic() > deadline:
                raise GPUError(f"the checkpoint released {released_mib} of {sum(held_mib)} MiB")
            time.sleep(RELEASE_POLL_INTERVAL_S)

    def resume(self) -> None:
        """Raises InsufficientMemory or GPUError."""
        if self._checkpointed_mib is None:
            return
        free_mib = {gpu.uuid: gpu.free_mib for gpu in self._driver.list_gpus()}
        for uuid, required_mib in zip(self._uuids, self._checkpointed_mib, strict=True):
            if required_mib > free_mib.get(uuid, 0):
                raise InsufficientMemory(uuid, required_mib, free_mib.get(uuid, 0))
        self._driver.restore_process()
        self._checkpointed_mib = None

    def _is_listed(self) -> bool:
        return any(os.getpid() in gpu.process_mib for gpu in self._driver.list_gpus() if gpu.uuid in self._uuids)

    def _read_used_memory(self) -> int:
        return sum(gpu.used_mib for gpu in self._driver.list_gpus() if gpu.uuid in self._uuids)

    @staticmethod
    def _estimate_memory(device_index: int) -> int:
        reserved_mib = get_torch_reserved_mib(device_index)
        return reserved_mib + CONTEXT_MIB if reserved_mib else 0
