"""Simulated GPUs, shared between processes through a directory.

`DIRECTORY/UUID/total` holds a GPU's size in MiB, and `DIRECTORY/UUID/PID` what one process has allocated on it.
A file `DIRECTORY/fail-checkpoint` or `DIRECTORY/fail-restore` makes the next such call fail, and
`DIRECTORY/poisoned-PID` stands for a fatal error of a kernel.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Sequence
from pathlib import Path

from .driver import GPU, GPUError

DIRECTORY_VARIABLE = "CORTEXGRID_SIMULATED_GPUS"


class SimulatedDriver:
    def __init__(self, directory: str | os.PathLike[str]) -> None:
        self._directory = Path(directory)
        self._checkpointed_mib: dict[tuple[str, int], int] = {}

    def create_gpu(self, uuid: str, total_mib: int) -> None:
        (self._directory / uuid).mkdir(parents=True)
        self._write_number(uuid, "total", total_mib)

    def allocate_memory(self, uuid: str, mib: int) -> None:
        """Set what this process holds on a GPU."""
        gpu = self._read_gpu(self._directory / uuid)
        available_mib = gpu.free_mib + gpu.process_mib.get(os.getpid(), 0)
        if mib > available_mib:
            raise MemoryError(f"simulated GPU out of memory: {mib} MiB requested, {available_mib} MiB available")
        self._write_number(uuid, str(os.getpid()), mib)

    def list_gpus(self) -> list[GPU]:
        return [self._read_gpu(path.parent) for path in sorted(self._directory.glob("*/total"))]

    def list_visible_uuids(self, visible_devices: str) -> list[str]:
        return []

    def has_context(self, pid: int) -> bool:
        return any(self._directory.glob(f"*/{pid}"))

    def checkpoint_processes(self, pids: Sequence[int]) -> None:
        self._raise_injected_fault("checkpoint")
        for pid in pids:
            for path in self._directory.glob(f"*/{pid}"):
                self._checkpointed_mib[path.parent.name, pid] = int(path.read_text())
                path.unlink()

    def restore_processes(self, pids: Sequence[int]) -> None:
        self._raise_injected_fault("restore")
        for (uuid, pid), mib in self._checkpointed_mib.items():
            self._write_number(uuid, str(pid), mib)
        self._checkpointed_mib.clear()

    def find_context_error(self) -> str:
        return "simulated device-side assert" if (self._directory / f"poisoned-{os.getpid()}").exists() else ""

    def allocate_test_memory(self, mib: int) -> Callable[[], bool]:
        self.allocate_memory(uuid := os.environ["CUDA_VISIBLE_DEVICES"].split(",")[0], mib)
        return lambda: self._read_gpu(self._directory / uuid).process_mib.get(os.getpid()) == mib

    def test_checkpoint(self, uuid: str) -> str:
        """There is no hardware that could lack support."""
        return ""

    def _raise_injected_fault(self, operation: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            (self._directory / f"fail-{operation}").unlink()
            raise GPUError(f"simulated {operation} failure")

    def _write_number(self, uuid: str, name: str, number: int) -> None:
        temporary = self._directory / uuid / f".{name}"
        temporary.write_text(str(number))
        temporary.replace(temporary.with_name(name))

    @staticmethod
    def _read_gpu(directory: Path) -> GPU:
        process_mib = {}
        for path in directory.glob("[0-9]*"):
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                is_zombie = Path("/proc", path.name, "stat").read_text().rpartition(") ")[2].startswith("Z")
                if not is_zombie and (mib := int(path.read_text())):
                    process_mib[int(path.name)] = mib
        total_mib, used_mib = int((directory / "total").read_text()), sum(process_mib.values())
        return GPU(
            uuid=directory.name, name="simulated", total_mib=total_mib, used_mib=used_mib, process_mib=process_mib
        )
