"""GPU memory that the grid keeps free for a process outside it."""

from __future__ import annotations

import contextlib
import socket
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from cortexgrid_nb.records import ModelRequirements

RESERVATIONS = "grid/reservations/"


class Machine(NamedTuple):
    hostname: str
    boot_id: str
    """The same in every container of a machine."""
    pid_namespace: str = ""


@dataclass(frozen=True, kw_only=True)
class Grant:
    """It names GPUs by UUID, since Ray's ids change when the grid restarts."""

    node_name: str
    gpu_uuids: tuple[str, ...]
    share: int
    vram_mib: int
    held_before_mib: tuple[int, ...]
    """What the holder already had on each GPU. The reservation is in addition to that."""
    expires_at: float


@dataclass(frozen=True, kw_only=True)
class ReservationRecord:
    id: str
    owner: str
    requirements: ModelRequirements
    duration_s: float
    machine: Machine
    holder: tuple[int, float]
    """The id and the start time of the process whose exit ends it."""
    node_name: str | None = None
    """None for any node of `machine`."""
    grant: Grant | None = None

    def __str__(self) -> str:
        return f"{self.owner}'s reservation {self.id[:6]}"


def get_reservation_key(reservation_id: str) -> str:
    return f"{RESERVATIONS}{reservation_id}.json"


def identify_machine() -> Machine:
    boot_id = pid_namespace = ""
    with contextlib.suppress(OSError):
        boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        pid_namespace = str(Path("/proc/self/ns/pid").readlink())
    return Machine(socket.gethostname(), boot_id, pid_namespace)
