"""Runs a chat method for a request in the chat route's form, and sends the result in any route's format."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any, Protocol

import pydantic_core

from cortexgrid_nb.protocol import openai
from cortexgrid_nb.protocol.openai_fields import InvalidField, check_number, parse_stop
from cortexgrid_nb.runtime import asgi
from cortexgrid_nb.runtime.http_error import HTTPError
from cortexgrid_nb.runtime.replica.http.failures import report_exception
from cortexgrid_nb.runtime.replica.http.uploads import find_item_hint
from cortexgrid_nb.runtime.replica.openai.call import EVENT_STREAM_HEADERS, Call
from cortexgrid_nb.runtime.replica.openai.choice import Choice, encode_part

MAX_CHOICE_COUNT = 128
ROUTE_FIELDS = ("stream", "stream_options", "n", "max_completion_tokens")
SHARED_FIELDS = ("stop", "parallel_tool_calls", "prompt")
"""The route honours them for a method that does not take them."""


class ResponseFormat(Protocol):
    def encode_delta(self, choice: Choice, delta: dict[str, Any]) -> bytes: ...

    def encode_stream_end(self, choices: Sequence[Choice], usage: dict[str, Any]) -> bytes: ...

    def encode_stream_error(self, error: dict[str, Any]) -> bytes: ...

    def encode_response(self, choices: Sequence[Choice], usage: dict[str, Any]) -> bytes: ...


async def serve_generation(call: Call, requests: Sequence[dict[str, Any]], response_format: ResponseFormat) -> None:
    """`requests` differ only in their prompts. The method runs `n` times for each."""
    request = requests[0]
    choice_count, stop = request.get("n", 1), parse_stop(request.get("stop"))
    check_number("n", choice_count, 1, MAX_CHOICE_COUNT // len(requests), is_integer=True)
    arguments = [_create_arguments(call, each, index) for each in requests for index in range(choice_count)]
    is_parallel = request.get("parallel_tool_calls") is not False
    choices = [Choice(index, stop, allows_parallel_calls=is_parallel) for index in range(len(arguments))]
    is_stream, has_started, send_lock = bool(request.get("stream")), False, asyncio.Lock()

    def encode_error(error: HTTPError) -> bytes:
        return response_format.encode_stream_error(openai.describe_error(error.status, error.error))

    async def send_events(events: bytes, *, more_body: bool = True) -> None:
        """The status waits for the first event, so that an exception before it is an HTTP error."""
        nonlocal has_started
        async with send_lock:
            if not has_started:
                has_started = True
                await call.send({"type": "http.response.start", "status": 200, "headers": EVENT_STREAM_HEADERS})
            await call.send({"type": "http.response.body", "body": events, "more_body": more_body})

    async def send_deltas(choice: Choice, deltas: Iterable[dict[str, Any]]) -> None:
        if events := [response_format.encode_delta(choice, delta) for delta in deltas if delta and is_stream]:
            await send_events(b"".join(events))

    call.scope["encode_stream_error"] = encode_error
    try:
        await _run_concurrently([_run_choice(call, *run, send_deltas) for run in zip(arguments, choices, strict=True)])
        usage = _sum_usage(choices, choice_count)
        call.record_usage(usage["prompt_tokens"], usage["completion_tokens"])
        encode_end = response_format.encode_stream_end if is_stream else response_format.encode_response
        last_chunk = encode_end(choices, usage)
    except Exception as exception:
        if not has_started:
            raise
        last_chunk = encode_error(report_exception(exception, call.endpoint.method.__name__, call.scope))
    await (send_events(last_chunk, more_body=False) if is_stream else asgi.send_response(call.send, 200, last_chunk))


def _create_arguments(call: Call, request: dict[str, Any], choice_index: int) -> dict[str, Any]:
    hints = call.endpoint.arguments.hints
    fields: dict[str, Any] = {**request, "messages": _parse_messages(request.get("messages")), "n": 1}
    if (token_limit := fields.get("max_completion_tokens", fields.get("max_tokens"))) is not None:
        fields["max_completion_tokens"] = token_limit
        if "max_tokens" in hints or "max_completion_tokens" not in hints:
            fields["max_tokens"] = token_limit
    if type(fields.get("seed")) is int:
        fields["seed"] += choice_index
    if "stop" in fields and ("stop" not in hints or find_item_hint(hints["stop"]) is not None):
        fields["stop"] = parse_stop(fields["stop"])
    if fields.get("tool_choice") == "none" and not call.accepts_field("tool_choice"):
        fields.pop("tools", None)
    fields = {name: value for name, value in fields.items() if name not in SHARED_FIELDS or call.accepts_field(name)}
    return call.validate_fields(call.select_fields(fields, ROUTE_FIELDS))


def _parse_messages(messages: Any) -> list[dict[str, Any]]:
    if not (isinstance(messages, list) and messages and all(isinstance(m, dict) and "role" in m for m in messages)):
        raise InvalidField("messages", "`messages` must be a non-empty list of objects that have a `role`")
    return list(map(_join_text_parts, messages))


def _join_text_parts(message: dict[str, Any]) -> dict[str, Any]:
    """Chat templates expect a string where some clients send a list of text parts."""
    parts = message.get("content")
    if isinstance(parts, list) and all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts):
        return message | {"content": "\n".join(part["text"] for part in parts)}
    return message


async def _run_choice(
    call: Call,
    arguments: dict[str, Any],
    choice: Choice,
    send_deltas: Callable[[Choice, Iterable[dict[str, Any]]], Awaitable[None]],
) -> None:
    async def add_parts(lines: bytes) -> None:
        await send_deltas(choice, (choice.add_part(pydantic_core.from_json(line)) for line in lines.splitlines()))

    result = await call.endpoint.handle_call(arguments, encode_part, encode_part)
    if isinstance(result, bytes):
        await add_parts(result)
    else:
        async with contextlib.aclosing(result) as chunks:
            async for chunk in chunks:
                await add_parts(chunk)
                if choice.is_stopped:
                    break
                await asyncio.sleep(0)  # lets the loop process a disconnect even if the generator never waits
    await send_deltas(choice, [choice.finish()])


async def _run_concurrently(runs: list[Any]) -> None:
    """The first exception cancels the other runs, and is raised as it is."""
    if len(runs) == 1:
        await runs[0]
        return
    tasks = list(map(asyncio.create_task, runs))
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


def _sum_usage(choices: Sequence[Choice], choices_per_prompt: int) -> dict[str, Any]:
    """A count that the method does not report is 0."""
    prompt_tokens = sum(choice.usage.get("prompt_tokens", 0) for choice in choices[::choices_per_prompt])
    completion_tokens = sum(choice.usage.get("completion_tokens", 0) for choice in choices)
    counts = {"prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens}
    return counts | {"total_tokens": sum(counts.values())} | (choices[0].usage if len(choices) == 1 else {})
