"""The memory of a KV cache, from a model's configuration alone. The client's VRAM estimate uses it too."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

DEFAULT_GPU_CACHE_TOKENS = 32_768
DEFAULT_CPU_CACHE_TOKENS = 16_384
MIN_CACHE_TOKENS = 1024
GPU_BATCH_TOKENS = 1024
CPU_BATCH_TOKENS = 512
ACTIVATION_BYTES = 256 * 2**20
"""What a step needs besides the cache: its hidden states and logits."""


def _get_size(config: Mapping[str, Any], *names: str) -> int:
    return next((config[name] for name in names if type(config.get(name)) is int), 0)


def get_context_length(config: Mapping[str, Any]) -> int:
    """Return 0 if `config` states none."""
    return _get_size(config, "max_position_embeddings", "n_positions", "max_seq_len", "seq_length")


def estimate_token_bytes(config: Mapping[str, Any], item_size: int) -> int:
    """Return what one cached token costs: its keys and values, one layer's copy of them, and a column of the mask."""
    head_count = _get_size(config, "num_attention_heads", "n_head", "num_heads") or 1
    head_size = _get_size(config, "head_dim") or _get_size(config, "hidden_size", "n_embd", "d_model") // head_count
    kv_head_count = _get_size(config, "num_key_value_heads") or head_count
    layer_count = _get_size(config, "num_hidden_layers", "n_layer", "num_layers")
    return (2 * head_size * (kv_head_count * (layer_count + 1) + head_count) + 2 * GPU_BATCH_TOKENS) * item_size
