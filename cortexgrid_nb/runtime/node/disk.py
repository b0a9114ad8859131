"""Measures and trims what the grid keeps on a node's disk: cached blobs, package overlays, and replicas' files."""

from __future__ import annotations

import contextlib
import json
import os
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import psutil
from filelock import FileLock, Timeout

from cortexgrid_nb.bundle.manifest import Manifest
from cortexgrid_nb.errors import NotFound
from cortexgrid_nb.protocol.schemas import NodeDisk
from cortexgrid_nb.runtime.node.call_file import get_call_path
from cortexgrid_nb.runtime.node.environments import remove_unused_environments
from cortexgrid_nb.runtime.node.output_file import get_output_path
from cortexgrid_nb.runtime.node.packages import get_overlay_path
from cortexgrid_nb.runtime.node.process_tree import get_descendants_path
from cortexgrid_nb.store.backend import open_atomic_file
from cortexgrid_nb.store.cache import Cache, remove_tree
from cortexgrid_nb.store.documents import read_deployment_records
from cortexgrid_nb.store.store import BLOBS, Store
from cortexgrid_nb.store.tree import Tree

DOWNLOAD_IN_USE_S = 3600


def register_replica_files(cache: str, replica_id: str) -> None:
    """Record which of Ray's log files, and which overlay, belong to this process."""
    pid = os.getpid()
    open_paths = [Path(file.path) for file in psutil.Process().open_files()]
    log_paths = [
        str(path)
        for path in open_paths
        if "logs" in path.parts and (replica_id in path.name or path.stem.endswith((f"-{pid}", f"_{pid}")))
    ]
    entry = {"pid": pid, "logs": log_paths, "python_path": os.environ.copy().get("PYTHONPATH", "").split(os.pathsep)}
    with open_atomic_file(Path(cache, "logs", f"{pid}-{replica_id}.json")) as file:
        file.write(json.dumps(entry).encode())


def get_working_directory(cache: str, pid: int) -> Path:
    return Path(cache, "scratch", str(pid))


def enter_working_directory(cache: str) -> None:
    """A relative path must not find what the notebook, another model or an earlier process has left."""
    remove_tree(directory := get_working_directory(cache, os.getpid()))
    directory.mkdir(mode=0o700, parents=True)
    os.chdir(directory)


def inspect_disk(cache: str, store: Store, trim: bool) -> NodeDisk:
    """With `trim`, first delete what no deployment and no running process needs."""
    before = after = _list_file_sizes(cache)
    if trim:
        _trim_node(cache, store)
        after = _list_file_sizes(cache)
    freed_sizes = [size for name in before for inode, size in before[name].items() if inode not in after[name]]
    return NodeDisk({name: sum(sizes.values()) for name, sizes in after.items()}, len(freed_sizes), sum(freed_sizes))


def _trim_node(cache: str, store: Store) -> None:
    node_cache, started_at = Cache(Path(cache), store), time.time()
    overlays = [path for path in Path(cache, "packages").glob("*") if path.is_dir() and path.name != "uv"]
    deployed_digests, used_overlays = _find_deployed_content(node_cache, store)
    stored_digests = {info.key.removeprefix(BLOBS) for info in store.backend.list_objects(BLOBS)}
    node_cache.evict_unused(deployed_digests, stored_digests, started_at)
    for index_path, pid, log_paths, python_path in _read_replica_files(cache):
        if psutil.pid_exists(pid):
            used_overlays.update(python_path)
        else:
            for path in (
                *log_paths,
                get_output_path(cache, pid),
                get_call_path(cache, pid),
                get_descendants_path(cache, pid),
                index_path,
            ):
                with contextlib.suppress(OSError):
                    path.unlink()
    for directory in Path(cache, "scratch").glob("*"):
        if not (directory.name.isdecimal() and psutil.pid_exists(int(directory.name))):
            remove_tree(directory)
    if unused_overlays := set(overlays) - used_overlays:
        with contextlib.suppress(Timeout), FileLock(Path(cache, "packages", "lock"), 0, 0o600):  # an install holds it
            for overlay in unused_overlays:
                _remove_atomically(overlay)
    remove_unused_environments(cache)
    for download in Path(cache, "downloads").glob("*"):
        with contextlib.suppress(OSError):
            if download.stat().st_mtime < time.time() - DOWNLOAD_IN_USE_S:
                _remove_atomically(download)


def _remove_atomically(directory: Path) -> None:
    """A directory that exists under its own name is taken as complete."""
    remove_tree(renamed := directory.with_suffix(".deleted"))
    with contextlib.suppress(FileNotFoundError):
        remove_tree(directory.rename(renamed))


def _find_deployed_content(cache: Cache, store: Store) -> tuple[set[str], set[Path]]:
    digests: set[str] = set()
    overlays: set[Path] = set()
    for record in read_deployment_records(store):
        for release in record.active_releases:
            with contextlib.suppress(NotFound):
                manifest = store.get_document(release.bundle, Manifest)
                digests |= {release.bundle, manifest.modules.digest, *manifest.list_blobs()}
                overlays.add(get_overlay_path(str(cache.root), manifest.requirements))
                if release.weights:
                    files = store.get_document(release.weights, Tree).files
                    digests |= {release.weights, *(file.digest for file in files)}
    return digests, overlays


def _read_replica_files(cache: str) -> Iterator[tuple[Path, int, list[Path], list[Path]]]:
    for index_path in Path(cache, "logs").glob("*.json"):
        with contextlib.suppress(OSError, ValueError):
            entry = json.loads(index_path.read_bytes())
            yield index_path, entry["pid"], list(map(Path, entry["logs"])), list(map(Path, entry["python_path"]))


def _list_file_sizes(cache: str) -> dict[str, dict[tuple[int, int], int]]:
    """Sizes are by device and inode, since a tree consists of hard links to blobs."""

    def list_files(*directories: str) -> list[Path]:
        return [root / name for d in directories for root, _, names in Path(cache, d).walk() for name in names]

    def get_sizes(paths: Iterable[Path]) -> dict[tuple[int, int], int]:
        sizes = {}
        for path in paths:
            with contextlib.suppress(OSError):
                info = path.lstat()
                sizes[info.st_dev, info.st_ino] = info.st_size
        return sizes

    ray_logs = [path for _, _, log_paths, _ in _read_replica_files(cache) for path in log_paths]
    return {
        "cached bundles and weights": get_sizes(list_files("blobs", "trees", "downloads")),
        "installed packages": get_sizes(list_files("packages", "environments")),
        "replicas' working directories": get_sizes(list_files("scratch")),
        "replica logs": get_sizes([*list_files("logs"), *ray_logs]),
    }
