"""Generates tokens for many requests at once, on the continuous batching of transformers."""

from __future__ import annotations

import asyncio
import copy
import threading
import uuid
from collections.abc import AsyncGenerator
from typing import Any

import torch
from transformers import ContinuousBatchingConfig, GenerationConfig, LogitsProcessorList
from transformers.generation.continuous_batching.cb_logits_processors import (
    ContinuousBatchingLogitsProcessor,
    ContinuousBatchingLogitsProcessorList,
)

from cortexgrid_nb.engine import cache_size
from cortexgrid_nb.engine.attention import enable_per_sequence_attention
from cortexgrid_nb.engine.sampling import Sampler

CPU_PAGE_SIZE = 16
"""Requests share the whole pages of a common prefix, so a small page also shares a short system prompt."""
GPU_PAGE_SIZE = 256
"""Flash attention's paged kernel needs a multiple of this."""
MAX_BATCH_REQUESTS = 128


class SamplerProcessor(ContinuousBatchingLogitsProcessor):  # type: ignore[misc]
    """Applies each request's Sampler to its row of scores."""

    ignored_kwargs = ()

    def __init__(self) -> None:
        self.supported_kwargs: dict[str, type] = {}
        self.samplers: dict[str, Sampler] = {}
        self._batch: list[Sampler | None] = []

    def fill_defaults(self, int32_tensor: Any) -> None:
        """It passes no argument through the tensor."""

    def prepare_tensor_args(self, requests_with_new_token: list[Any]) -> Any:
        self._batch = [self.samplers.get(request.state.request_id) for request in requests_with_new_token]
        return torch.zeros(0, dtype=torch.int32)

    def __call__(self, scores: Any, tensor_arg: Any) -> Any:
        for sampler, row in zip(self._batch, scores, strict=False):  # the other rows belong to unfinished prefills
            if sampler:
                sampler.select_token(row)
        return scores


class ContinuousBackend:
    def __init__(self, model: Any, eos_token_ids: list[int], cache_tokens: int) -> None:
        """Allocate the cache and start the generation thread. Raises if the architecture cannot be batched."""
        is_cpu = model.device.type == "cpu"
        page_size = CPU_PAGE_SIZE if is_cpu else GPU_PAGE_SIZE
        config = ContinuousBatchingConfig(
            page_size=page_size,
            num_blocks=max(cache_tokens // page_size, 1),
            max_batch_tokens=cache_size.CPU_BATCH_TOKENS if is_cpu else cache_size.GPU_BATCH_TOKENS,
            max_requests_per_batch=MAX_BATCH_REQUESTS,
            use_cuda_graph=False,  # a Sampler is Python code, which a graph would not run again
            use_async_batching=False,
        )
        self.max_tokens = config.num_blocks * page_size
        self._eos_token_ids, self._processor = eos_token_ids, SamplerProcessor()
        # The manager changes its model's attention and mode, so it gets a copy that shares the tensors.
        model = copy.deepcopy(model, {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())})
        generation_config = GenerationConfig(do_sample=False, eos_token_id=eos_token_ids or -1)
        self._manager = manager = model.init_continuous_batching(generation_config, config)
        manager.logit_processor = ContinuousBatchingLogitsProcessorList(LogitsProcessorList([self._processor]))
        manager.logit_processor.tensors_required = 1
        if is_cpu:
            enable_per_sequence_attention(model)
        manager.warmup()
        # The generation thread inherits the daemon flag and the inference mode of the thread that starts it.
        starter = threading.Thread(target=torch.inference_mode()(manager.start), daemon=True)
        starter.start()
        starter.join()
        manager.add_request([0, 0], max_new_tokens=2)
        while (output := manager.get_result(timeout=0.1)) is None and manager.is_running():
            pass
        if output is None or output.error:
            self.close()
            raise RuntimeError(output.error if output else "the generation thread ended")

    def is_running(self) -> bool:
        return bool(self._manager.is_running())

    def close(self) -> None:
        self._manager.stop(hard_stop=True)

    async def generate_tokens(self, prompt_ids: list[int], max_tokens: int, sampler: Sampler) -> AsyncGenerator[int]:
        manager, request_id, samplers = self._manager, uuid.uuid4().hex, self._processor.samplers
        latest_output: Any = None
        has_output, token_count = asyncio.Event(), 0

        def receive_output(output: Any) -> None:
            """Each output holds all the tokens so far, so a slow reader needs only the latest."""
            nonlocal latest_output
            latest_output = output
            has_output.set()
            if output.is_finished():
                samplers.pop(request_id, None)

        while unread_output := manager.get_result(timeout=0):  # those of requests that were ended early
            if unread_output.is_finished():
                samplers.pop(unread_output.request_id, None)
        samplers[request_id] = sampler
        manager.register_result_handler(request_id, receive_output)
        try:
            if not manager.add_request(prompt_ids, request_id, max_tokens, streaming=True):
                raise RuntimeError("the generation thread has stopped; send the request again")
            while True:
                await has_output.wait()
                has_output.clear()
                if (output := latest_output).error:
                    raise RuntimeError(f"generation failed: {output.error}")
                for token_id in output.generated_tokens[token_count:]:
                    token_count += 1
                    yield token_id
                if output.is_finished():
                    return
        finally:
            if request_id in samplers:
                self._end_request(request_id, has_started=latest_output is not None)

    def _end_request(self, request_id: str, *, has_started: bool) -> None:
        """After the cache has been full, the scheduler admits requests again when one finishes, but not on a cancel."""
        self._manager.output_router.result_handlers.pop(request_id, None)  # its event loop may close now
        if has_started and self._eos_token_ids:
            self._processor.samplers[request_id].final_token_id = self._eos_token_ids[0]
        else:
            self._manager.cancel_request(request_id)
            del self._processor.samplers[request_id]
