"""`cg.ChatEngine`. This module imports torch only when an engine is created."""

from __future__ import annotations

import asyncio
import contextlib
import sys
import threading
from collections.abc import AsyncGenerator
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

from cortexgrid_nb.engine import cache_size
from cortexgrid_nb.engine.options import GenerationOptions, parse_options
from cortexgrid_nb.engine.prompts import render_prompt
from cortexgrid_nb.engine.responses import ResponseSplitter, TextDecoder, find_response_template
from cortexgrid_nb.errors import InvalidRequest
from cortexgrid_nb.gpu.limits import CONTEXT_MIB
from cortexgrid_nb.protocol.openai_fields import InvalidField
from cortexgrid_nb.records import MIB, format_size
from cortexgrid_nb.replica_context import get_replica_context

if TYPE_CHECKING:
    from cortexgrid_nb.engine.continuous_backend import ContinuousBackend
    from cortexgrid_nb.engine.sampling import TokenLogprobs
    from cortexgrid_nb.engine.serial_backend import SerialBackend

MAX_CHARACTERS_PER_TOKEN = 128
DEFAULT_CONTEXT_LENGTH = 2048
"""For a model whose configuration states none."""


class ChatEngine:
    """Continuous batching for a transformers or peft language model.

    `max_cache_tokens` bounds the tokens of all running requests together. On a GPU, so does the model's reservation.
    """

    def __init__(self, model: Any, tokenizer: Any, max_cache_tokens: int | None = None) -> None:
        if not hasattr(model, "generate") or not hasattr(tokenizer, "apply_chat_template"):
            names = f"{type(model).__name__} and {type(tokenizer).__name__}"
            raise InvalidRequest(f"ChatEngine takes a language model of transformers and its tokenizer, not {names}")
        if max_cache_tokens is not None and (type(max_cache_tokens) is not int or max_cache_tokens < 1):
            raise InvalidRequest(f"max_cache_tokens must be a whole number, 1 or more, not {max_cache_tokens!r}")
        self.model, self.tokenizer, self._max_cache_tokens = model, tokenizer, max_cache_tokens
        self._config = model.config.get_text_config().to_dict()
        self._response_template = find_response_template(tokenizer, model.config)
        model_eos = model.generation_config.eos_token_id
        eos_token_ids = [*(model_eos if isinstance(model_eos, list) else [model_eos]), tokenizer.eos_token_id]
        self._eos_token_ids = [token_id for token_id in dict.fromkeys(eos_token_ids) if token_id is not None]
        self._backend: ContinuousBackend | SerialBackend | None = None
        self._backend_lock = threading.Lock()
        if context := get_replica_context():
            context.add_hook("on_stop", self.close)
            if model.device.type != "cpu":  # a suspension would copy the whole cache to host memory
                context.add_hook("on_suspend", self.close)
            # A thread that has run torch keeps an OpenMP team until it ends, and idle teams slow down the busy one.
            with ThreadPoolExecutor(1) as executor:
                executor.submit(self._start_backend).result()

    async def chat(self, messages: list[dict[str, Any]], **options: Any) -> AsyncGenerator[dict[str, Any]]:
        """Yield dicts of `content`, `reasoning_content`, `tool_calls` and `logprobs`, then `finish_reason` and `usage`.

        `options` are the fields of an OpenAI chat request. A `prompt` is continued in place of `messages`.
        """
        from cortexgrid_nb.engine.sampling import Sampler

        parsed = parse_options(options, self.model.generation_config, self._config["vocab_size"])
        backend = self._backend
        if backend is None or not backend.is_running():
            backend = await asyncio.to_thread(self._start_backend)
        token_limit = min(cache_size.get_context_length(self._config) or DEFAULT_CONTEXT_LENGTH, backend.max_tokens)
        prompt_ids, parser = self._encode_prompt(messages, parsed, token_limit)
        is_continuation = parsed.prompt is not None and not self.model.config.is_encoder_decoder
        decoder = TextDecoder(self.tokenizer, prompt_ids if is_continuation else [], skips_special_tokens=not parser)
        sampler, splitter = Sampler(prompt_ids, parsed), ResponseSplitter(parser, parsed.stop)
        max_tokens, token_count, finish_reason = min(parsed.max_tokens, token_limit - len(prompt_ids)), 0, "length"
        async with contextlib.aclosing(backend.generate_tokens(prompt_ids, max_tokens, sampler)) as token_ids:
            async for token_id in token_ids:
                token_count += 1
                if token_id in self._eos_token_ids:
                    finish_reason = "stop"
                    break
                part = splitter.feed(decoder.feed(token_id))
                if parsed.logprobs:
                    part["logprobs"] = [self._describe_logprobs(token_id, sampler.logprobs[token_count - 1])]
                if part:
                    part_usage = {"usage": _describe_usage(prompt_ids, token_count)} if "tool_calls" in part else {}
                    yield part | part_usage  # the route may close the generator after a call
                if splitter.scanner.is_stopped:
                    break
        last_part = splitter.feed(decoder.flush(), is_last=True)
        if splitter.scanner.is_stopped or finish_reason == "stop":
            finish_reason = "tool_calls" if splitter.has_tool_calls else "stop"
        yield last_part | {"finish_reason": finish_reason, "usage": _describe_usage(prompt_ids, token_count)}

    def close(self) -> None:
        """Release the cache, and fail the running requests. The next `chat` allocates it again."""
        with self._backend_lock:
            backend, self._backend = self._backend, None
            if backend:
                backend.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return ChatEngine, (self.model, self.tokenizer, self._max_cache_tokens)

    def _start_backend(self) -> ContinuousBackend | SerialBackend:
        with self._backend_lock:
            if self._backend and not self._backend.is_running():
                self._backend.close()
                self._backend = None
            self._backend = self._backend or self._create_backend()
            return self._backend

    def _create_backend(self) -> ContinuousBackend | SerialBackend:
        import torch

        from cortexgrid_nb.engine.continuous_backend import ContinuousBackend
        from cortexgrid_nb.engine.serial_backend import SerialBackend

        model, peft_config = self.model, getattr(self.model, "active_peft_config", None)
        if model.config.is_encoder_decoder or (peft_config and peft_config.is_prompt_learning):
            return SerialBackend(model, self._eos_token_ids)
        cache_tokens = self._choose_cache_tokens()
        try:
            return ContinuousBackend(
                model.get_base_model() if peft_config else model, self._eos_token_ids, cache_tokens
            )
        except (torch.OutOfMemoryError, MemoryError):
            raise
        except Exception as error:
            print(f"{type(model).__name__} cannot be batched, so requests run in turn: {error}", file=sys.stderr)
            return SerialBackend(model, self._eos_token_ids)

    def _choose_cache_tokens(self) -> int:
        import torch

        device, context = self.model.device, get_replica_context()
        if device.type != "cuda":
            return self._max_cache_tokens or cache_size.DEFAULT_CPU_CACHE_TOKENS
        torch.cuda.empty_cache()
        free_bytes = int(torch.cuda.mem_get_info(device)[0] * 0.9)
        if context and context.reserved_vram_mib:
            unused_bytes = (context.reserved_vram_mib - CONTEXT_MIB) * MIB - torch.cuda.memory_reserved(device)
            free_bytes = min(free_bytes, unused_bytes)
        token_bytes = cache_size.estimate_token_bytes(self._config, self.model.dtype.itemsize)
        desired_tokens = self._max_cache_tokens or cache_size.DEFAULT_GPU_CACHE_TOKENS
        min_tokens = min(desired_tokens, cache_size.MIN_CACHE_TOKENS)
        if (needed_bytes := min_tokens * token_bytes + cache_size.ACTIVATION_BYTES) > free_bytes:
            raise MemoryError(
                f"a cache of {min_tokens} tokens needs {format_size(needed_bytes)} of GPU memory beside the model, "
                f"and {format_size(max(free_bytes, 0))} is left; raise --vram-gb"
            )
        return min(desired_tokens, (free_bytes - cache_size.ACTIVATION_BYTES) // token_bytes)

    def _encode_prompt(self, messages: Any, options: GenerationOptions, token_limit: int) -> tuple[list[int], Any]:
        """Return the prompt's tokens, and the parser of the response if the model has one."""
        is_chat = options.prompt is None
        text = render_prompt(self.tokenizer, messages, options) if options.prompt is None else options.prompt
        field, size = "messages" if is_chat else "prompt", f"{len(text)} characters"
        if len(text) < token_limit * MAX_CHARACTERS_PER_TOKEN:
            if not (token_ids := self.tokenizer.encode(text, add_special_tokens=not is_chat, verbose=False)):
                raise InvalidField(field, f"`{field}` is empty")
            if len(token_ids) < token_limit:
                return token_ids, self._create_parser(text, options) if is_chat else None
            size = f"{len(token_ids)} tokens"
        message = f"this model's maximum context length is {token_limit} tokens, and the prompt has {size}; shorten it"
        raise InvalidField(field, message, "context_length_exceeded")

    def _create_parser(self, prompt: str, options: GenerationOptions) -> Any:
        template = self._response_template
        if options.tools and "tool_calls" not in (template or {}).get("fields", ()):
            message = "transformers has no parser for this model's tool calls; set `tokenizer.response_template`"
            raise InvalidField("tools", message)
        if template is None:
            return None
        if template.get("start_anchor", "") not in prompt:  # a model that was tuned with another chat template
            prompt = "<think>" if prompt.rstrip().endswith("<think>") else ""
        return self.tokenizer.get_response_parser(template, prefix=prompt, tools=options.tools)

    def _describe_logprobs(self, token_id: int, logprobs: TokenLogprobs) -> dict[str, Any]:
        def describe_token(token_id: int, logprob: float) -> dict[str, Any]:
            text = TextDecoder(self.tokenizer, self._eos_token_ids[:1], skips_special_tokens=False)
            token = text.feed(token_id)
            return {"token": token or text.flush(), "logprob": logprob, "bytes": list(token.encode()) or None}

        alternatives = [describe_token(*alternative) for alternative in logprobs.alternatives]
        return describe_token(token_id, logprobs.logprob) | {"top_logprobs": alternatives}


def _describe_usage(prompt_ids: list[int], completion_token_count: int) -> dict[str, int]:
    return {"prompt_tokens": len(prompt_ids), "completion_tokens": completion_token_count}
