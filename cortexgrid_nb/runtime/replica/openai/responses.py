"""`/v1/responses`, without stored state."""

from __future__ import annotations

import time
import uuid
from collections.abc import Sequence
from typing import Any, NamedTuple

from cortexgrid_nb.protocol.openai_fields import InvalidField
from cortexgrid_nb.runtime.replica.http.results import to_json
from cortexgrid_nb.runtime.replica.openai.call import Call, encode_event
from cortexgrid_nb.runtime.replica.openai.choice import TEXT_KEYS, Choice
from cortexgrid_nb.runtime.replica.openai.generation import serve_generation
from cortexgrid_nb.runtime.replica.openai.responses_request import ORIGINAL_FIELDS, translate_request

ECHOED_FIELDS: dict[str, Any] = {"tools": [], "tool_choice": "auto", "parallel_tool_calls": True, "metadata": {}}
ECHOED_FIELDS |= dict.fromkeys(("instructions", "max_output_tokens", "temperature", "top_p"))
INCOMPLETE_REASONS = {"length": "max_output_tokens", "content_filter": "content_filter"}


class TextKind(NamedTuple):
    part_type: str
    value_key: str
    part_fields: dict[str, Any]
    event_fields: dict[str, Any]


TEXT_KINDS = {
    "reasoning_content": TextKind("reasoning_text", "text", {}, {}),
    "content": TextKind("output_text", "text", {"annotations": [], "logprobs": []}, {"logprobs": []}),
    "refusal": TextKind("refusal", "refusal", {}, {}),
}


async def serve_responses(call: Call) -> None:
    request = call.parse_body()
    try:
        await serve_generation(call, [translate_request(request)], ResponsesFormat(call.model, request))
    except InvalidField as error:
        if original := ORIGINAL_FIELDS.get(error.param):
            raise InvalidField(original, f"`{original}`: {error.detail}", error.code) from None
        raise


class ResponsesFormat:
    """An output item is identified by a key of `TEXT_KINDS`, or by the index of a tool call."""

    def __init__(self, model: str, request: dict[str, Any]) -> None:
        self._id = uuid.uuid4().hex
        self._head = {"id": f"resp_{self._id}", "object": "response", "created_at": int(time.time()), "model": model}
        self._head |= {name: request.get(name, default) for name, default in ECHOED_FIELDS.items()}
        self._head |= {"store": False, "error": None, "incomplete_details": None, "output": []}
        self._item_keys: list[str | int] = []
        self._events: list[bytes] = []
        self._event_count = 0
        if request.get("stream"):
            for event_type in ("created", "in_progress"):
                self._add_event(event_type, response=self._head | {"status": "in_progress"})

    def encode_delta(self, choice: Choice, delta: dict[str, Any]) -> bytes:
        for key, kind in TEXT_KINDS.items():
            if key in delta:
                location = self._open_item(choice, key) | kind.event_fields
                self._add_event(f"{kind.part_type}.delta", **location, delta=delta[key])
        for fragment in delta.get("tool_calls", ()):
            location = self._open_item(choice, fragment["index"])
            self._add_event("function_call_arguments.delta", **location, delta=fragment["function"]["arguments"])
        return self._take_events()

    def encode_stream_end(self, choices: Sequence[Choice], usage: dict[str, Any]) -> bytes:
        if not self._item_keys:
            self._open_item(choices[0], "content")
        response = self._describe_response(choices[0], usage)
        for index, (key, item) in enumerate(zip(self._item_keys, response["output"], strict=True)):
            location = self._locate_item(key)
            if isinstance(key, int):
                self._add_event(
                    "function_call_arguments.done", **location, name=item["name"], arguments=item["arguments"]
                )
            else:
                kind, part = TEXT_KINDS[key], item["content"][0]
                text = {kind.value_key: part[kind.value_key]}
                self._add_event(f"{kind.part_type}.done", **location, **text, **kind.event_fields)
                self._add_event("content_part.done", **location, part=part)
            self._add_event("output_item.done", output_index=index, item=item)
        self._add_event(response["status"], response=response)
        return self._take_events()

    def encode_stream_error(self, error: dict[str, Any]) -> bytes:
        """The SDKs raise for an event that has a top-level `error`."""
        failure = {"status": "failed", "error": {"code": "server_error", "message": error["message"]}}
        self._add_event("failed", response=self._head | failure, error=error)
        return self._take_events()

    def encode_response(self, choices: Sequence[Choice], usage: dict[str, Any]) -> bytes:
        text_keys = [key for key in TEXT_KEYS if choices[0].get_text(key)]
        self._item_keys = [*text_keys, *range(len(choices[0].tool_calls))] or ["content"]
        return to_json(self._describe_response(choices[0], usage))

    def _describe_response(self, choice: Choice, usage: dict[str, Any]) -> dict[str, Any]:
        reason = INCOMPLETE_REASONS.get(choice.finish_reason)
        status = "incomplete" if reason else "completed"
        return self._head | {
            "status": status,
            "incomplete_details": {"reason": reason} if reason else None,
            "output": [self._describe_item(choice, key, status) for key in self._item_keys],
            "usage": {
                "input_tokens": usage["prompt_tokens"],
                "output_tokens": usage["completion_tokens"],
                "total_tokens": usage["total_tokens"],
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens_details": {"reasoning_tokens": 0},
            },
        }

    def _describe_item(self, choice: Choice, key: str | int, status: str) -> dict[str, Any]:
        head = {"id": self._locate_item(key)["item_id"], "status": status}
        if isinstance(key, int):
            call = choice.tool_calls[key]
            return head | {"type": "function_call", "call_id": call["id"], **call["function"]}
        content = [_describe_part(key, choice.get_text(key))]
        if key == "reasoning_content":
            return head | {"type": "reasoning", "summary": [], "content": content}
        return head | {"type": "message", "role": "assistant", "content": content}

    def _locate_item(self, key: str | int) -> dict[str, Any]:
        index = self._item_keys.index(key)
        prefix = "fc" if isinstance(key, int) else "rs" if key == "reasoning_content" else "msg"
        location = {"item_id": f"{prefix}_{self._id}{index}", "output_index": index}
        return location if isinstance(key, int) else location | {"content_index": 0}

    def _open_item(self, choice: Choice, key: str | int) -> dict[str, Any]:
        if key not in self._item_keys:
            self._item_keys.append(key)
            item = self._describe_item(choice, key, "in_progress")
            if isinstance(key, int):
                item["arguments"] = ""
            else:
                item["content"] = []
            self._add_event("output_item.added", output_index=len(self._item_keys) - 1, item=item)
            if isinstance(key, str):
                self._add_event("content_part.added", **self._locate_item(key), part=_describe_part(key, ""))
        return self._locate_item(key)

    def _add_event(self, event_type: str, **fields: Any) -> None:
        event = {"type": f"response.{event_type}", "sequence_number": self._event_count, **fields}
        self._events.append(b"event: response.%b\n%b" % (event_type.encode(), encode_event(event)))
        self._event_count += 1

    def _take_events(self) -> bytes:
        events, self._events = self._events, []
        return b"".join(events)


def _describe_part(key: str, text: str) -> dict[str, Any]:
    kind = TEXT_KINDS[key]
    return {"type": kind.part_type, kind.value_key: text, **kind.part_fields}
