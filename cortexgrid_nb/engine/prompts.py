"""Renders OpenAI's messages with a model's chat template."""

from __future__ import annotations

import json
from typing import Any

from cortexgrid_nb.engine.options import GenerationOptions
from cortexgrid_nb.protocol.openai_fields import InvalidField


def render_prompt(tokenizer: Any, messages: Any, options: GenerationOptions) -> str:
    import jinja2

    if not tokenizer.chat_template:
        message = "this model has no chat template; call /v1/completions, or serve its instruction-tuned variant"
        raise InvalidField("messages", message)
    template = tokenizer.get_chat_template(tools=options.tools)
    if options.tools and "tools" not in template:
        raise InvalidField("tools", "this model's chat template does not take `tools`; serve a model that does")
    if reserved_names := options.template_variables.keys() & _list_reserved_names(tokenizer):
        raise InvalidField("chat_template_kwargs", f"`chat_template_kwargs` cannot set `{min(reserved_names)}`")
    try:
        conversation = [_convert_message(message, template) for message in messages]
        return str(
            tokenizer.apply_chat_template(
                conversation, options.tools, add_generation_prompt=True, tokenize=False, **options.template_variables
            )
        )
    except (jinja2.TemplateError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise InvalidField("messages", f"the model's chat template rejected `messages`: {error}") from None


def _list_reserved_names(tokenizer: Any) -> set[str]:
    """A caller may set a template's variables, but not the template or the other arguments."""
    code = tokenizer.apply_chat_template.__code__
    return {"messages", "conversations", *code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]}


def _convert_message(message: dict[str, Any], template: str) -> dict[str, Any]:
    converted = {key: value for key, value in message.items() if value is not None}
    if not isinstance(converted.setdefault("content", ""), str):
        raise InvalidField("messages", "this model takes only text as a message's `content`")
    if converted["role"] == "developer" and "developer" not in template:
        converted["role"] = "system"
    if calls := converted.pop("tool_calls", None):
        converted["tool_calls"] = [call | {"function": _parse_arguments(call["function"])} for call in calls]
    return converted


def _parse_arguments(function: dict[str, Any]) -> dict[str, Any]:
    """OpenAI's clients send the arguments as JSON text, and templates expect a dict."""
    arguments = function.get("arguments") or {}
    return function | {"arguments": json.loads(arguments) if isinstance(arguments, str) else arguments}
