"""Encodes a call's arguments as the body of its request."""

from __future__ import annotations

import io
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from cortexgrid_nb.errors import InvalidRequest
from cortexgrid_nb.protocol import codec
from cortexgrid_nb.protocol.files import PREFIX_BYTES, FileSpan, Upload
from cortexgrid_nb.records import format_size


class StreamedBody:
    """A call whose files are read while they are sent, and again if the request is repeated."""

    def __init__(self, packed: bytes, spans: list[FileSpan]) -> None:
        self._head, self._spans = len(packed).to_bytes(PREFIX_BYTES) + packed, spans

    def __len__(self) -> int:
        return len(self._head) + sum(span.size for span in self._spans)

    def __iter__(self) -> Iterator[bytes]:
        yield self._head
        try:
            for span in self._spans:
                yield from span.iterate_chunks()
        except (OSError, ValueError) as error:
            raise InvalidRequest(f"a file among the arguments could not be read: {error}") from error


def encode_call(method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bytes:
    """The body includes the contents of the files."""
    return _pack_arguments(method, args, kwargs, None)


def encode_streamed_call(method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bytes | StreamedBody:
    spans: list[FileSpan] = []
    packed = _pack_arguments(method, args, kwargs, spans)
    return StreamedBody(packed, spans) if spans else packed


def _pack_arguments(method: str, args: tuple[Any, ...], kwargs: dict[str, Any], spans: list[FileSpan] | None) -> bytes:
    """Append the files to `spans`. Without it, pack their contents."""
    file_bytes = 0

    def replace_files(value: Any) -> Any:
        nonlocal file_bytes
        if type(value) in (list, tuple) and value and _is_file(value[0]):
            return list(map(replace_files, value))
        if not _is_file(value):
            return value
        if not isinstance(span := (upload := _create_upload(value)).data, FileSpan):
            return upload
        offset, file_bytes = file_bytes, file_bytes + span.size
        if file_bytes > codec.MAX_REQUEST_BYTES:
            limit = format_size(codec.MAX_REQUEST_BYTES)
            raise ValueError(f"with {upload.path or upload.name}, the files exceed {limit}; to send a name, use str()")
        if spans is None:
            return replace(upload, data=upload.read_bytes())
        spans.append(span)
        return replace(upload, data=(offset, span.size))

    try:
        body = codec.pack((list(map(replace_files, args)), {name: replace_files(v) for name, v in kwargs.items()}))
    except (TypeError, ValueError, OSError) as error:
        raise InvalidRequest(f"{method}: {error}") from error
    if len(body) + (file_bytes if spans else 0) > codec.MAX_REQUEST_BYTES:
        raise InvalidRequest(f"{method}: a request may hold at most {format_size(codec.MAX_REQUEST_BYTES)}")
    return body


def _is_file(value: Any) -> bool:
    return isinstance(value, Path | io.IOBase | Upload) or type(value).__module__ == "tempfile"


def _create_upload(file: Any) -> Upload:
    if isinstance(file, Upload):
        return file
    if isinstance(file, Path):
        return Upload(file.name, FileSpan(file, 0, file.stat().st_size) if file.is_file() else None, str(file))
    name = getattr(file, "name", "")
    file_name = os.path.basename(name) if isinstance(name, str) else ""
    if isinstance(file.read(0), bytes) and file.seekable():
        start = file.tell()
        return Upload(file_name, FileSpan(file, start, max(file.seek(0, os.SEEK_END) - start, 0)))
    data = file.read()
    return Upload(file_name, data.encode() if isinstance(data, str) else data)
