"""Parses a multipart form without loading its files. Starlette's parser needs a package that a node may lack."""

from __future__ import annotations

import email.parser
import email.policy
import io
import itertools
from collections.abc import Iterator
from typing import IO

from cortexgrid_nb.protocol.files import CHUNK_BYTES, FileSpan, Upload
from cortexgrid_nb.runtime.http_error import HTTPError

MAX_FORM_PARTS = 10_000
MAX_PART_HEADER_BYTES = 16_384


def parse_form(body: bytes | IO[bytes], content_type: bytes) -> Iterator[tuple[str, str | Upload]]:
    """Yield each field. If `body` is a file, the data of an Upload is a span of it."""
    parser = email.parser.HeaderParser(policy=email.policy.compat32)
    boundary = parser.parsestr(f"Content-Type: {content_type.decode('latin-1')}").get_boundary()
    if not boundary:
        raise HTTPError(400, "the Content-Type of the multipart form has no boundary")
    file, delimiter = io.BytesIO(body) if isinstance(body, bytes) else body, b"\r\n--" + boundary.encode("latin-1")
    offsets = list(itertools.islice(_find_delimiters(file, delimiter), MAX_FORM_PARTS + 1))
    if not offsets or _read_at(file, offsets[-1] + len(delimiter), 2) != b"--":
        raise HTTPError(400, f"the multipart form is incomplete, or has more than {MAX_FORM_PARTS} parts")
    for offset, end in itertools.pairwise(offsets):
        start = offset + len(delimiter)
        head, separator, _ = _read_at(file, start, min(max(end - start, 0), MAX_PART_HEADER_BYTES)).partition(
            b"\r\n\r\n"
        )
        headers = parser.parsestr(head.decode(errors="replace").lstrip())
        name, file_name = headers.get_param("name", header="content-disposition"), headers.get_filename()
        if not separator or not isinstance(name, str):
            raise HTTPError(400, "a part of the multipart form has no name")
        start += len(head) + len(separator)
        if file_name is None:
            yield name, _decode_field(_read_at(file, start, end - start))
        elif file_name or start < end:  # a browser sends neither for a file input that was left empty
            yield (
                name,
                Upload(file_name, body[start:end] if isinstance(body, bytes) else FileSpan(file, start, end - start)),
            )


def _find_delimiters(file: IO[bytes], delimiter: bytes) -> Iterator[int]:
    """The first one has no line break before it, so its offset is -2."""
    file.seek(0)
    window, window_offset = b"\r\n", -2
    while chunk := file.read(CHUNK_BYTES):
        window, searched = window + chunk, 0
        while (index := window.find(delimiter, searched)) >= 0:
            yield window_offset + index
            searched = index + len(delimiter)
        dropped = max(searched, len(window) - len(delimiter) + 1)
        window, window_offset = window[dropped:], window_offset + dropped


def _read_at(file: IO[bytes], offset: int, size: int) -> bytes:
    file.seek(offset)
    return file.read(size)


def _decode_field(data: bytes) -> str | Upload:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return Upload("", data)
