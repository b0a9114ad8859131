"""The pieces of HTTP that the gateway and the replicas share."""

from __future__ import annotations

import asyncio
import base64
import contextlib
import gzip
import io
import json
import zlib
from collections.abc import AsyncIterator, Iterable
from typing import Any

import pydantic_core
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from cortexgrid_nb.protocol import openai
from cortexgrid_nb.protocol.codec import MAX_REQUEST_BYTES
from cortexgrid_nb.protocol.schemas import ERROR_KEY
from cortexgrid_nb.records import format_size
from cortexgrid_nb.runtime.http_error import HTTPError

JSON = "application/json"
NDJSON = "application/x-ndjson"
CALLER_LEFT = 499
"""The recorded status of a request whose caller left before the response was complete."""


async def send_response(
    send: Send, status: int, body: bytes, media_type: str = JSON, *extra: tuple[bytes, bytes]
) -> None:
    headers = [(b"content-type", media_type.encode()), (b"content-length", b"%d" % len(body)), *extra]
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": body})


async def send_error(scope: Scope, send: Send, error: HTTPError) -> None:
    if scope["type"] == "websocket":
        await send({"type": "websocket.close", "code": 1008 if error.status == 401 else 1013})
        return
    # Basic makes a browser ask for the key, which the documentation page needs to load its schema.
    challenge = "Basic" if scope["path"].endswith("/openapi.json") else "Bearer"
    headers = ({"www-authenticate": challenge} if error.status == 401 else {}) | error.headers
    document: dict[str, Any] = {ERROR_KEY: error.error}
    if openai.is_openai_path(scope["path"]):
        document["error"] = openai.describe_error(error.status, error.error)
        if error.status in (500, 502, 504):  # the call may have run, and OpenAI's clients would repeat it twice
            headers.setdefault("x-should-retry", "false")
    body = b"" if error.status in (204, 304) else json.dumps(document, default=str).encode()
    await send_response(send, error.status, body, JSON, *encode_headers(headers.items()))


def encode_headers(headers: Iterable[tuple[str, str]]) -> list[tuple[bytes, bytes]]:
    return [(name.encode("latin-1"), value.encode("latin-1")) for name, value in headers]


def get_status(error: HTTPError | ClientDisconnect) -> int:
    return error.status if isinstance(error, HTTPError) else CALLER_LEFT


def parse_seconds(header: bytes) -> float:
    """Return 0 for anything but a plain decimal number."""
    return float(header) if header[:20].replace(b".", b"", 1).isdigit() and len(header) < 20 else 0


def get_header(scope: Scope, name: bytes) -> bytes:
    for key, value in scope["headers"]:
        if key == name:
            return bytes(value)
    return b""


def get_presented_key(scope: Scope) -> bytes:
    scheme, _, key = get_header(scope, b"authorization").partition(b" ")
    if scheme.lower() == b"basic" and scope["path"].endswith("/openapi.json") and scope.get("method") == "GET":
        with contextlib.suppress(ValueError):
            return base64.b64decode(key).partition(b":")[2]
    return key.strip() if scheme.lower() == b"bearer" else b""


def create_unauthorized_error(scope: Scope) -> HTTPError:
    hint = "send the model's key as `Authorization: Bearer <key>`; `cortexgrid-nb key NAME` prints it"
    return HTTPError(
        401, f"this key is revoked, has expired, or is not for this model; {hint}" if get_presented_key(scope) else hint
    )


async def iterate_body(scope: Scope, receive: Receive) -> AsyncIterator[bytes]:
    size, declared_size = 0, int(get_header(scope, b"content-length") or 0)
    while max(size, declared_size) <= MAX_REQUEST_BYTES:
        message = await receive()
        if message["type"] == "http.disconnect":
            raise ClientDisconnect
        size += len(chunk := message.get("body", b""))
        yield chunk
        if not message.get("more_body") and size <= MAX_REQUEST_BYTES:
            return
    raise HTTPError(413, f"a request may hold at most {format_size(MAX_REQUEST_BYTES)}; send it in parts")


async def read_body(scope: Scope, receive: Receive) -> bytes:
    return b"".join([chunk async for chunk in iterate_body(scope, receive)])


async def decompress_body(scope: Scope, body: bytes) -> bytes:
    encoding = get_header(scope, b"content-encoding").decode("latin-1").strip().lower()
    if encoding in ("", "identity"):
        return body
    if encoding not in ("gzip", "x-gzip"):
        message = f"Content-Encoding {encoding!r} is not supported; send gzip, or no encoding"
        raise HTTPError(415, message, headers={"accept-encoding": "gzip"})
    try:
        body = await asyncio.to_thread(gzip.GzipFile(fileobj=io.BytesIO(body)).read, MAX_REQUEST_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise HTTPError(400, f"the body is not valid gzip: {error}") from None
    if len(body) > MAX_REQUEST_BYTES:
        raise HTTPError(413, f"a request may hold at most {format_size(MAX_REQUEST_BYTES)} once decompressed")
    return body


def parse_json_object(body: bytes) -> dict[str, Any]:
    try:
        value = pydantic_core.from_json(body)
    except ValueError as error:
        raise HTTPError(400, f"the body is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise HTTPError(400, "the body must be a JSON object")
    return value


def check_method(scope: Scope, method: str) -> None:
    if scope.get("method") != method:
        raise HTTPError(405, f"call {scope['path']} with {method}", headers={"allow": method})


async def complete_lifespan(receive: Receive, send: Send) -> None:
    for _ in ("startup", "shutdown"):
        await send({"type": f"{(await receive())['type']}.complete"})
