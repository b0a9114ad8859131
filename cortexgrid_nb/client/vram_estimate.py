"""The first reservation for `vram_gb="auto"`, before the model's peak has been measured."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from cortexgrid_nb.engine import cache_size
from cortexgrid_nb.errors import DoesNotFit
from cortexgrid_nb.gpu.limits import CONTEXT_MIB
from cortexgrid_nb.placement.fit import count_gpus, explain_refusal
from cortexgrid_nb.placement.snapshot import Node
from cortexgrid_nb.records import ModelRequirements

ACTIVATION_HEADROOM = 1.2
ITEM_SIZES = {"float32": 4, "float16": 2, "bfloat16": 2}
FORMATS = {"safetensors": "safetensors", "gguf": "gguf", "onnx": "onnx", "onnx_data": "onnx", "onnx.data": "onnx"}
FORMATS |= dict.fromkeys(("bin", "pt", "pth", "ckpt"), "pickle")
WEIGHT_FILE = re.compile(rf"(?P<stem>.*?)(?:-\d+-of-\d+)?\.(?P<extension>{'|'.join(map(re.escape, FORMATS))})")


def estimate_weight_bytes(file_sizes: Mapping[str, int]) -> int:
    """A repository often holds one model in several formats and precisions, of which a replica loads one.

    So add up the shards of each variant, take the largest variant of each directory and format, add up the
    directories, which hold the parts of a pipeline, and take the largest format.
    """
    variants: Counter[tuple[str, str, str]] = Counter()
    for path, size in file_sizes.items():
        directory, _, name = path.rpartition("/")
        if match := WEIGHT_FILE.fullmatch(name):
            variants[FORMATS[match["extension"]], directory, match["stem"]] += size
    largest: dict[tuple[str, str], int] = {}
    for (file_format, directory, _), size in variants.items():
        largest[file_format, directory] = max(size, largest.get((file_format, directory), 0))
    totals: Counter[str] = Counter()
    for (file_format, _), size in largest.items():
        totals[file_format] += size
    return max(totals.values(), default=0)


def estimate_vram_gb(tensor_bytes: int) -> float:
    """Return a multiple of 0.25 GiB that covers the tensors, their activations and a CUDA context."""
    return math.ceil((tensor_bytes * ACTIVATION_HEADROOM / 2**30 + CONTEXT_MIB / 1024) * 4) / 4


@dataclass(frozen=True, kw_only=True)
class MemoryEstimate:
    min_vram_gb: float
    preferred_vram_gb: float
    """With a KV cache of the usual size."""
    cpu_ram_gb: float
    """The weights alone, as they load without a GPU."""

    def choose_vram_gb(self, nodes: Sequence[Node], stated: ModelRequirements, *, is_auto: bool) -> float:
        """Return the amount to reserve if `is_auto`, or else 0. Raises DoesNotFit."""
        has_gpu = any(node.gpu_count for node in nodes)
        if is_auto and has_gpu:
            largest_gb = max(node.gpu_memory_mib for node in nodes) * max(count_gpus(stated), 1) // 256 / 4
            vram_gb = max(self.min_vram_gb, min(self.preferred_vram_gb, largest_gb))
            needed = replace(stated, vram_gb=vram_gb)
        elif count_gpus(stated):
            if 0 < stated.vram_gb < self.min_vram_gb:
                raise DoesNotFit(f"the model needs vram_gb={self.min_vram_gb:g}, not {stated.vram_gb:g}; omit it")
            vram_gb, needed = 0, replace(stated, vram_gb=stated.vram_gb or self.min_vram_gb)
        else:
            vram_gb, needed = 0, replace(stated, ram_gb=max(stated.ram_gb, self.cpu_ram_gb))
        if reason := explain_refusal(nodes, needed):
            raise DoesNotFit(f"the model {reason}. Nothing was downloaded; choose a smaller or a quantized model")
        return vram_gb


def estimate_model_memory(
    file_sizes: Mapping[str, int], model_config: Mapping[str, Any], config: Mapping[str, str], *, has_cache: bool
) -> MemoryEstimate:
    """`model_config` is a Hugging Face model's config.json, and `config` is the deploy's."""
    stored_size = ITEM_SIZES.get(model_config.get("dtype") or model_config.get("torch_dtype") or "", 4)
    gpu_size, cpu_size = (ITEM_SIZES.get(config.get("dtype", ""), default) for default in (stored_size, 4))
    value_count = estimate_weight_bytes(file_sizes) // stored_size
    min_bytes = preferred_bytes = weight_bytes = value_count * gpu_size
    if has_cache:
        token_bytes = cache_size.estimate_token_bytes(model_config.get("text_config") or model_config, gpu_size)
        default_bytes = min(cache_size.DEFAULT_GPU_CACHE_TOKENS * token_bytes, max(weight_bytes // 2, 2**30))
        preferred_bytes += int(config.get("max_cache_tokens", 0)) * token_bytes or default_bytes
        min_bytes += cache_size.MIN_CACHE_TOKENS * token_bytes
    min_vram_gb = math.ceil(((min_bytes + cache_size.ACTIVATION_BYTES) / 2**30 + CONTEXT_MIB / 1024) * 4) / 4
    cache_gb = math.ceil((preferred_bytes - weight_bytes) / 2**30 * 4) / 4
    return MemoryEstimate(
        min_vram_gb=min_vram_gb,
        preferred_vram_gb=max(estimate_vram_gb(weight_bytes), min_vram_gb) + cache_gb,
        cpu_ram_gb=round(value_count * cpu_size / 2**30, 2),
    )
