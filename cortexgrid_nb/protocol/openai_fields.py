"""Which fields of an OpenAI request a model may ignore. Any other is honoured, or refused by name."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from starlette.exceptions import HTTPException

MAX_STOP_COUNT = 64
METADATA_FIELDS = frozenset(
    {"user", "metadata", "store", "service_tier", "safety_identifier", "prediction", "cache_prompt", "keep_alive"}
    | {"prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"}
)
"""They cannot change a result."""
SAMPLING_FIELDS = frozenset(
    {"temperature", "top_p", "top_k", "min_p", "seed", "frequency_penalty", "presence_penalty", "repetition_penalty"}
    | {"max_tokens", "max_completion_tokens", "reasoning_effort", "verbosity"}
)
"""Clients send them unasked, so a method need not take them."""
NEUTRAL_VALUES: dict[str, tuple[Any, ...]] = {
    "best_of": (1,),
    "echo": (False,),
    "background": (False,),
    "function_call": ("auto", "none"),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "modalities": (["text"],),
    "response_format": ({"type": "text"},),
    "tool_choice": ("auto", "none"),
    "truncation": ("disabled",),
}
"""The values that request the default behaviour."""


class InvalidField(HTTPException):
    """A 400 that names the field `param`."""

    def __init__(self, param: str, message: str, code: str | None = None) -> None:
        super().__init__(400, message)
        self.param, self.code = param, code


def check_unused_fields(fields: Mapping[str, Any], hint: str = "") -> None:
    """Raise InvalidField if one of `fields`, which nothing reads, could change the result. `hint` may use `{name}`."""
    for name in sorted(fields, key=lambda name: name not in NEUTRAL_VALUES):
        is_neutral = fields[name] in (None, "", [], {}, *NEUTRAL_VALUES.get(name, ()))
        if not is_neutral and name not in METADATA_FIELDS and name not in SAMPLING_FIELDS:
            message = f"this model does not support `{name}`={fields[name]!r:.100}; omit it{hint.format(name=name)}"
            raise InvalidField(name, message, "unsupported_parameter")


def check_number(name: str, value: Any, minimum: float, maximum: float, *, is_integer: bool = False) -> None:
    if type(value) not in ((int,) if is_integer else (int, float)) or not minimum <= value <= maximum:
        kind = "an integer" if is_integer else "a number"
        raise InvalidField(name, f"`{name}` must be {kind} from {minimum} to {maximum}, not {value!r:.100}")


def parse_stop(stop: Any) -> list[str]:
    sequences = [stop] if isinstance(stop, str) else [] if stop is None else stop
    is_valid = isinstance(sequences, list | tuple) and all(isinstance(sequence, str) for sequence in sequences)
    if not is_valid or len(sequences) > MAX_STOP_COUNT:
        raise InvalidField("stop", f"`stop` must be a string, or a list of at most {MAX_STOP_COUNT} strings")
    return [sequence for sequence in sequences if sequence]


class StopScanner:
    """Ends a stream of text before its first stop sequence, wherever the chunks are split."""

    def __init__(self, sequences: list[str]) -> None:
        self.is_stopped = False
        self._sequences, self._buffer = sequences, ""

    def feed(self, chunk: str) -> str:
        """Return the text that can no longer be part of a stop sequence."""
        if self.is_stopped:
            return ""
        text, self._buffer = self._buffer + chunk, ""
        if matches := [(start + len(s), start) for s in self._sequences if (start := text.find(s)) >= 0]:
            self.is_stopped = True
            return text[: min(matches)[1]]
        for start in range(max(len(text) - max(map(len, self._sequences), default=0) + 1, 0), len(text)):
            if any(sequence.startswith(text[start:]) for sequence in self._sequences):
                text, self._buffer = text[:start], text[start:]
                break
        return text

    def flush(self) -> str:
        text, self._buffer = self._buffer, ""
        return text
