"""The first reservation for `vram_gb="auto"`, before the model's peak has been measured."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Mapping

from cortexgrid_nb.gpu.limits import CONTEXT_MIB

AUTO = "auto"
ACTIVATION_HEADROOM = 1.2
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
