"""The protocol that the NVIDIA driver and the simulated driver both implement."""

from __future__ import annotations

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
    process_mib: dict[int, int] = field(default_factory=dict)
    """Memory by process id. Inside a container the ids may be those of another namespace, or missing."""
    error: str = ""
    """Why this GPU cannot be used, if it cannot."""

    @property
    def free_mib(self) -> int:
        return self.total_mib - self.used_mib


class Driver(Protocol):
    def list_gpus(self) -> list[GPU]:
        """Return every GPU of the machine in bus order, faulty ones included. Never raises."""

    def has_context(self) -> bool:
        """Return whether this process holds GPU memory."""

    def checkpoint_process(self) -> None:
        """Move this process's GPU state to host memory. Raises GPUError."""

    def restore_process(self) -> None:
        """Undo `checkpoint_process`. Raises GPUError."""

    def test_checkpoint(self, uuid: str) -> str:
        """Checkpoint and restore a throwaway process. Return the error message, or "" on success."""


def select_visible_gpus(gpus: list[GPU], visible_devices: str | None) -> list[GPU]:
    """Return the GPUs that a value of CUDA_VISIBLE_DEVICES allows, in its order."""
    if visible_devices is None:
        return gpus
    names = [name.strip() for name in visible_devices.split(",") if name.strip()]
    return [gpu for name in names for index, gpu in enumerate(gpus) if name == str(index) or gpu.uuid.startswith(name)]
