"""Decodes a request's body into an endpoint's arguments, by its content type."""

from __future__ import annotations

import asyncio
import contextlib
import json
import mimetypes
from collections.abc import Iterable
from typing import Any
from urllib.parse import parse_qsl

from starlette.requests import Request
from starlette.types import Message, Scope

from cortexgrid_nb.protocol.codec import Upload
from cortexgrid_nb.runtime import asgi
from cortexgrid_nb.runtime.http_error import HTTPError
from cortexgrid_nb.runtime.replica.http import uploads
from cortexgrid_nb.runtime.replica.http.arguments import Arguments

JSON_TYPE = asgi.JSON.encode()
DEFAULT_TYPES = (b"", b"application/x-www-form-urlencoded", b"text/plain")
"""What curl, requests and fetch send by default, for JSON and for a file alike."""


async def decode_http_body(
    arguments: Arguments, scope: Scope, body: bytes, converter: uploads.UploadConverter
) -> dict[str, Any]:
    """Decode JSON, a multipart form, or one file whose other arguments are in the query string."""
    content_type = asgi.get_header(scope, b"content-type")
    media_type = content_type.partition(b";")[0].strip().lower()
    fields: Iterable[tuple[str, str | Upload]]
    if media_type == b"multipart/form-data":
        fields = uploads.parse_form(body, content_type)
    elif media_type != JSON_TYPE and (names := arguments.file_parameters) and _is_file(body, media_type):
        query = parse_qsl(scope.get("query_string", b"").decode(errors="replace"), keep_blank_values=True)
        if len(names) > 1:
            raise HTTPError(422, f"the body is one file, but the method takes {', '.join(names)}; send a form")
        fields = [(name, text) for name, text in query if name != "orient" or name in arguments.hints]
        fields.append((names[0], Upload(f"upload{_guess_suffix(media_type)}", body)))
    else:
        return arguments.from_json(body)
    return await asyncio.to_thread(lambda: arguments.from_values(_group_fields(fields, arguments.hints), converter))


def bind_request(arguments: Arguments, scope: Scope, body: bytes, converter: uploads.UploadConverter) -> dict[str, Any]:
    """Return the arguments of a method that takes the `Request`. A file parameter beside it receives the body."""

    async def receive_body() -> Message:
        return {"type": "http.request", "body": body}

    values: dict[str, Any] = {name: Upload("upload", body) for name in arguments.file_parameters}
    return arguments.from_values(values | {str(arguments.request_parameter): Request(scope, receive_body)}, converter)


def _is_file(body: bytes, media_type: bytes) -> bool:
    start = body[:1024].lstrip()
    return media_type not in DEFAULT_TYPES or (bool(start) and not start.startswith(b"{"))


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
