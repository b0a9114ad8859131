"""Validates the options of one generation, and fills in the model's defaults."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from typing import Any

from cortexgrid_nb.protocol.openai_fields import InvalidField, check_number, check_unused_fields, parse_stop

MAX_TOP_LOGPROBS = 20
FLOAT_RANGES = {
    "temperature": (0, 2),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "frequency_penalty": (-2, 2),
    "presence_penalty": (-2, 2),
    "repetition_penalty": (0.1, 10),
}
INTEGER_RANGES = {
    "max_tokens": (1, sys.maxsize),
    "top_k": (-1, sys.maxsize),
    "top_logprobs": (0, MAX_TOP_LOGPROBS),
    "seed": (-(2**63), 2**64 - 1),
}
MODEL_DEFAULTS = ("top_p", "top_k", "min_p", "repetition_penalty")


@dataclass(frozen=True, kw_only=True)
class GenerationOptions:
    stop: list[str]
    logit_bias: dict[int, float]
    logprobs: bool
    tools: list[Any] | None
    template_variables: dict[str, Any]
    prompt: str | None
    max_tokens: int = sys.maxsize
    temperature: float = 0
    top_p: float = 1
    top_k: int = 0
    min_p: float = 0
    seed: int | None = None
    top_logprobs: int = 0
    frequency_penalty: float = 0
    presence_penalty: float = 0
    repetition_penalty: float = 1


def parse_options(options: dict[str, Any], generation_config: Any, vocabulary_size: int) -> GenerationOptions:
    """Raises InvalidField. A None is an omitted option."""
    fields = {name: value for name, value in options.items() if value is not None}
    if "max_completion_tokens" in fields:
        fields["max_tokens"] = fields.pop("max_completion_tokens")
    numbers = {name: value for name in MODEL_DEFAULTS if (value := getattr(generation_config, name, None)) is not None}
    if generation_config.do_sample:
        numbers["temperature"] = 1 if generation_config.temperature is None else generation_config.temperature
    for name, (minimum, maximum) in (FLOAT_RANGES | INTEGER_RANGES).items():
        if name in fields:
            numbers[name] = fields.pop(name)
            check_number(name, numbers[name], minimum, maximum, is_integer=name in INTEGER_RANGES)
    tools, variables = _pop_field(fields, "tools", list), _pop_field(fields, "chat_template_kwargs", dict) or {}
    if effort := fields.pop("reasoning_effort", None):
        variables = {"reasoning_effort": effort, "enable_thinking": effort != "none"} | variables
    fields.pop("parallel_tool_calls", None)  # the route ends the response after the first call
    parsed = GenerationOptions(
        stop=parse_stop(fields.pop("stop", None)),
        logit_bias=_parse_logit_bias(_pop_field(fields, "logit_bias", dict) or {}, vocabulary_size),
        logprobs=bool(_pop_field(fields, "logprobs", bool) or numbers.get("top_logprobs")),
        tools=tools if tools and fields.get("tool_choice") != "none" else None,
        template_variables=variables,
        prompt=_pop_field(fields, "prompt", str),
        **numbers,
    )
    check_unused_fields(fields)
    return parsed


def _pop_field(fields: dict[str, Any], name: str, expected_type: type) -> Any:
    if not isinstance(value := fields.pop(name, None), expected_type | None):
        raise InvalidField(name, f"`{name}` must be a {expected_type.__name__}, not {value!r:.100}")
    return value


def _parse_logit_bias(biases: dict[Any, Any], vocabulary_size: int) -> dict[int, float]:
    for token_id, bias in biases.items():
        if not (str(token_id).isdecimal() and len(str(token_id)) < 10 and int(token_id) < vocabulary_size):
            raise InvalidField(
                "logit_bias", f"`logit_bias` takes token ids below {vocabulary_size}, not {token_id!r:.20}"
            )
        check_number("logit_bias", bias, -100, 100)
    return {int(token_id): bias for token_id, bias in biases.items()}
