"""How much memory this process may use."""

from __future__ import annotations

import contextlib
from pathlib import Path, PurePosixPath

import psutil

CGROUP_ROOT, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def read_memory_limit() -> int:
    """Return the host's memory in bytes, or the lowest limit of this process's cgroup and of those above it."""
    limits = [psutil.virtual_memory().total]
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else ():
        _, controllers, own_path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        root, name = (CGROUP_ROOT / "memory", "memory.limit_in_bytes") if controllers else (CGROUP_ROOT, "memory.max")
        for path in (relative := PurePosixPath(own_path.lstrip("/")), *relative.parents):
            with contextlib.suppress(OSError, ValueError):  # a container sees only its own, and "max" is no limit
                limits.append(int((root / path / name).read_text()))
    return min(limits)
