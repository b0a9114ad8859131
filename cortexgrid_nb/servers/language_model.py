"""The class that serves a Hugging Face model for chat and text generation."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

from cortexgrid_nb import serve
from cortexgrid_nb.engine.chat_engine import ChatEngine
from cortexgrid_nb.servers.loading import apply_adapter, find_tokenizer_directory, get_loading_options


class LanguageModel:
    """A language model with continuous batching."""

    def __init__(self, weights: Path, config: dict[str, str]) -> None:
        from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

        options = get_loading_options(config)
        trust = {"trust_remote_code": options["trust_remote_code"]}
        has_encoder = AutoConfig.from_pretrained(weights, **trust).is_encoder_decoder
        model = (AutoModelForSeq2SeqLM if has_encoder else AutoModelForCausalLM).from_pretrained(weights, **options)
        tokenizer = AutoTokenizer.from_pretrained(find_tokenizer_directory(weights), **trust)
        cache_tokens = int(config["max_cache_tokens"]) if "max_cache_tokens" in config else None
        self._engine = ChatEngine(apply_adapter(model, weights), tokenizer, cache_tokens)

    @serve.chat
    async def chat(self, messages: list[dict[str, Any]], **options: Any) -> AsyncIterator[dict[str, Any]]:
        """Stream the response to `messages`. `options` are the fields of an OpenAI chat request."""
        async with contextlib.aclosing(self._engine.chat(messages, **options)) as parts:
            async for part in parts:
                yield part

    async def generate(self, text: str, max_tokens: int = 256, **options: Any) -> str:
        """Return the response to one message or, if the model has no chat template, the continuation of `text`."""
        if not self._engine.tokenizer.chat_template:
            options["prompt"] = text
        parts = self._engine.chat([{"role": "user", "content": text}], max_tokens=max_tokens, **options)
        return "".join([part.get("content", "") async for part in parts])
