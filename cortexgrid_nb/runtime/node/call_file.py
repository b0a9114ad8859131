"""The requests that a replica is serving, in a file that outlives a crash, so that the node's monitor can read them."""

from __future__ import annotations

import contextlib
import mmap
import os
import struct
import time
from pathlib import Path

type InterruptedCall = tuple[float, str, str, int]
"""The Unix time of its arrival, its caller, its endpoint and the version."""

SLOT = struct.Struct("dI100p140p")
SLOT_COUNT = 2048
FREE_SLOT = bytes(8)


def get_call_path(cache: str, pid: int) -> Path:
    return Path(cache, "logs", f"{pid}.calls")


class CallFile:
    """It is mapped into memory, so a request costs no system call. Without `open`, it records nothing."""

    def __init__(self) -> None:
        self._free_offsets: list[int] = []
        self._map: mmap.mmap | bytearray = bytearray()

    def open(self, cache: str) -> None:
        with contextlib.suppress(OSError):
            descriptor = os.open(get_call_path(cache, os.getpid()), os.O_RDWR | os.O_CREAT | os.O_TRUNC, 0o600)
            os.posix_fallocate(descriptor, 0, SLOT_COUNT * SLOT.size)  # on a full disk, a write would raise SIGBUS
            self._map = mmap.mmap(descriptor, 0)
            self._free_offsets = list(range(0, len(self._map), SLOT.size))[::-1]

    def add_call(self, caller: str, endpoint: str, version: int) -> int | None:
        """Return the argument for `remove_call`."""
        if not self._free_offsets:
            return None
        offset = self._free_offsets.pop()
        SLOT.pack_into(self._map, offset, time.time(), version, caller.encode(), endpoint.encode())
        return offset

    def remove_call(self, offset: int | None) -> None:
        if offset is not None:
            self._map[offset : offset + len(FREE_SLOT)] = FREE_SLOT
            self._free_offsets.append(offset)


def take_interrupted_calls(cache: str, pid: int) -> tuple[InterruptedCall, ...]:
    """Read and delete the file of a process that has exited."""
    with contextlib.suppress(OSError, struct.error):
        data = (path := get_call_path(cache, pid)).read_bytes()
        path.unlink()
        return tuple(
            (started_at, caller.decode(errors="replace"), endpoint.decode(errors="replace") or "/", version)
            for started_at, version, caller, endpoint in SLOT.iter_unpack(data)
            if started_at
        )
    return ()
