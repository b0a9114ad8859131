"""One run of a chat method: what it returns or yields, as normalized deltas and as a whole message."""

from __future__ import annotations

import json
import uuid
from collections.abc import Mapping
from typing import Any

from cortexgrid_nb.protocol.openai_fields import StopScanner
from cortexgrid_nb.runtime.replica.http.results import to_json
from cortexgrid_nb.runtime.replica.openai.call import drop_nulls

TEXT_KEYS = ("reasoning_content", "content", "refusal")
PART_KEYS = (*TEXT_KEYS, "tool_calls", "logprobs", "finish_reason", "usage")
IGNORED_KEYS = ("role", "index", "annotations", "parsed")


def encode_part(part: Any) -> bytes:
    """Validate a text, a dict of `PART_KEYS` or an object of OpenAI's SDK. Return it as one line of JSON."""
    if isinstance(part, str):
        return to_json({"content": part}) + b"\n"
    fields = _to_dict(part) or {}
    if "choices" in fields:  # a whole completion, or one of its chunks
        choice: dict[str, Any] = next(iter(fields["choices"]), {})
        logprobs = (choice.get("logprobs") or {}).get("content")
        ending = {"finish_reason": choice.get("finish_reason"), "usage": fields.get("usage"), "logprobs": logprobs}
        fields = (choice.get("delta") or choice.get("message") or {}) | ending
    fields = {key: value for key, value in fields.items() if value not in (None, "", []) and key not in IGNORED_KEYS}
    if "reasoning" in fields:
        fields["reasoning_content"] = fields.pop("reasoning")
    has_texts = all(isinstance(fields.get(key, ""), str) for key in TEXT_KEYS)
    if _to_dict(part) is None or fields.keys() - PART_KEYS or not has_texts:
        raise TypeError(
            f"a chat method must return or yield a str, or a dict of {', '.join(PART_KEYS)}; got {part!r:.100}"
        )
    if "tool_calls" in fields:
        fields["tool_calls"] = list(map(_normalize_tool_call, fields["tool_calls"]))
    return to_json(fields) + b"\n"


def _to_dict(value: Any) -> dict[str, Any] | None:
    if hasattr(value, "model_dump"):
        return dict(value.model_dump(exclude_none=True))
    return drop_nulls(value) if isinstance(value, Mapping) else None


def _normalize_tool_call(value: Any) -> dict[str, Any]:
    """Accept OpenAI's calls and their streamed fragments, and the forms that open models generate."""
    call = _to_dict(value) or {}
    function = _to_dict(call.get("function", call)) or {}
    if "name" not in function and "index" not in call:
        raise TypeError(f"a tool call needs a `name`, or the `index` of the call that it continues; got {value!r:.100}")
    names = [name for name in ("arguments", "parameters", "args", "input") if name in function]
    if not names and (unknown_keys := function.keys() - {"name", "id", "type", "index"}):
        raise TypeError(f"a tool call holds its arguments under `arguments`, not `{min(unknown_keys)}`")
    arguments: Any = function[names[0]] if names else "" if "index" in call else {}
    text = arguments if isinstance(arguments, str) else json.dumps(json.loads(to_json(arguments)))
    return {"index": call.get("index"), "id": call.get("id"), "name": function.get("name"), "arguments": text}


class Choice:
    """A delta has the keys of a chunk's `delta`, and `logprobs`."""

    def __init__(self, index: int, stop: list[str], *, allows_parallel_calls: bool) -> None:
        self.index = index
        self.tool_calls: list[dict[str, Any]] = []
        self.logprobs: list[dict[str, Any]] = []
        self.usage: dict[str, Any] = {}
        self._texts: dict[str, list[str]] = {}
        self._scanner, self._allows_parallel_calls = StopScanner(stop), allows_parallel_calls
        self._call_indexes: dict[int, int] = {}
        """From the index that the method gave a call to its index in `tool_calls`."""
        self._finish_reason: str | None = None
        self._has_extra_call = False

    @property
    def is_stopped(self) -> bool:
        return self._scanner.is_stopped or self._has_extra_call

    @property
    def finish_reason(self) -> str:
        reason = None if self.is_stopped else self._finish_reason
        return reason or ("tool_calls" if self.tool_calls else "stop")

    def get_text(self, key: str = "content") -> str:
        return "".join(self._texts.get(key, ()))

    def add_part(self, part: dict[str, Any]) -> dict[str, Any]:
        """Record a part that `encode_part` has validated, and return its delta, which may be empty."""
        self.usage = part.get("usage", self.usage)
        if self.is_stopped:
            return {}
        self._finish_reason = part.get("finish_reason", self._finish_reason)
        delta = self._add_texts(part | {"content": self._scanner.feed(part.get("content", ""))})
        for call in part.get("tool_calls", ()):
            if not self.is_stopped and (fragment := self._add_tool_call(call)):
                delta.setdefault("tool_calls", []).append(fragment)
        if "logprobs" in part:
            delta["logprobs"] = [{"bytes": None, "top_logprobs": []} | entry for entry in part["logprobs"]]
            self.logprobs += delta["logprobs"]
        return delta

    def finish(self) -> dict[str, Any]:
        """Return the delta of the text that was buffered as the possible start of a stop sequence."""
        return self._add_texts({"content": self._scanner.flush()})

    def _add_texts(self, part: dict[str, Any]) -> dict[str, Any]:
        delta = {key: part[key] for key in TEXT_KEYS if part.get(key)}
        for key, text in delta.items():
            self._texts.setdefault(key, []).append(text)
        return delta

    def _add_tool_call(self, call: dict[str, Any]) -> dict[str, Any] | None:
        index = self._call_indexes.get(call["index"])
        if index is not None and (not call["id"] or call["id"] == self.tool_calls[index]["id"]):
            self.tool_calls[index]["function"]["arguments"] += call["arguments"]
            return {"index": index, "function": {"arguments": call["arguments"]}}
        if not call["name"]:
            raise TypeError(f"the first fragment of tool call {call['index']} has no `name`")
        if self.tool_calls and not self._allows_parallel_calls:
            self._has_extra_call = True
            return None
        if call["index"] is not None:
            self._call_indexes[call["index"]] = len(self.tool_calls)
        head = {"id": call["id"] or f"call_{uuid.uuid4().hex[:24]}", "type": "function"}
        function = {"name": call["name"], "arguments": call["arguments"]}
        self.tool_calls.append(head | {"function": dict(function)})
        return {"index": len(self.tool_calls) - 1, **head, "function": function}
