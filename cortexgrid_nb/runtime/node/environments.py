"""The virtual environments of the programs that replicas start."""

from __future__ import annotations

import contextlib
import fcntl
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import IO

from filelock import FileLock, Timeout

from cortexgrid_nb.bundle.manifest import compute_digest
from cortexgrid_nb.runtime.node.packages import create_virtual_environment
from cortexgrid_nb.store.cache import remove_tree

MARKER_NAME = "complete"
"""Its time is that of the environment's last use, and each replica that uses it holds a shared lock on it."""
RETENTION_S = 7 * 86400

_held_markers: list[IO[str]] = []


def acquire_environment(cache: str, specs: Sequence[str]) -> Path:
    """Create it if the node lacks it, and keep `gc` from it while this process lives."""
    path = Path(cache, "environments", compute_digest(sys.implementation.cache_tag, sorted(specs))[:20])
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock"), mode=0o600):
        if not (path / MARKER_NAME).exists():
            create_virtual_environment(path, specs, cache)
        (path / MARKER_NAME).touch()
        _held_markers.append((path / MARKER_NAME).open())
        fcntl.flock(_held_markers[-1], fcntl.LOCK_SH)
    return path


def remove_unused_environments(cache: str) -> None:
    for path in Path(cache, "environments").glob("*/"):
        with contextlib.suppress(Timeout, BlockingIOError), FileLock(path.with_suffix(".lock"), 0, 0o600):
            with contextlib.suppress(FileNotFoundError), (path / MARKER_NAME).open() as marker:
                fcntl.flock(marker, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if time.time() < (path / MARKER_NAME).stat().st_mtime + RETENTION_S:
                    continue
                (path / MARKER_NAME).unlink()
            remove_tree(path)
