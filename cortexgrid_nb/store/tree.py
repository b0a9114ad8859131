"""A directory of weights as a list of blobs."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import re
import stat
import time
import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from cortexgrid_nb.errors import InvalidRequest, StoreError, WaitTimeout
from cortexgrid_nb.store.backend import open_atomic_file
from cortexgrid_nb.store.parts import MAX_PART_COUNT, PART_BYTES
from cortexgrid_nb.store.store import ProgressCallback, encode_document, map_in_parallel

# A file written twice within one tick of its file system's clock keeps its timestamps, so its digest is not cached.
SETTLE_NS = 50_000_000
COARSE_SETTLE_NS = 2_000_000_000


@dataclass(frozen=True)
class SourceFile:
    """The local file that a blob is uploaded from."""

    path: Path
    part_crc32s: Sequence[int]
    """Empty unless the file is large and was just hashed."""


@dataclass(frozen=True)
class File:
    path: str
    digest: str
    size: int
    executable: bool = False


@dataclass(frozen=True)
class Tree:
    files: tuple[File, ...] = ()
    folders: tuple[str, ...] = ()
    single_file: bool = False
    """The source was one file, so a replica receives that file and not a directory."""

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    @property
    def digest(self) -> str:
        return hashlib.sha256(encode_document(self)).hexdigest()


def join_stored_path(root: Path, relative: str) -> Path:
    """`root / relative`, for a name that was read from the store."""
    parts = PurePosixPath(relative).parts
    if not parts or parts[0].startswith("/") or ".." in parts or "\0" in relative:
        raise StoreError(f"the stored name {relative!r} points outside its directory")
    return root.joinpath(*parts)


def resolve_weights_path(path: str | os.PathLike[str]) -> Path:
    absolute_path = Path(path).expanduser().absolute()
    if not os.fspath(path) or not absolute_path.exists():
        hint = f"; a Hugging Face model is hf://{path}" if re.fullmatch(r"\w[\w.-]*/[\w.-]+", str(path)) else ""
        raise InvalidRequest(f"the weights path {os.fspath(path)!r} does not exist (looked for {absolute_path}){hint}")
    return absolute_path


def hash_file(path: Path, size: int) -> tuple[str, list[int]]:
    """Return the SHA-256 digest and, for a large file, the CRC32 of each part of the same bytes."""
    with path.open("rb") as source:
        if not PART_BYTES < size <= PART_BYTES * MAX_PART_COUNT:
            return hashlib.file_digest(source, "sha256").hexdigest(), []
        sha256, part_crc32s = hashlib.sha256(), []
        with ThreadPoolExecutor(1) as pool:  # reading and CRC32 overlap with SHA-256
            pending = pool.submit(sha256.update, b"")
            while chunk := source.read(PART_BYTES):
                part_crc32s.append(zlib.crc32(chunk))
                pending.result()
                pending = pool.submit(sha256.update, chunk)
        return sha256.hexdigest(), part_crc32s


def scan_tree(
    source: Path, cache_directory: Path, progress: ProgressCallback, cache_name: str | None = None
) -> tuple[Tree, dict[str, SourceFile]]:
    """Return the tree at `source`, and a file for each digest.

    `cache_directory` caches unchanged files' digests under `cache_name`, by default the path of `source`.
    """
    root = source if source.is_dir() else source.parent
    cache_path = cache_directory / hashlib.sha256(os.fsencode(cache_name or source)).hexdigest()
    cached_digests: dict[str, str] = {}
    with contextlib.suppress(OSError, ValueError):
        cached_digests = json.loads(cache_path.read_bytes())
    settled_digests: dict[str, str] = {}
    source_files: dict[str, SourceFile] = {}
    started_ns = time.time_ns()

    def describe_file(entry: tuple[str, os.stat_result]) -> File:
        name, info = entry
        cache_key = _get_cache_key(info)
        part_crc32s: list[int] = []
        if cache_key in cached_digests:
            digest = cached_digests[cache_key]
        else:
            digest, part_crc32s = hash_file(root / name, info.st_size)
        if started_ns - info.st_ctime_ns > (SETTLE_NS if info.st_ctime_ns % 10**9 else COARSE_SETTLE_NS):
            settled_digests[cache_key] = digest
        source_files[digest] = SourceFile(root / name, part_crc32s)
        progress(info.st_size)
        return File(name, digest, info.st_size, bool(info.st_mode & stat.S_IXUSR))

    try:
        entries = list(_walk(source, "", ())) if source.is_dir() else [(source.name, source.stat())]
        file_entries = [entry for entry in entries if not stat.S_ISDIR(entry[1].st_mode)]
        for name, info in file_entries:
            if not stat.S_ISREG(info.st_mode):
                raise InvalidRequest(f"{root / name} is not a regular file, so it cannot be stored")
        large_entries = [
            (name, info)
            for name, info in file_entries
            if info.st_size > 2**18 and _get_cache_key(info) not in cached_digests
        ]
        large_files = {file.path: file for file in map_in_parallel(describe_file, large_entries)}
        files = tuple(large_files.get(entry[0]) or describe_file(entry) for entry in file_entries)
    except WaitTimeout:  # from `progress`; it is also an OSError
        raise
    except OSError as error:
        raise InvalidRequest(f"cannot read the weights at {error.filename}: {error.strerror}") from error
    if settled_digests != cached_digests:
        with contextlib.suppress(OSError), open_atomic_file(cache_path) as cache_file:
            cache_file.write(json.dumps(settled_digests).encode())
    directories = tuple(name for name, info in entries if stat.S_ISDIR(info.st_mode))
    return Tree(files, directories, not source.is_dir()), source_files


def _get_cache_key(info: os.stat_result) -> str:
    return f"{info.st_dev}:{info.st_ino}:{info.st_size}:{info.st_mtime_ns}:{info.st_ctime_ns}"


def _walk(directory: Path, prefix: str, ancestors: tuple[tuple[int, int], ...]) -> Iterator[tuple[str, os.stat_result]]:
    """Follow symbolic links, which Hugging Face's cache consists of."""
    info = directory.stat()
    identity = (info.st_dev, info.st_ino)
    if identity in ancestors:
        raise InvalidRequest(f"{directory} links back to a directory that contains it")
    for entry in sorted(os.scandir(directory), key=lambda entry: entry.name):
        yield prefix + entry.name, entry.stat()
        if entry.is_dir():
            yield from _walk(Path(entry.path), f"{prefix}{entry.name}/", (*ancestors, identity))
