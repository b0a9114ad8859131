"""Files among a call's arguments and results."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from cortexgrid_nb.records import MIB

CHUNK_BYTES = MIB // 4
PREFIX_BYTES = 8
"""A call with files is the size of its MessagePack in so many bytes, that MessagePack, and then the files."""


@dataclass(frozen=True)
class FileSpan:
    """Bytes that stay in their file until they are copied."""

    source: IO[bytes] | Path
    start: int
    size: int

    def iterate_chunks(self) -> Iterator[bytes]:
        if isinstance(self.source, Path):
            with self.source.open("rb") as file:
                yield from FileSpan(file, self.start, self.size).iterate_chunks()
            return
        position, end = self.start, self.start + self.size
        while position < end:
            self.source.seek(position)
            if not (chunk := self.source.read(min(CHUNK_BYTES, end - position))):
                raise ValueError(f"the file ended after {position - self.start} of its {self.size} bytes")
            position += len(chunk)
            yield chunk


@dataclass(frozen=True)
class Upload:
    """A file among a call's arguments. The replica converts it to what the parameter's annotation names."""

    name: str
    data: bytes | FileSpan | tuple[int, int] | None
    """In MessagePack, a span is its offset and size among the files that follow. None if `path` is not a file."""
    path: str | None = None
    """Set if the caller passed a `Path`. A parameter that takes no file receives this string."""

    def iterate_chunks(self) -> Iterator[bytes]:
        if isinstance(self.data, FileSpan):
            return self.data.iterate_chunks()
        if isinstance(self.data, bytes):
            return iter([self.data])
        raise ValueError(f"{self.path!r} is not a file on the caller's machine")

    def read_bytes(self) -> bytes:
        return b"".join(self.iterate_chunks())


def read_returned_file(path: Path) -> bytes:
    if not path.is_file():
        raise TypeError(f"the returned Path {str(path)!r} is not a file; to return its name, use str()")
    return path.read_bytes()
