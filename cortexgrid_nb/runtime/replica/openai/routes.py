"""Serves the methods marked `chat` and `embeddings` as OpenAI's routes."""

from __future__ import annotations

import asyncio
import base64
import contextlib
from collections.abc import Mapping
from typing import Any

import pydantic_core
from starlette.types import Scope, Send

from cortexgrid_nb.protocol import openai
from cortexgrid_nb.runtime import asgi
from cortexgrid_nb.runtime.http_error import HTTPError
from cortexgrid_nb.runtime.replica.http.endpoint import Endpoint
from cortexgrid_nb.runtime.replica.http.failures import report_exception
from cortexgrid_nb.runtime.replica.http.results import to_json
from cortexgrid_nb.runtime.replica.openai.chat_completion import ChatCompletion, complete_usage, encode_event

EVENT_STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
TOKEN_LIMIT_FIELDS = ("max_completion_tokens", "max_tokens")


async def serve_chat(endpoint: Endpoint, model: str, body: bytes, scope: Scope, send: Send) -> None:
    request = asgi.parse_json_object(body)
    messages = request.get("messages")
    if not (isinstance(messages, list) and messages and all(isinstance(m, dict) and "role" in m for m in messages)):
        raise HTTPError(400, "`messages` must be a non-empty list of objects that have a `role`", param="messages")
    token_limit = next((request[name] for name in TOKEN_LIMIT_FIELDS if request.get(name) is not None), None)
    request |= dict.fromkeys(TOKEN_LIMIT_FIELDS, token_limit)
    kwargs = _select_arguments(endpoint, request | {"messages": list(map(_join_text_parts, messages))})
    is_stream, options = bool(request.get("stream")), request.get("stream_options")
    include_usage = isinstance(options, dict) and bool(options.get("include_usage"))
    completion = ChatCompletion(model, is_stream=is_stream, include_usage=include_usage)
    has_started = False

    def encode_error(error: HTTPError) -> bytes:
        return encode_event({"error": openai.describe_error(error.status, error.error)})

    scope["encode_stream_error"] = encode_error

    async def send_events(events: bytes, *, more_body: bool) -> None:
        """The status waits for the first event, so that an exception before it is an HTTP error."""
        nonlocal has_started
        if not has_started:
            has_started = True
            await send({"type": "http.response.start", "status": 200, "headers": EVENT_STREAM_HEADERS})
        await send({"type": "http.response.body", "body": events, "more_body": more_body})

    try:
        result = await endpoint.handle_call(kwargs, completion.add_part, completion.add_part)
        if not isinstance(result, bytes):
            async with contextlib.aclosing(result) as chunks:
                async for chunk in chunks:
                    if chunk:
                        await send_events(chunk, more_body=True)
                    await asyncio.sleep(0)  # lets the loop process a disconnect even if the generator never waits
        last_chunk = (result if isinstance(result, bytes) else b"") + completion.encode_end()
    except Exception as exception:
        if not has_started:
            raise
        last_chunk = encode_error(report_exception(exception, openai.CHAT_PATH, scope))
    await (send_events(last_chunk, more_body=False) if is_stream else asgi.send_response(send, 200, last_chunk))


async def serve_embeddings(endpoint: Endpoint, model: str, body: bytes, scope: Scope, send: Send) -> None:
    import numpy

    request = asgi.parse_json_object(body)
    texts, encoding_format = _get_texts(request), request.get("encoding_format") or "float"
    if encoding_format not in ("float", "base64"):
        message = f"encoding_format must be 'float' or 'base64', not {encoding_format!r}"
        raise HTTPError(400, message, param="encoding_format")
    usage: dict[str, Any] = {}

    def encode_vector(vector: Any) -> bytes:
        array = numpy.asarray(vector.detach().float().cpu() if hasattr(vector, "detach") else vector)
        if array.ndim != 1 or array.dtype.kind not in "biuf":
            raise TypeError(f"an embedding must be a vector of numbers; got shape {array.shape}, dtype {array.dtype}")
        return b'"%b"' % base64.b64encode(array.astype("<f4").tobytes()) if is_base64 else to_json(array)

    def encode_vectors(result: Any) -> list[bytes]:
        if isinstance(result, Mapping) and "embeddings" in result:
            usage.update(complete_usage(result["usage"]) if result.get("usage") else {})
            result = result["embeddings"]
        if isinstance(result, str | Mapping) or not hasattr(result, "__len__") or len(result) != len(texts):
            raise ValueError(f"an embeddings method must return one vector for each of its {len(texts)} texts")
        return list(map(encode_vector, result))

    is_base64 = encoding_format == "base64"
    if endpoint.batch_size:
        calls = [_select_arguments(endpoint, request | {"texts": text}) for text in texts]
        ordered = sorted(range(len(texts)), key=lambda index: len(texts[index]))  # similar lengths need less padding
        results = await asyncio.gather(*(endpoint.handle_call(calls[index], encode_vector) for index in ordered))
        vectors = [vector for _, vector in sorted(zip(ordered, results, strict=True))]
    else:
        vectors = await endpoint.handle_call(_select_arguments(endpoint, request | {"texts": texts}), encode_vectors)
    data = b",".join(b'{"object":"embedding","index":%d,"embedding":%b}' % entry for entry in enumerate(vectors))
    head = to_json({"object": "list", "model": model} | ({"usage": usage} if usage else {}))
    await asgi.send_response(send, 200, b'%b,"data":[%b]}' % (head[:-1], data))


def _select_arguments(endpoint: Endpoint, request: dict[str, Any]) -> dict[str, Any]:
    """Validate the fields that the method names. A null field is an omitted one."""
    fields = {name: request[name] for name in endpoint.arguments.hints if request.get(name) is not None}
    try:
        return endpoint.arguments.from_json(pydantic_core.to_json(fields))
    except HTTPError as error:
        problems: Any = error.error.get("detail") or [{"loc": ()}]
        raise HTTPError(400, str(error.error["message"]), param=next(iter(problems[0]["loc"]), None)) from None


def _join_text_parts(message: dict[str, Any]) -> dict[str, Any]:
    """Chat templates expect a string where some clients send a list of text parts."""
    parts = message.get("content")
    if isinstance(parts, list) and all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts):
        return message | {"content": "\n".join(part["text"] for part in parts)}
    return message


def _get_texts(request: dict[str, Any]) -> list[str]:
    value = request.get("input")
    texts = [value] if isinstance(value, str) else value
    if isinstance(texts, list) and texts:
        if all(isinstance(text, str) for text in texts):
            return texts
        if all(isinstance(text, int | list) for text in texts):
            raise HTTPError(
                400,
                "`input` holds token ids, which depend on OpenAI's tokenizer; send text. "
                "In LangChain, use OpenAIEmbeddings(check_embedding_ctx_length=False)",
                param="input",
            )
    raise HTTPError(400, "`input` must be a string or a non-empty list of strings", param="input")


HANDLERS = {openai.CHAT_PATH: serve_chat, openai.EMBEDDINGS_PATH: serve_embeddings}
