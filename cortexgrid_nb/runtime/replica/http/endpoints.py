"""A served instance as an ASGI application, with one endpoint for each public method."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import parse_qs

from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from cortexgrid_nb.bundle.interface import find_openai_methods, list_endpoint_names
from cortexgrid_nb.protocol import codec
from cortexgrid_nb.protocol.schemas import ERROR_KEY, HANDLED_HEADER, MAP_SIZE_HEADER
from cortexgrid_nb.runtime import asgi
from cortexgrid_nb.runtime.http_error import HTTPError
from cortexgrid_nb.runtime.replica.http.endpoint import Endpoint
from cortexgrid_nb.runtime.replica.http.failures import report_exception
from cortexgrid_nb.runtime.replica.http.map_calls import BATCHES_PER_REQUEST, encode_map_response, run_in_batches
from cortexgrid_nb.runtime.replica.http.openapi import create_openapi_document
from cortexgrid_nb.runtime.replica.http.request_body import FILES_TYPE, MSGPACK_TYPE, read_arguments, read_whole_body
from cortexgrid_nb.runtime.replica.http.results import create_file_response, to_json
from cortexgrid_nb.runtime.replica.http.uploads import UploadConverter
from cortexgrid_nb.runtime.replica.model.threads import ModelThreads
from cortexgrid_nb.runtime.replica.openai import routes as openai_routes
from cortexgrid_nb.runtime.replica.openai.call import Call

MSGPACK_MAP = codec.MAP_MEDIA_TYPE.encode()


class Encoding(NamedTuple):
    """How a response is written: one result, or the frames of a stream."""

    media_type: str
    stream_media_type: str
    encode_result: Callable[[Any], bytes | Response]
    encode_item: Callable[[Any], bytes]
    encode_error: Callable[[Any], bytes]
    end_of_stream: bytes


def _create_json_encoding(encode: Callable[[Any], bytes]) -> Encoding:
    def encode_line(value: Any) -> bytes:
        return encode(value) + b"\n"

    def encode_result(value: Any) -> bytes | Response:
        return create_file_response(value) if isinstance(value, Path) else encode(value)

    return Encoding(
        asgi.JSON, asgi.NDJSON, encode_result, encode_line, lambda error: encode_line({ERROR_KEY: error}), b""
    )


JSON_ENCODINGS = {
    "records": _create_json_encoding(to_json),
    "split": _create_json_encoding(functools.partial(to_json, split_frames=True)),
}
MSGPACK_ENCODING = Encoding(
    codec.MEDIA_TYPE,
    codec.STREAM_MEDIA_TYPE,
    codec.pack_result,
    lambda item: codec.pack_result(("item", item)),
    lambda error: codec.pack(("error", error)),
    codec.pack(("end", None)),
)


class Endpoints:
    """`scope["trusted"]` is true if the caller sent the key, and so may see tracebacks."""

    def __init__(self, instance: Any, cls: type, threads: ModelThreads, title: str) -> None:
        """`cls` is the class of `instance`, or the class that an in-place update is about to give it."""
        self._cls, self._title = cls, title
        methods = {name: inspect.getattr_static(cls, name).__get__(instance, cls) for name in list_endpoint_names(cls)}
        self._endpoints = {f"/{name}": Endpoint(method, threads) for name, method in methods.items()}
        self._openai_endpoints = {path: self._endpoints[f"/{name}"] for path, name in find_openai_methods(cls).items()}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"][len(scope["root_path"]) :].rstrip("/")
        endpoint = self._endpoints.get(path) or self._openai_endpoints.get(path)
        if path == "/openapi.json":
            return await asgi.send_response(send, 200, self._openapi)
        if endpoint is None or scope["type"] != "http":
            paths = ", ".join([*self._endpoints, *self._openai_endpoints])
            hint = openai_routes.format_missing_route_hint(path)
            raise HTTPError(404, f"no endpoint {path or '/'}; the endpoints are {paths}{hint}")
        if not endpoint.arguments.request_parameter:
            asgi.check_method(scope, "POST")
        converter = UploadConverter()
        try:
            if path in self._openai_endpoints:
                body = await read_whole_body(scope, receive)
                await openai_routes.serve_route(path, Call(endpoint, self._title, body, scope, send))
            elif asgi.get_header(scope, b"content-type") == MSGPACK_MAP:
                await _serve_map(endpoint, await read_whole_body(scope, receive), converter, path, scope, send)
            else:
                await _serve_call(endpoint, converter, path, scope, receive, send)
        except ClientDisconnect:
            raise
        except Exception as error:
            raise report_exception(error, path, scope) from None
        finally:
            converter.remove_files()
        return None

    @functools.cached_property
    def _openapi(self) -> bytes:
        callable_endpoints = {path: e for path, e in self._endpoints.items() if not e.arguments.request_parameter}
        return create_openapi_document(callable_endpoints, self._title, self._cls)


async def _serve_call(
    endpoint: Endpoint, converter: UploadConverter, path: str, scope: Scope, receive: Receive, send: Send
) -> None:
    encoding = _select_encoding(scope)
    kwargs = await read_arguments(endpoint.arguments, scope, receive, converter)
    result = await endpoint.handle_call(kwargs, encoding.encode_result, encoding.encode_item, allow_response=True)
    if isinstance(result, bytes):
        await asgi.send_response(send, 200, result, encoding.media_type, *_list_map_headers(endpoint, scope))
    elif isinstance(result, Response):
        result.headers[HANDLED_HEADER] = "1"
        await result(scope, receive, send)
    else:
        await _send_stream(result, encoding, path, scope, send)


async def _serve_map(
    endpoint: Endpoint, body: bytes, converter: UploadConverter, path: str, scope: Scope, send: Send
) -> None:
    """Respond with each call's result, or with its status and error."""
    try:
        bodies = [b"".join([call_body]) for call_body in codec.unpack(body)]  # raises unless each is bytes
    except Exception as error:
        raise HTTPError(422, f"the body is not a list of calls: {error}") from None

    async def submit(call_body: bytes) -> Any:
        return await endpoint.handle_call(endpoint.arguments.from_msgpack(call_body, converter), codec.pack_result)

    outcomes = await run_in_batches(bodies, submit, endpoint.batch_size or 1, return_exceptions=True)
    response = encode_map_response(outcomes, lambda error: report_exception(error, path, scope))
    await asgi.send_response(send, 200, response, codec.MAP_MEDIA_TYPE, *_list_map_headers(endpoint, scope))


def _list_map_headers(endpoint: Endpoint, scope: Scope) -> list[tuple[bytes, bytes]]:
    """`request_timeout` applies to a whole request, so under one a request holds a single batch."""
    size = endpoint.batch_size * (1 if scope.get("request_timeout") else BATCHES_PER_REQUEST)
    return [(MAP_SIZE_HEADER.encode(), b"%d" % size)] if size else []


async def _send_stream(chunks: Any, encoding: Encoding, path: str, scope: Scope, send: Send) -> None:
    """The status is sent before the first item, so an error is the stream's last value."""
    headers = [(b"content-type", encoding.stream_media_type.encode())]
    last_chunk = encoding.end_of_stream

    def encode_error(error: HTTPError) -> bytes:
        return encoding.encode_error(error.error | {"status": error.status})

    scope["encode_stream_error"] = encode_error  # for the server, which enforces `request_timeout`
    async with contextlib.aclosing(chunks):
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        try:
            async for chunk in chunks:
                await send({"type": "http.response.body", "body": chunk, "more_body": True})
                await asyncio.sleep(0)  # lets the loop process a disconnect even if the generator never waits
        except Exception as error:
            last_chunk = encode_error(report_exception(error, path, scope))
    await send({"type": "http.response.body", "body": last_chunk})


def _select_encoding(scope: Scope) -> Encoding:
    if asgi.get_header(scope, b"content-type") in (MSGPACK_TYPE, FILES_TYPE):
        return MSGPACK_ENCODING
    query = scope.get("query_string")
    orient = parse_qs(query.decode("latin-1")).get("orient", ["records"])[-1] if query else "records"
    if orient not in JSON_ENCODINGS:
        raise HTTPError(422, f"orient must be 'records' or 'split', not {orient!r}")
    return JSON_ENCODINGS[orient]
