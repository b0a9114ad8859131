"""Turns generated tokens into the parts that a chat method yields."""

from __future__ import annotations

import types
from typing import Any

from cortexgrid_nb.protocol.openai_fields import StopScanner

CONTEXT_TOKEN_COUNT = 4
"""A token's text can depend on those before it, as its leading space does."""
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")


def find_response_template(tokenizer: Any, config: Any) -> dict[str, Any] | None:
    """Return the description of the model's reasoning and tool calls that transformers' parser takes."""
    from transformers.cli.serving.utils import get_response_template

    template: dict[str, Any] | None = get_response_template(tokenizer, config)
    chat_template = str(tokenizer.chat_template)
    if (
        template is None
        and "<|im_start|>" in chat_template
        and any(t in chat_template for t in ("<tool_call>", "<think>"))
    ):
        return get_response_template(tokenizer, types.SimpleNamespace(model_type="qwen3"))  # type: ignore[no-any-return]
    return template


class TextDecoder:
    def __init__(self, tokenizer: Any, context_ids: list[int], *, skips_special_tokens: bool) -> None:
        self._tokenizer, self._skips_special_tokens = tokenizer, skips_special_tokens
        self._context_ids = context_ids[-CONTEXT_TOKEN_COUNT:]
        self._pending_ids: list[int] = []

    def feed(self, token_id: int) -> str:
        """Return nothing while the tokens end within a character."""
        self._pending_ids.append(token_id)
        text = self._decode(self._context_ids + self._pending_ids)
        return "" if text.endswith("\ufffd") else self._take_new_text(text)

    def flush(self) -> str:
        return self._take_new_text(self._decode(self._context_ids + self._pending_ids))

    def _take_new_text(self, text: str) -> str:
        if new_text := text[len(self._decode(self._context_ids)) :]:
            self._context_ids, self._pending_ids = self._pending_ids, []
        return new_text

    def _decode(self, token_ids: list[int]) -> str:
        options = {"skip_special_tokens": self._skips_special_tokens, "clean_up_tokenization_spaces": False}
        return str(self._tokenizer.decode(token_ids, **options))


class ResponseSplitter:
    """Separates content, reasoning and tool calls, and ends the content at a stop sequence."""

    def __init__(self, parser: Any, stop: list[str]) -> None:
        """Without `parser`, all text is content."""
        self.scanner, self.has_tool_calls = StopScanner(stop), False
        self._parser = parser
        self._unparsed_text = ""
        """What was fed since the last complete event, such as the start of a tool call."""

    def feed(self, text: str, *, is_last: bool = False) -> dict[str, Any]:
        part: dict[str, Any] = {"content": "" if self._parser else text}
        if self._parser:
            self._unparsed_text += text
            try:
                self._add_events(part, self._parser.feed(text))
                self._add_events(part, self._parser.finalize()[1] if is_last else [])
            except ValueError:  # a tool call that is malformed, or was cut off by `max_tokens`
                part["content"] += self._unparsed_text
                self._parser = None
        part["content"] = self.scanner.feed(part["content"]) + (self.scanner.flush() if is_last else "")
        return {key: value for key, value in part.items() if value}

    def _add_events(self, part: dict[str, Any], events: list[dict[str, Any]]) -> None:
        for event in events:
            key = "reasoning_content" if event["field"] in REASONING_FIELDS else event["field"]
            if event["type"] == "region_chunk" and not event["dirty"] and key in ("content", "reasoning_content"):
                part[key] = part.get(key, "") + event["text"]
                self._unparsed_text = ""
            elif event["type"] == "region_close" and key == "tool_calls":
                calls = event["value"] if isinstance(event["value"], list) else [event["value"]]
                part.setdefault(key, []).extend(map(_check_tool_call, calls))
                self.has_tool_calls, self._unparsed_text = True, ""


def _check_tool_call(call: Any) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError("the tool call has no name")
    return function
