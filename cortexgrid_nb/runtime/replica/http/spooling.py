"""Receives a body that may hold files into a temporary file, so that memory does not grow with its size."""

from __future__ import annotations

import asyncio
import gzip
import zlib
from typing import IO

from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope

from cortexgrid_nb.protocol.codec import MAX_REQUEST_BYTES
from cortexgrid_nb.protocol.files import CHUNK_BYTES, FileSpan
from cortexgrid_nb.records import MIB, format_size
from cortexgrid_nb.runtime import asgi
from cortexgrid_nb.runtime.http_error import HTTPError
from cortexgrid_nb.runtime.replica.http.uploads import UploadConverter

MAX_MEMORY_BYTES = MIB


async def spool_body(scope: Scope, receive: Receive, converter: UploadConverter) -> IO[bytes]:
    """Return the decompressed body, which lasts until `converter.remove_files()`."""
    is_gzip = asgi.get_header(scope, b"content-encoding").strip().lower() in (b"gzip", b"x-gzip")
    if not is_gzip:
        await asgi.decompress_body(scope, b"")  # refuses an unknown encoding
    spool, declared_size = converter.create_spool(MAX_MEMORY_BYTES), int(asgi.get_header(scope, b"content-length") or 0)
    _check_size(declared_size)
    try:
        if 0 < declared_size <= MAX_MEMORY_BYTES:
            spool.write(await asgi.read_body(scope, receive))  # which keeps it, in case the call must be forwarded
        else:
            await _receive_into(spool, receive)
        if is_gzip:
            compressed, spool = spool, converter.create_spool(MAX_MEMORY_BYTES)
            await asyncio.to_thread(_decompress_into, spool, compressed)
    except OSError as error:
        raise HTTPError(507, f"the replica's node could not store the upload: {error.strerror}") from None
    return spool


def get_span(body: IO[bytes], start: int = 0) -> FileSpan:
    """Return the part of `body` from `start` to its end."""
    return FileSpan(body, start, max(body.seek(0, 2) - start, 0))


async def _receive_into(spool: IO[bytes], receive: Receive) -> None:
    while (message := await receive())["type"] != "http.disconnect":
        spool.write(message.get("body", b""))
        _check_size(spool.tell())
        if not message.get("more_body"):
            return
    raise ClientDisconnect


def _decompress_into(spool: IO[bytes], compressed: IO[bytes]) -> None:
    compressed.seek(0)
    try:
        with gzip.GzipFile(mode="rb", fileobj=compressed) as source:
            while chunk := source.read(CHUNK_BYTES):
                spool.write(chunk)
                _check_size(spool.tell())
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise HTTPError(400, f"the body is not valid gzip: {error}") from None


def _check_size(size: int) -> None:
    if size > MAX_REQUEST_BYTES:
        raise HTTPError(413, f"a request may hold at most {format_size(MAX_REQUEST_BYTES)}; send it in parts")
