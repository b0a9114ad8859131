"""The storage operations that a store needs, and their implementation on a directory."""

from __future__ import annotations

import contextlib
import io
import os
import shutil
import stat
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, NamedTuple, Protocol

from cortexgrid_nb.errors import NotFound, ServiceError
from cortexgrid_nb.records import MIB

PARTIAL_PREFIX = ".part-"


class ObjectInfo(NamedTuple):
    key: str
    size: int
    modified_at: float


class PartialUpload(NamedTuple):
    """The bytes of a write that has not completed."""

    key: str
    upload_id: str
    modified_at: float


class Backend(Protocol):
    uri: str

    def write(self, key: str, source: io.RawIOBase | IO[bytes], size: int) -> None:
        """Write atomically: if `source` raises, `key` is unchanged."""

    def read(self, key: str, target: IO[bytes], size: int = 0) -> None:
        """Copy the object to `target`. `size` is 0 if unknown. Raise NotFound if `key` does not exist."""

    def get_info(self, key: str) -> ObjectInfo | None:
        """Return None if `key` does not exist."""

    def list_objects(self, prefix: str) -> Iterator[ObjectInfo]:
        """Yield every object under `prefix`, which ends in a slash. Raise if the listing is incomplete."""

    def delete(self, key: str) -> None: ...

    def list_partial_uploads(self, prefix: str, expected_keys: Iterable[str]) -> list[PartialUpload]:
        """List incomplete writes under `prefix`. Some servers report them only for exact keys: `expected_keys`."""

    def abort_upload(self, upload: PartialUpload) -> None: ...


@contextmanager
def open_atomic_file(path: Path, mode: int = 0o600) -> Iterator[IO[bytes]]:
    """Open a temporary file that is renamed to `path` when the block succeeds."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, prefix=PARTIAL_PREFIX, delete=False) as partial_file:
        try:
            yield partial_file
            partial_file.flush()
            os.fchmod(partial_file.fileno(), mode)
            os.replace(partial_file.name, path)
        except BaseException:
            os.unlink(partial_file.name)
            raise


class DirectoryBackend:
    """Files and subdirectories take the group and permissions of `root`, whatever the writer's umask."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.uri = str(root)

    def write(self, key: str, source: io.RawIOBase | IO[bytes], size: int) -> None:
        with self._translate_errors(key):
            self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
            root_stat = self.root.stat()
            # The store holds secrets, so a root that others can only read gives them no access.
            mode = root_stat.st_mode & (0o777 if root_stat.st_mode & stat.S_IWOTH else 0o770)
            for parent in reversed(Path(key).parents[:-1]):
                _create_directory(self.root / parent, mode | root_stat.st_mode & stat.S_ISGID, root_stat.st_gid)
            with open_atomic_file(self.root / key, mode & 0o666) as target:
                with contextlib.suppress(OSError):  # the writer is not a member, or the file system has no groups
                    os.fchown(target.fileno(), -1, root_stat.st_gid)
                shutil.copyfileobj(source, target, MIB)
                target.flush()
                os.fsync(target.fileno())

    def read(self, key: str, target: IO[bytes], size: int = 0) -> None:
        with self._translate_errors(key):
            source = (self.root / key).open("rb")
        with source:
            shutil.copyfileobj(source, target, MIB)

    def get_info(self, key: str) -> ObjectInfo | None:
        with contextlib.suppress(NotFound), self._translate_errors(key):
            file_stat = (self.root / key).stat()
            return ObjectInfo(key, file_stat.st_size, file_stat.st_mtime)
        return None

    def list_objects(self, prefix: str) -> Iterator[ObjectInfo]:
        return (info for info in self._walk(prefix) if f"/{PARTIAL_PREFIX}" not in info.key)

    def delete(self, key: str) -> None:
        with self._translate_errors(key):
            (self.root / key).unlink(missing_ok=True)

    def list_partial_uploads(self, prefix: str, expected_keys: Iterable[str]) -> list[PartialUpload]:
        files = self._walk(prefix)
        return [PartialUpload(info.key, "", info.modified_at) for info in files if f"/{PARTIAL_PREFIX}" in info.key]

    def abort_upload(self, upload: PartialUpload) -> None:
        self.delete(upload.key)

    def _walk(self, prefix: str) -> Iterator[ObjectInfo]:
        """Unlike `os.walk`, raise on every error except a concurrent deletion."""
        directory = self.root / prefix
        try:
            with self._translate_errors(prefix):
                entries = [(entry.name, entry.is_dir(), entry.is_symlink()) for entry in os.scandir(directory)]
        except NotFound:
            if any(path.is_symlink() and not path.exists() for path in (directory, *directory.parents)):
                raise ServiceError(f"The store at {self.uri} has a broken symbolic link at {prefix}") from None
            return
        for name, is_directory, is_symlink in entries:
            if not is_directory and (info := self.get_info(prefix + name)):
                yield info
            elif is_directory or is_symlink:
                yield from self._walk(f"{prefix}{name}/")

    @contextmanager
    def _translate_errors(self, key: str) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError as error:
            raise NotFound(f"{key} is not in the store at {self.uri}") from error
        except TimeoutError as error:
            if error.errno is None:  # the caller's own timeout, raised from a progress callback
                raise
            raise ServiceError(f"The store at {self.uri} timed out on {key}") from error
        except OSError as error:
            raise ServiceError(f"The store at {self.uri} failed on {key}: {error.strerror or error}") from error


def _create_directory(path: Path, mode: int, group_id: int) -> None:
    """Create `path`, or add the permissions in `mode` to an existing directory of this user."""
    path.mkdir(mode=mode, exist_ok=True)
    current = path.stat()
    if current.st_gid != group_id:
        with contextlib.suppress(OSError):
            os.chown(path, -1, group_id)
    if current.st_mode & mode != mode:
        with contextlib.suppress(OSError):
            path.chmod(stat.S_IMODE(current.st_mode) | mode)
