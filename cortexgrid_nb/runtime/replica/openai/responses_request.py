"""Translates a request of `/v1/responses` into one of `/v1/chat/completions`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from cortexgrid_nb.protocol.openai_fields import InvalidField, check_unused_fields
from cortexgrid_nb.runtime.replica.openai.call import drop_nulls

ORIGINAL_FIELDS = {
    "messages": "input",
    "max_tokens": "max_output_tokens",
    "max_completion_tokens": "max_output_tokens",
    "response_format": "text.format",
    "reasoning_effort": "reasoning.effort",
}
"""For an error about a translated field, the field that the caller sent."""
STATEFUL_FIELDS = ("previous_response_id", "conversation", "prompt")
UNSUPPORTED_FIELDS = ("background", "truncation", "top_logprobs", "logprobs", "n", "messages")


def translate_request(request: dict[str, Any]) -> dict[str, Any]:
    fields = dict(request)
    for name in STATEFUL_FIELDS:
        if fields.pop(name, None):
            raise InvalidField(name, f"`{name}` needs stored state, and none is kept; send every turn in `input`")
    check_unused_fields({name: fields.pop(name, None) for name in UNSUPPORTED_FIELDS})
    fields.pop("max_tool_calls", None)  # it limits built-in tools only
    for name, translate in TRANSLATORS.items():
        try:
            fields |= drop_nulls(translate(fields.pop(name))) if name in fields else {}
        except (AttributeError, KeyError, TypeError) as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else "a value has the wrong type"
            raise InvalidField(name, f"`{name}` is malformed: {cause}") from None
    if not fields.get("messages"):
        raise InvalidField("input", "`input` must be a string or a non-empty list of items")
    if instructions := fields.pop("instructions", None):
        fields["messages"].insert(0, {"role": "system", "content": instructions})
    return fields


def _translate_input(items: Any) -> dict[str, Any]:
    messages: list[dict[str, Any]] = []
    for item in [{"role": "user", "content": items}] if isinstance(items, str) else items:
        match item.get("type", "message"):
            case "message":
                role = "system" if item["role"] == "developer" else item["role"]
                messages.append({"role": role, "content": _translate_content(item["content"])})
            case "function_call":
                if not messages or messages[-1]["role"] != "assistant":
                    messages.append({"role": "assistant", "content": None})
                function = {"name": item["name"], "arguments": item["arguments"]}
                call = {"id": item["call_id"], "type": "function", "function": function}
                messages[-1].setdefault("tool_calls", []).append(call)
            case "function_call_output":
                content = _translate_content(item["output"])
                messages.append({"role": "tool", "tool_call_id": item["call_id"], "content": content})
            case "reasoning":  # an earlier turn's reasoning is no part of a chat request
                pass
            case item_type:
                raise InvalidField("input", f"`input` has an item of type {item_type!r}, which is not supported")
    return {"messages": messages}


def _translate_content(content: Any) -> Any:
    return content if isinstance(content, str) else list(map(_translate_content_part, content))


def _translate_content_part(part: dict[str, Any]) -> dict[str, Any]:
    if part["type"] in ("input_text", "output_text", "text", "refusal"):
        return {"type": "text", "text": part["refusal" if part["type"] == "refusal" else "text"]}
    if part["type"] == "input_image":
        return {"type": "image_url", "image_url": {"url": part["image_url"]}}
    raise InvalidField("input", f"`input` has content of type {part['type']!r}, which is not supported")


def _nest_fields(value: dict[str, Any]) -> dict[str, Any]:
    """The chat route keeps a typed object's other fields under the name of its type."""
    fields = drop_nulls({name: item for name, item in value.items() if name != "type"})
    return {"type": value["type"]} | ({value["type"]: fields} if fields else {})


def _translate_tools(tools: Any) -> dict[str, Any]:
    if other_types := {tool["type"] for tool in tools} - {"function"}:
        raise InvalidField("tools", f"`tools` may hold only functions, not a tool of type {min(other_types)!r}")
    return {"tools": list(map(_nest_fields, tools)) or None}


def _translate_include(names: Any) -> dict[str, Any]:
    if "message.output_text.logprobs" in names:
        raise InvalidField("include", "`include` cannot request logprobs; use /v1/chat/completions")
    return {}


TRANSLATORS: dict[str, Callable[[Any], dict[str, Any]]] = {
    "input": _translate_input,
    "tools": _translate_tools,
    "include": _translate_include,
    "tool_choice": lambda choice: {"tool_choice": choice if isinstance(choice, str) else _nest_fields(choice)},
    "max_output_tokens": lambda count: {"max_tokens": count},
    "reasoning": lambda reasoning: {"reasoning_effort": reasoning.get("effort")},
    "text": lambda text: {
        "response_format": _nest_fields(text["format"]) if text.get("format") else None,
        "verbosity": text.get("verbosity"),
    },
}
