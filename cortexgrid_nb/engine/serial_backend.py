"""Generates for one request at a time, for an architecture that continuous batching does not support."""

from __future__ import annotations

import asyncio
import sys
from collections.abc import AsyncGenerator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from transformers import LogitsProcessorList, StoppingCriteriaList

from cortexgrid_nb.engine.sampling import Sampler


class SerialBackend:
    max_tokens = sys.maxsize

    def __init__(self, model: Any, eos_token_ids: list[int]) -> None:
        self._model, self._eos_token_ids = model.eval(), eos_token_ids
        self._executor = ThreadPoolExecutor(1, "generate")

    def is_running(self) -> bool:
        return True

    def close(self) -> None:
        self._executor.shutdown(cancel_futures=True)

    async def generate_tokens(self, prompt_ids: list[int], max_tokens: int, sampler: Sampler) -> AsyncGenerator[int]:
        loop, token_ids, is_closed = asyncio.get_running_loop(), asyncio.Queue[int | None](), False

        def select_token(input_ids: Any, scores: Any) -> Any:
            sampler.select_token(scores[0])
            return scores

        def deliver_token(input_ids: Any, scores: Any, **kwargs: Any) -> Any:
            """A stopping criterion, which sees each new token."""
            loop.call_soon_threadsafe(token_ids.put_nowait, int(input_ids[0, -1]))
            return torch.tensor([is_closed], device=input_ids.device)

        def generate() -> None:
            input_ids = torch.tensor([prompt_ids], device=self._model.device)
            self._model.generate(
                input_ids=input_ids,
                attention_mask=torch.ones_like(input_ids),
                max_new_tokens=max_tokens,
                eos_token_id=self._eos_token_ids or None,
                do_sample=False,
                num_beams=1,
                repetition_penalty=1.0,
                logits_processor=LogitsProcessorList([select_token]),
                stopping_criteria=StoppingCriteriaList([deliver_token]),
            )

        future = loop.run_in_executor(self._executor, generate)
        future.add_done_callback(lambda _: token_ids.put_nowait(None))
        try:
            while (token_id := await token_ids.get()) is not None:
                yield token_id
            await future
        finally:
            is_closed = True
            future.cancel()
