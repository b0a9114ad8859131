"""The protocol that the NVIDIA driver and the simulated driver both implement."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

MIB = 2**20


class GPUError(Exception):
    """A driver call failed. The process may be unable to use its GPU again."""


@dataclass(frozen=True, kw_only=True)
class GPU:
    uuid: str
    name: str
    total_mib: int
    used_mib: int
    reserved_mib: int = 0
    """What the driver keeps for itself. It is part of `total_mib`, and not of `used_mib`."""
    process_mib: dict[int, int] = field(default_factory=dict)
    """Memory by process id. Inside a container the ids may be those of another namespace, or missing."""
    error: str = ""
    """Why this GPU cannot be used, if it cannot."""

    @property
    def free_mib(self) -> int:
        return self.total_mib - self.used_mib - self.reserved_mib


class Driver(Protocol):
    def list_gpus(self) -> list[GPU]:
        """Return every GPU of the machine in bus order, faulty ones included. Never raises."""

    def list_visible_uuids(self, visible_devices: str) -> list[str]:
        """Return the GPUs that CUDA selects for this value of CUDA_VISIBLE_DEVICES, or [] if it cannot be asked."""

    def has_context(self, pid: int) -> bool:
        """Return whether the process may hold GPU memory."""

    def checkpoint_processes(self, pids: Sequence[int]) -> None:
        """Move their GPU state to host memory. Raises GPUError."""

    def restore_processes(self, pids: Sequence[int]) -> None:
        """Undo `checkpoint_processes`. Raises GPUError."""

    def find_context_error(self) -> str:
        """Return the error that makes every CUDA call of this process fail, or ""."""

    def allocate_test_memory(self, mib: int) -> Callable[[], bool]:
        """Fill memory of the first visible GPU. The returned function says whether it is intact."""

    def test_checkpoint(self, uuid: str) -> str:
        """Checkpoint and restore a throwaway process. Return the error message, or "" on success."""


def list_visible_gpus(driver: Driver, visible_devices: str | None) -> list[GPU]:
    """Return the GPUs that a value of CUDA_VISIBLE_DEVICES allows, in its order."""
    gpus = driver.list_gpus()
    if visible_devices is None:
        return gpus
    names = [name.strip() for name in visible_devices.split(",") if name.strip()]
    # CUDA numbers the fastest GPU first, and NVML by bus. For GPUs of one kind the two agree.
    if any(name.isdecimal() for name in names) and len({gpu.name for gpu in gpus}) > 1:
        names = driver.list_visible_uuids(visible_devices) or names
    return [gpu for name in names for index, gpu in enumerate(gpus) if name == str(index) or gpu.uuid.startswith(name)]
