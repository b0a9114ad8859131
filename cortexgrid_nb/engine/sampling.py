"""Chooses a request's tokens with its own options and its own random generator.

The per-request processors of transformers share one generator, so a seed's result would depend on the other requests.
They also sort the whole vocabulary for every request, greedy ones included.
"""

from __future__ import annotations

from collections import Counter
from typing import Any, NamedTuple

import torch

from cortexgrid_nb.engine.options import GenerationOptions

MIN_LOGPROB = -9999.0
MIN_TEMPERATURE = 1e-4
NUCLEUS_CANDIDATE_COUNT = 256
"""Enough for most nuclei, which then need no sort of the whole vocabulary."""


class TokenLogprobs(NamedTuple):
    logprob: float
    alternatives: list[tuple[int, float]]


class Sampler:
    """The backend takes the argmax of each row of scores, after `select_token` has changed it in place."""

    def __init__(self, prompt_ids: list[int], options: GenerationOptions) -> None:
        self.logprobs: list[TokenLogprobs] = []
        """For each token so far, under the model's own distribution. Empty unless they were requested."""
        self.final_token_id: int | None = None
        """Once set, it is the next token, which ends the request."""
        self._options, self._counts = options, Counter[int]()
        self._seen_ids = set(prompt_ids) if options.repetition_penalty != 1 else set()
        self._has_count_penalty = bool(options.frequency_penalty or options.presence_penalty)
        self._is_greedy = options.temperature < MIN_TEMPERATURE
        self._has_adjustments = bool(self._seen_ids or self._has_count_penalty or options.logit_bias)
        self._generator = torch.Generator()
        if options.seed is None:
            self._generator.seed()
        else:
            self._generator.manual_seed(options.seed)

    def select_token(self, scores: Any) -> None:
        options = self._options
        if self.final_token_id is not None:
            scores[self.final_token_id] = torch.inf
        elif options.logprobs or self._has_adjustments or not self._is_greedy:
            logprobs = scores.log_softmax(-1).clamp(min=MIN_LOGPROB) if options.logprobs else None
            self._adjust_scores(scores)
            token_id = int(scores.argmax()) if self._is_greedy else self._sample_token(scores)
            self._counts[token_id] += 1
            if self._seen_ids:
                self._seen_ids.add(token_id)
            if logprobs is not None:
                values, token_ids = logprobs.topk(options.top_logprobs)
                alternatives = list(zip(token_ids.tolist(), values.tolist(), strict=True))
                self.logprobs.append(TokenLogprobs(float(logprobs[token_id]), alternatives))
            scores[token_id] = torch.inf

    def _adjust_scores(self, scores: Any) -> None:
        options = self._options
        if self._seen_ids:
            token_ids, penalty = torch.tensor(list(self._seen_ids), device=scores.device), options.repetition_penalty
            seen = scores[token_ids]
            scores[token_ids] = torch.where(seen < 0, seen * penalty, seen / penalty)
        if self._has_count_penalty and self._counts:
            counts = scores.new_tensor(list(self._counts.values()))
            scores[list(self._counts)] -= counts * options.frequency_penalty + options.presence_penalty
        if options.logit_bias:
            scores[list(options.logit_bias)] += scores.new_tensor(list(options.logit_bias.values()))

    def _sample_token(self, scores: Any) -> int:
        options, token_ids = self._options, None
        if 0 < options.top_k < len(scores):
            scores, token_ids = scores.topk(options.top_k)
        weights = (scores / options.temperature).softmax(-1)
        if options.top_p < 1:
            if token_ids is None:
                top = weights.topk(min(NUCLEUS_CANDIDATE_COUNT, len(weights)))
                weights, token_ids = top if top.values.sum() > options.top_p else weights.sort(descending=True)
            weights = weights[: int((weights.cumsum(-1) < options.top_p).sum()) + 1]
        if options.min_p:
            weights = weights * (weights >= options.min_p * weights.max())
        totals = weights.cumsum(-1)
        threshold = totals[-1] * (1 - float(torch.rand((), generator=self._generator)))
        index = min(int(torch.searchsorted(totals, threshold)), len(totals) - 1)
        return index if token_ids is None else int(token_ids[index])
