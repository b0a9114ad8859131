"""Builds one response of `/v1/chat/completions` from what a chat method returns or yields."""

from __future__ import annotations

import json
import time
import uuid
from collections.abc import Mapping
from typing import Any

from cortexgrid_nb.runtime.replica.http.results import to_json

PART_KEYS = ("content", "tool_calls", "finish_reason", "usage", "role")


def encode_event(value: Any) -> bytes:
    return b"data: %b\n\n" % to_json(value)


def complete_usage(usage: Mapping[str, Any]) -> dict[str, Any]:
    return {"total_tokens": usage.get("prompt_tokens", 0) + usage.get("completion_tokens", 0), **usage}


class ChatCompletion:
    def __init__(self, model: str, *, is_stream: bool, include_usage: bool) -> None:
        self._is_stream, self._include_usage = is_stream, include_usage
        kind = "chat.completion.chunk" if is_stream else "chat.completion"
        self._head = {"id": f"chatcmpl-{uuid.uuid4().hex}", "object": kind, "created": int(time.time()), "model": model}
        self._texts: list[str] = []
        self._tool_calls: list[dict[str, Any]] = []
        self._finish_reason: str | None = None
        self._usage: dict[str, Any] | None = None
        self._role = {"role": "assistant"}
        """Empty once a chunk has carried it."""

    def add_part(self, part: Any) -> bytes:
        """Record a text, or a dict of `PART_KEYS`. Return its server-sent event, if it has one."""
        part = {"content": part} if isinstance(part, str) else part
        if not isinstance(part, Mapping) or part.keys() - PART_KEYS or not isinstance(part.get("content") or "", str):
            raise TypeError(
                f"a chat method must return or yield a str, or a dict of {', '.join(PART_KEYS)}; got {part!r:.100}"
            )
        delta: dict[str, Any] = {}
        if text := part.get("content"):
            self._texts.append(text)
            delta["content"] = text
        for call in map(_normalize_tool_call, part.get("tool_calls") or ()):
            delta.setdefault("tool_calls", []).append({"index": len(self._tool_calls), **call})
            self._tool_calls.append(call)
        self._finish_reason = part.get("finish_reason") or self._finish_reason
        self._usage = complete_usage(part["usage"]) if part.get("usage") else self._usage
        return self._encode_chunk(delta, None) if delta and self._is_stream else b""

    def encode_end(self) -> bytes:
        """Return the last events of a stream, or else the whole response."""
        finish_reason = self._finish_reason or ("tool_calls" if self._tool_calls else "stop")
        usage = {"usage": self._usage} if self._usage else {}
        if self._is_stream:
            usage_event = encode_event(self._head | {"choices": []} | usage) if usage and self._include_usage else b""
            return self._encode_chunk({}, finish_reason) + usage_event + b"data: [DONE]\n\n"
        message: dict[str, Any] = {"role": "assistant", "content": "".join(self._texts)}
        if self._tool_calls:
            message |= {"content": message["content"] or None, "tool_calls": self._tool_calls}
        choice = {"index": 0, "message": message, "finish_reason": finish_reason}
        return to_json(self._head | {"choices": [choice]} | usage)

    def _encode_chunk(self, delta: dict[str, Any], finish_reason: str | None) -> bytes:
        choice = {"index": 0, "delta": self._role | delta, "finish_reason": finish_reason}
        self._role = {}
        return encode_event(self._head | {"choices": [choice]})


def _normalize_tool_call(call: Any) -> dict[str, Any]:
    """Accept OpenAI's form, and the `{"name": ..., "arguments": {...}}` that open models generate."""
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or "name" not in function:
        raise TypeError(f"a tool call must be a dict with a `name` and `arguments`; got {call!r:.100}")
    arguments = function.get("arguments", {})
    text = arguments if isinstance(arguments, str) else json.dumps(arguments)
    call_id = call.get("id") or f"call_{uuid.uuid4().hex[:24]}"
    return {"id": call_id, "type": "function", "function": {"name": function["name"], "arguments": text}}
