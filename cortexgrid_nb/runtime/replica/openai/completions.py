"""`/v1/chat/completions`, and `/v1/completions`, which differs from it in a choice's shape."""

from __future__ import annotations

import itertools
import time
import uuid
from collections.abc import Sequence
from typing import Any

from cortexgrid_nb.protocol.openai_fields import InvalidField, check_number
from cortexgrid_nb.runtime.replica.http.results import to_json
from cortexgrid_nb.runtime.replica.openai.call import Call, encode_event
from cortexgrid_nb.runtime.replica.openai.choice import Choice
from cortexgrid_nb.runtime.replica.openai.generation import MAX_CHOICE_COUNT, serve_generation

MAX_TOP_LOGPROBS = 20


async def serve_chat(call: Call) -> None:
    request = call.parse_body()
    if "prompt" in request and "prompt" not in call.endpoint.arguments.hints:
        raise InvalidField("prompt", "`prompt` is a field of /v1/completions; this route takes `messages`")
    await serve_generation(call, [request], ChatFormat(call.model, request))


async def serve_completions(call: Call) -> None:
    """The method receives each prompt as a user's message, and also as `prompt` if it takes that."""
    request = call.parse_body()
    prompts: Any = [request["prompt"]] if isinstance(request.get("prompt"), str) else request.get("prompt")
    if not (isinstance(prompts, list) and 0 < len(prompts) <= MAX_CHOICE_COUNT and set(map(type, prompts)) == {str}):
        raise InvalidField("prompt", f"`prompt` must be a string, or a list of 1 to {MAX_CHOICE_COUNT} strings")
    if (top_count := request.get("logprobs", False)) is not False:
        check_number("logprobs", top_count, 0, MAX_TOP_LOGPROBS, is_integer=True)
        request |= {"logprobs": True, "top_logprobs": top_count}
    requests = [request | {"prompt": text, "messages": [{"role": "user", "content": text}]} for text in prompts]
    await serve_generation(call, requests, TextFormat(call.model, request))


class ChatFormat:
    ID_PREFIX, OBJECT, CHUNK_OBJECT = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, model: str, request: dict[str, Any]) -> None:
        options = request.get("stream_options")
        self._includes_usage = isinstance(options, dict) and bool(options.get("include_usage"))
        self._head = {
            "id": f"{self.ID_PREFIX}-{uuid.uuid4().hex}",
            "object": self.CHUNK_OBJECT if request.get("stream") else self.OBJECT,
            "created": int(time.time()),
            "model": model,
        }
        self._started_indexes: set[int] = set()

    def encode_delta(self, choice: Choice, delta: dict[str, Any], finish_reason: str | None = None) -> bytes:
        entry = {"index": choice.index, **self._describe_delta(choice, delta), "finish_reason": finish_reason}
        return encode_event(self._head | {"choices": [entry]})

    def encode_stream_end(self, choices: Sequence[Choice], usage: dict[str, Any]) -> bytes:
        events = [self.encode_delta(choice, {}, choice.finish_reason) for choice in choices]
        if self._includes_usage:
            events.append(encode_event(self._head | {"choices": [], "usage": usage}))
        return b"".join(events) + b"data: [DONE]\n\n"

    def encode_stream_error(self, error: dict[str, Any]) -> bytes:
        return encode_event({"error": error})

    def encode_response(self, choices: Sequence[Choice], usage: dict[str, Any]) -> bytes:
        entries = [{"index": c.index, **self._describe_choice(c), "finish_reason": c.finish_reason} for c in choices]
        return to_json(self._head | {"choices": entries, "usage": usage})

    def _describe_delta(self, choice: Choice, delta: dict[str, Any]) -> dict[str, Any]:
        role = {} if choice.index in self._started_indexes else {"role": "assistant"}
        self._started_indexes.add(choice.index)
        logprobs = delta.pop("logprobs", None)
        return {"delta": role | delta, "logprobs": {"content": logprobs} if logprobs else None}

    def _describe_choice(self, choice: Choice) -> dict[str, Any]:
        message: dict[str, Any] = {"role": "assistant", "content": choice.get_text()}
        message |= {key: text for key in ("reasoning_content", "refusal") if (text := choice.get_text(key))}
        if choice.tool_calls:
            message["tool_calls"] = choice.tool_calls
        if choice.tool_calls or "refusal" in message:
            message["content"] = message["content"] or None
        return {"message": message, "logprobs": {"content": choice.logprobs} if choice.logprobs else None}


class TextFormat(ChatFormat):
    ID_PREFIX, OBJECT, CHUNK_OBJECT = "cmpl", "text_completion", "text_completion"

    def _describe_delta(self, choice: Choice, delta: dict[str, Any]) -> dict[str, Any]:
        text = delta.get("content", "") + delta.get("refusal", "")
        return {"text": text, "logprobs": _describe_logprobs(choice, len(delta.get("logprobs", ())))}

    def _describe_choice(self, choice: Choice) -> dict[str, Any]:
        text = choice.get_text() + choice.get_text("refusal")
        return {"text": text, "logprobs": _describe_logprobs(choice, len(choice.logprobs))}


def _describe_logprobs(choice: Choice, token_count: int) -> dict[str, Any] | None:
    """Describe the last `token_count` tokens of `choice`."""
    if not token_count:
        return None
    entries = choice.logprobs[-token_count:]
    offsets = list(itertools.accumulate((len(entry["token"]) for entry in choice.logprobs[:-1]), initial=0))
    return {
        "tokens": [entry["token"] for entry in entries],
        "token_logprobs": [entry["logprob"] for entry in entries],
        "top_logprobs": [{top["token"]: top["logprob"] for top in entry["top_logprobs"]} for entry in entries],
        "text_offset": offsets[-token_count:],
    }
