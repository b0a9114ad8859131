"""A machine's bounded, read-only copy of the blobs and trees that its models use."""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
import tempfile
import time
from collections.abc import Set
from pathlib import Path
from typing import IO

from filelock import FileLock

from cortexgrid_nb.errors import ServiceError
from cortexgrid_nb.store.backend import PARTIAL_PREFIX, open_atomic_file
from cortexgrid_nb.store.store import (
    ProgressCallback,
    Store,
    TransferCallback,
    create_progress_counter,
    decode_document,
    get_blob_key,
    map_in_parallel,
)
from cortexgrid_nb.store.tree import File, Tree, join_stored_path

DEFAULT_LIMIT_GB = 50
# Every cached file gets this mtime, so that a later write is detected without reading the file.
CACHED_FILE_MTIME = 1_000_000_000
IN_USE_S = 600


def create_private_directory(path: Path) -> Path:
    """Create `path` for this user alone. Code is loaded from it, so another owner is refused."""
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    if path.stat().st_uid != os.getuid():
        raise ServiceError(f"{path} belongs to another user; choose another directory")
    path.chmod(0o700)
    return path


class Cache:
    def __init__(self, root: Path, store: Store) -> None:
        self.root, self._store = create_private_directory(root), store
        self._limit_bytes = float(os.environ.get("CORTEXGRID_CACHE_GB", DEFAULT_LIMIT_GB)) * 2**30
        self._tree_locks: dict[str, IO[bytes]] = {}
        for directory in ("blobs", "trees", "locks"):
            (root / directory).mkdir(mode=0o700, exist_ok=True)

    def fetch_blob(self, digest: str, size: int = 0, progress: ProgressCallback = lambda _: None) -> Path:
        path = self.root / get_blob_key(digest)
        if not _is_intact(path, size):
            try:
                with open_atomic_file(path, 0o400) as target:
                    self._store.get_blob(digest, target, size, progress)
                    target.flush()
                    os.utime(target.name, (time.time(), CACHED_FILE_MTIME))
            except OSError as error:
                raise ServiceError(f"the cache at {self.root} failed: {error.strerror or error}") from error
        return path

    def read_blob(self, digest: str) -> bytearray:
        """Return a writable copy of a blob."""
        with self.fetch_blob(digest).open("rb") as source:
            data = bytearray(os.fstat(source.fileno()).st_size)
            source.readinto(data)
            os.utime(source.fileno(), (time.time(), CACHED_FILE_MTIME))
        return data

    def read_document[T](self, digest: str, kind: type[T]) -> T:
        return decode_document(bytes(self.read_blob(digest)), kind, get_blob_key(digest))

    def fetch_tree(self, digest: str, tree: Tree, report: TransferCallback = lambda done, total: None) -> Path:
        """Return the tree as a read-only directory, which is not evicted while this process runs."""
        root = self.root / "trees" / get_blob_key(digest).rpartition("/")[2]
        if digest not in self._tree_locks:
            self._tree_locks[digest] = (self.root / "locks" / digest).open("ab")
            fcntl.flock(self._tree_locks[digest], fcntl.LOCK_SH)
        with FileLock(self.root / "locks" / f"{digest}.fill", mode=0o600):
            if not _matches_tree(root, tree):
                self._fill_tree(root, tree, report)
            os.utime(root)
        self.trim()
        return join_stored_path(root, tree.files[0].path) if tree.single_file else root

    def trim(self) -> None:
        """Evict the least recently used entries that are not in use until the cache is within its limit."""
        blobs = {}
        for entry in os.scandir(self.root / "blobs"):
            with contextlib.suppress(FileNotFoundError):
                blobs[entry.path] = entry.stat()
        excess_bytes = sum(info.st_size for info in blobs.values()) - self._limit_bytes
        if excess_bytes <= 0:
            return
        unreferenced = [p for p, info in blobs.items() if info.st_nlink == 1 and info.st_ctime < time.time() - IN_USE_S]
        excess_bytes -= _unlink_unused(unreferenced)
        for root in sorted((self.root / "trees").glob("[!.]*"), key=lambda root: root.stat().st_mtime):
            if excess_bytes <= 0:
                return
            inodes = self._evict_tree(root)
            excess_bytes -= _unlink_unused([path for path, info in blobs.items() if info.st_ino in inodes])

    def evict_unused(self, deployed_digests: Set[str], stored_digests: Set[str], listed_at: float) -> None:
        """Evict the trees and blobs that no deployment needs and no process uses, whatever the limit.

        Both sets were read after `listed_at`, so they say nothing about a later file.
        """
        evictable_paths = []
        for entry in os.scandir(self.root / "blobs"):
            with contextlib.suppress(FileNotFoundError):
                # A recent file that the store has, or a partial one, may belong to a download in progress.
                is_deleted = entry.name not in stored_digests and not entry.name.startswith(PARTIAL_PREFIX)
                is_evictable = entry.stat().st_ctime < listed_at - (0 if is_deleted else IN_USE_S)
                if entry.name not in deployed_digests and is_evictable:
                    evictable_paths.append(entry.path)
        for root in (self.root / "trees").glob("[!.]*"):
            if root.name not in deployed_digests:
                self._evict_tree(root)
        _unlink_unused(evictable_paths)

    def _evict_tree(self, root: Path) -> set[int]:
        """Return the inodes of its files, or none if a process uses it."""
        with (self.root / "locks" / root.name).open("ab") as lock, contextlib.suppress(OSError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            inodes = {path.stat().st_ino for path in root.rglob("*")}
            remove_tree(root)
            return inodes
        return set()

    def _fill_tree(self, root: Path, tree: Tree, report: TransferCallback) -> None:
        partial_root = Path(tempfile.mkdtemp(dir=root.parent, prefix=".part-"))
        try:
            for name in (*tree.folders, *(file.path for file in tree.files)):
                join_stored_path(partial_root, name).parent.mkdir(parents=True, exist_ok=True)
            for directory in tree.folders:
                join_stored_path(partial_root, directory).mkdir(exist_ok=True)
            sizes = {f.digest: f.size for f in tree.files if not _is_intact(self.root / get_blob_key(f.digest), f.size)}
            progress = create_progress_counter(sum(sizes.values()), report)
            map_in_parallel(lambda digest: self.fetch_blob(digest, sizes[digest], progress), sizes)
            for file in tree.files:
                self._link_file(file, join_stored_path(partial_root, file.path))
            remove_tree(root)
            partial_root.rename(root)
            for directory, _, _ in os.walk(root):
                os.chmod(directory, 0o500)
        finally:
            remove_tree(partial_root)

    def _link_file(self, file: File, path: Path) -> None:
        os.link(self.fetch_blob(file.digest, file.size), path)
        if file.executable:
            path.chmod(0o500)


def remove_tree(root: Path) -> None:
    for directory, _, _ in os.walk(root):
        os.chmod(directory, 0o700)
    shutil.rmtree(root, ignore_errors=True)


def _unlink_unused(paths: list[str]) -> int:
    freed_bytes = 0
    for path in paths:
        with contextlib.suppress(FileNotFoundError):
            if (info := os.stat(path)).st_nlink == 1:
                os.unlink(path)
                freed_bytes += info.st_size
    return freed_bytes


def _is_intact(path: Path, size: int) -> bool:
    try:
        info = path.stat()
    except (FileNotFoundError, NotADirectoryError):
        return False
    return info.st_mtime == CACHED_FILE_MTIME and size in (0, info.st_size)


def _matches_tree(root: Path, tree: Tree) -> bool:
    file_count = sum(len(names) for directory, _, names in os.walk(root) if not directory.endswith("__pycache__"))
    expected_count = sum("__pycache__/" not in file.path for file in tree.files)
    return (
        root.is_dir()
        and file_count == expected_count
        and all(join_stored_path(root, directory).is_dir() for directory in tree.folders)
        and all(_is_intact(join_stored_path(root, file.path), file.size) for file in tree.files)
    )
