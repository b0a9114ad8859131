"""Verifies a large file during its upload by the CRC32 of each part, so that its SHA-256 is computed only once."""

from __future__ import annotations

import io
import zlib
from collections.abc import Callable, Sequence
from typing import IO, NamedTuple

from cortexgrid_nb.errors import InvalidRequest
from cortexgrid_nb.records import MIB

PART_BYTES = 8 * MIB
MAX_PART_COUNT = 10_000
"""S3's limit for one multipart upload."""


class Part(NamedTuple):
    data: bytes
    expected_crc32: int


def create_changed_error(source: object) -> InvalidRequest:
    name = getattr(source, "name", "a value")
    return InvalidRequest(f"{name} changed while it was being stored; try again once it is complete")


class PartReader(io.RawIOBase):
    """`read` returns one verified part. A backend whose server verifies checksums calls `read_part` instead."""

    def __init__(self, source: IO[bytes], part_crc32s: Sequence[int], progress: Callable[[int], None]) -> None:
        self.name = getattr(source, "name", "a value")
        self._source = source
        self._part_crc32s = iter(part_crc32s)
        self._progress = progress

    def read_part(self) -> Part | None:
        """Return the next part without verifying it, or None after the last."""
        expected_crc32 = next(self._part_crc32s, None)
        if expected_crc32 is None:
            return None
        data = self._source.read(PART_BYTES)
        self._progress(len(data))
        return Part(data, expected_crc32)

    def verify_part(self, part: Part) -> None:
        if zlib.crc32(part.data) != part.expected_crc32:
            raise create_changed_error(self)

    def read(self, size: int = -1) -> bytes:
        if not (part := self.read_part()):
            return b""
        self.verify_part(part)
        return part.data
