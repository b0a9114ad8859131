"""Decodes a request's body into an endpoint's arguments, by its content type."""

from __future__ import annotations

import asyncio
import contextlib
import json
import mimetypes
from collections.abc import Iterable
from typing import IO, Any
from urllib.parse import parse_qsl

from starlette.requests import Request
from starlette.types import Message, Receive, Scope

from cortexgrid_nb.protocol import codec
from cortexgrid_nb.protocol.files import PREFIX_BYTES, Upload
from cortexgrid_nb.runtime import asgi
from cortexgrid_nb.runtime.http_error import HTTPError
from cortexgrid_nb.runtime.replica.http import uploads
from cortexgrid_nb.runtime.replica.http.arguments import Arguments
from cortexgrid_nb.runtime.replica.http.multipart import parse_form
from cortexgrid_nb.runtime.replica.http.spooling import get_span, spool_body

JSON_TYPE, FORM_TYPE = asgi.JSON.encode(), b"multipart/form-data"
MSGPACK_TYPE, FILES_TYPE = codec.MEDIA_TYPE.encode(), codec.FILES_MEDIA_TYPE.encode()
DEFAULT_TYPES = (b"", b"application/x-www-form-urlencoded", b"text/plain")
"""What curl, requests and fetch send by default, for JSON and for a file alike."""


async def read_arguments(
    arguments: Arguments, scope: Scope, receive: Receive, converter: uploads.UploadConverter
) -> dict[str, Any]:
    """Decode the client's encoding, JSON, a multipart form, or one file whose other arguments are in the query."""
    content_type = asgi.get_header(scope, b"content-type")
    if not arguments.request_parameter:
        if content_type == MSGPACK_TYPE:
            return arguments.from_msgpack(await read_whole_body(scope, receive), converter)
        media_type = _get_media_type(content_type)
        has_files = content_type == FILES_TYPE or media_type == FORM_TYPE
        if media_type == JSON_TYPE or not (has_files or arguments.file_parameters):
            return arguments.from_json(await read_whole_body(scope, receive))
    body = await spool_body(scope, receive, converter)
    decode = _bind_request if arguments.request_parameter else _decode_files
    return await asyncio.to_thread(decode, arguments, scope, body, converter)


async def read_whole_body(scope: Scope, receive: Receive) -> bytes:
    return await asgi.decompress_body(scope, await asgi.read_body(scope, receive))


def _decode_files(
    arguments: Arguments, scope: Scope, body: IO[bytes], converter: uploads.UploadConverter
) -> dict[str, Any]:
    content_type = asgi.get_header(scope, b"content-type")
    media_type = _get_media_type(content_type)
    fields: Iterable[tuple[str, str | Upload]]
    body.seek(0)
    if content_type == FILES_TYPE:
        packed = body.read(min(int.from_bytes(body.read(PREFIX_BYTES)), codec.MAX_REQUEST_BYTES))
        converter.attachments = get_span(body, body.tell())
        return arguments.from_msgpack(packed, converter)
    if media_type == FORM_TYPE:
        fields = parse_form(body, content_type)
    elif _is_file(body.read(1024), media_type):
        query = parse_qsl(scope.get("query_string", b"").decode(errors="replace"), keep_blank_values=True)
        if len(names := arguments.file_parameters) > 1:
            raise HTTPError(422, f"the body is one file, but the method takes {', '.join(names)}; send a form")
        fields = [(name, text) for name, text in query if name != "orient" or name in arguments.hints]
        fields.append((names[0], Upload(f"upload{_guess_suffix(media_type)}", get_span(body))))
    else:
        body.seek(0)
        return arguments.from_json(body.read())
    return arguments.from_values(_group_fields(fields, arguments.hints), converter)


def _bind_request(
    arguments: Arguments, scope: Scope, body: IO[bytes], converter: uploads.UploadConverter
) -> dict[str, Any]:
    """Return the arguments of a method that takes the `Request`. A file parameter beside it receives the body."""
    upload = Upload("upload", get_span(body))
    chunks = upload.iterate_chunks()

    async def receive_chunk() -> Message:
        return {"type": "http.request", "body": (chunk := next(chunks, b"")), "more_body": bool(chunk)}

    values: dict[str, Any] = dict.fromkeys(arguments.file_parameters, upload)
    return arguments.from_values(values | {str(arguments.request_parameter): Request(scope, receive_chunk)}, converter)


def _get_media_type(content_type: bytes) -> bytes:
    return content_type.partition(b";")[0].strip().lower()


def _is_file(start: bytes, media_type: bytes) -> bool:
    return media_type not in DEFAULT_TYPES or start.lstrip()[:1] not in (b"", b"{")


def _guess_suffix(media_type: bytes) -> str:
    known_suffix = mimetypes.guess_extension(media_type.decode("latin-1"), strict=False)
    return "" if media_type in DEFAULT_TYPES else known_suffix or ""


def _group_fields(fields: Iterable[tuple[str, str | Upload]], hints: dict[str, Any]) -> dict[str, Any]:
    """A list parameter takes a repeated field, or one field that holds a JSON list."""
    values: dict[str, Any] = {}
    for name, value in fields:
        hint = hints.get(name, Any)
        if (item_hint := uploads.find_item_hint(hint)) is not None:
            items = _parse_text(value, Any)
            values.setdefault(name, []).extend(items if type(items) is list else [_parse_text(value, item_hint)])
        elif name in values:
            raise HTTPError(422, f"{name} is given more than once, but is not annotated as a list")
        else:
            values[name] = _parse_text(value, hint)
    return values


def _parse_text(value: str | Upload, hint: Any) -> Any:
    """A text field is JSON, unless it is not valid JSON or the annotation takes it as it is."""
    if isinstance(value, str) and not any(_takes_text(option, value) for option in uploads.list_alternatives(hint)):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _takes_text(hint: Any, text: str) -> bool:
    return (isinstance(hint, type) and issubclass(hint, str)) or text in getattr(hint, "__args__", ())
