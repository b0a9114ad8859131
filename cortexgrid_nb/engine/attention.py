"""Attention over a packed batch on the CPU, one sequence at a time.

transformers' `sdpa` multiplies every query by the keys of every sequence and then masks the result, so its cost grows
with the square of the number of callers.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

NAME = "cortexgrid_per_sequence"


def enable_per_sequence_attention(model: Any) -> None:
    """Do nothing to a model that has a sliding window, or another kind of attention."""
    config = model.config.get_text_config()
    default_type = "sliding_attention" if getattr(config, "sliding_window", None) else "full_attention"
    layer_types = set(getattr(config, "layer_types", None) or [default_type])
    if layer_types == {"full_attention"} and model.config._attn_implementation == "sdpa":
        AttentionInterface.register(NAME, attend_per_sequence)
        model.set_attn_implementation(NAME)


def attend_per_sequence(
    module: Any, query: Any, key: Any, value: Any, attention_mask: Any, scaling: float | None = None, **kwargs: Any
) -> tuple[Any, None]:
    """The inputs are (1, heads, tokens, head size), and the output is (1, tokens, heads, head size)."""
    if kwargs.get("cu_seq_lens_q") is None:  # the forward pass in which transformers measures the cache's shapes
        return _attend_causally(query, key, value, scaling).transpose(1, 2), None
    query_lengths, key_lengths = kwargs["cu_seq_lens_q"].diff().tolist(), kwargs["cu_seq_lens_k"].diff().tolist()
    keys, values = key.split_with_sizes(key_lengths, 2), value.split_with_sizes(key_lengths, 2)
    _, head_count, token_count, head_size = query.shape
    if set(query_lengths) == {1}:
        # The heads that share a key head become its queries, so its keys are read once.
        queries = query.transpose(1, 2).reshape(token_count, 1, key.shape[1], -1, head_size)
        sequences = zip(queries.unbind(), keys, values, strict=True)
        outputs = [scaled_dot_product_attention(*sequence, scale=scaling) for sequence in sequences]
        return torch.cat(outputs).reshape(1, token_count, head_count, -1), None
    sequences = zip(query.split_with_sizes(query_lengths, 2), keys, values, strict=True)
    return torch.cat([_attend_causally(*sequence, scaling).transpose(1, 2) for sequence in sequences], 1), None


def _attend_causally(query: Any, key: Any, value: Any, scale: float | None) -> Any:
    """The queries are those of the last tokens."""
    query_length, key_length = query.shape[2], key.shape[2]
    mask = None
    if 1 < query_length < key_length:
        mask = torch.ones(query_length, key_length, dtype=torch.bool).tril(key_length - query_length)
    is_causal = query_length == key_length
    return scaled_dot_product_attention(query, key, value, mask, is_causal=is_causal, scale=scale, enable_gqa=True)
