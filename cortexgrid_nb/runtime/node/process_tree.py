"""A replica's descendants, those that have left its session or lost their parent included."""

from __future__ import annotations

import contextlib
import json
import os
import resource
import time
from collections import defaultdict
from pathlib import Path

import psutil

from cortexgrid_nb.runtime.messages import ProcessId
from cortexgrid_nb.store.backend import open_atomic_file

REPLICA_VARIABLE = "CORTEXGRID_REPLICA"
"""Every descendant inherits it, unless it is started with an environment of its own."""
MAX_LISTING_AGE_S = 1.0


def get_descendants_path(cache: str, pid: int) -> Path:
    return Path(cache, "logs", f"{pid}.descendants")


def find_process(process: ProcessId) -> psutil.Process | None:
    with contextlib.suppress(psutil.NoSuchProcess):
        found = psutil.Process(process.pid)
        # A zombie keeps its GPU memory until its last thread has exited.
        is_alive = found.status() != psutil.STATUS_ZOMBIE or found.num_threads() > 1
        if is_alive and process.is_same_start(found.create_time()):
            return found
    return None


def has_exited(process: ProcessId) -> bool:
    """Return False if it cannot be known: /proc may hide another user's process, which `kill` still finds."""
    with contextlib.suppress(ProcessLookupError):
        try:
            os.kill(process.pid, 0)
        except PermissionError:
            return False
    return find_process(process) is None


def read_marked_replica(process: psutil.Process) -> ProcessId | None:
    """Return the replica from which `process` descends, according to its environment."""
    with contextlib.suppress(psutil.Error, OSError, KeyError, ValueError, TypeError):
        return ProcessId(*json.loads(process.environ()[REPLICA_VARIABLE]))
    return None


def list_descendants(root: ProcessId, cache: str) -> set[ProcessId]:
    """Return the live ones, whether or not `root` is alive. This reads every process of the machine."""
    known, children = {root}, defaultdict[int, list[ProcessId]](list)
    with contextlib.suppress(OSError, ValueError):
        known.update(ProcessId(*entry) for entry in json.loads(get_descendants_path(cache, root.pid).read_bytes()))
    is_pid_reused = psutil.pid_exists(root.pid) and not _has_started_at(root)
    earliest = 0 if is_pid_reused or not (own := find_process(root)) else own.create_time() - 1
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error, OSError):
            if (process := psutil.Process(pid)).create_time() < earliest:
                continue
            children[process.ppid()].append(process_id := ProcessId(pid, process.create_time()))
            if read_marked_replica(process) == root or (os.getpgid(pid) == root.pid and not is_pid_reused):
                known.add(process_id)
    found: dict[int, ProcessId] = {}
    pending = list(filter(find_process, known))
    while pending:
        if (process_id := pending.pop()).pid not in found:
            found[process_id.pid] = process_id
            pending += filter(find_process, children[process_id.pid])
    return {process_id for pid, process_id in found.items() if pid != root.pid}


def list_dead_replicas() -> set[ProcessId]:
    """Return the replicas that have exited, and of which a descendant is alive."""
    marked = filter(None, map(read_marked_replica, psutil.process_iter()))
    return {replica for replica in marked if not find_process(replica)}


def _has_started_at(process: ProcessId) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_same_start(psutil.Process(process.pid).create_time())
    return True


class OwnDescendants:
    """In a replica: lists its descendants, and keeps the list in a file for the time after its death."""

    def __init__(self, cache: str) -> None:
        self.root, self._cache = ProcessId(os.getpid(), psutil.Process().create_time()), cache
        self._listed_at, self._descendants = 0.0, set[ProcessId]()
        get_descendants_path(cache, self.root.pid).unlink(missing_ok=True)
        os.environ[REPLICA_VARIABLE] = json.dumps(self.root)

    def list_pids(self, max_age_s: float = MAX_LISTING_AGE_S) -> list[int]:
        if time.monotonic() - self._listed_at >= max_age_s:
            descendants = list_descendants(self.root, self._cache) if _has_had_children() else set()
            if descendants != self._descendants:
                with (
                    contextlib.suppress(OSError),
                    open_atomic_file(get_descendants_path(self._cache, self.root.pid)) as f,
                ):
                    f.write(json.dumps(list(descendants)).encode())
            self._listed_at, self._descendants = time.monotonic(), descendants
        return [process.pid for process in self._descendants]

    def measure_resident_bytes(self, max_age_s: float) -> int:
        size = 0
        for pid in (self.root.pid, *self.list_pids(max_age_s)):
            with contextlib.suppress(psutil.Error):
                size += psutil.Process(pid).memory_info().rss
        return size


def _has_had_children() -> bool:
    """Most replicas have not, and this costs two system calls."""
    with contextlib.suppress(ChildProcessError):
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        return True
    return resource.getrusage(resource.RUSAGE_CHILDREN).ru_minflt > 0
