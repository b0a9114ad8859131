"""Keeps a framework's allocator within the process's share of its GPUs."""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Sequence
from typing import Any

from .driver import MIB

NO_PREALLOCATION = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "TF_FORCE_GPU_ALLOW_GROWTH": "true"}
"""By default JAX and TensorFlow allocate most of a GPU when they start."""
CONTEXT_MIB = 512
"""The approximate size of a CUDA context, which no framework's allocator counts."""


def get_torch_cuda() -> Any:
    """Return `torch.cuda` if this process has initialized it, otherwise None."""
    cuda: Any = getattr(sys.modules.get("torch"), "cuda", None)
    return cuda if hasattr(cuda, "memory_reserved") and cuda.is_initialized() else None


def get_torch_reserved_mib(device_index: int) -> int:
    cuda = get_torch_cuda()
    return int(cuda.memory_reserved(device_index) // MIB) if cuda else 0


def get_allocator_mib(limit_mib: int) -> int:
    return max(limit_mib - CONTEXT_MIB, limit_mib // 2)


def limit_jax(fraction: float) -> None:
    """JAX reads this when it starts, in this process or in a child. It refuses to see both of its names for it."""
    if "XLA_CLIENT_MEM_FRACTION" not in os.environ:
        os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", f"{min(fraction, 1):.4f}")


def limit_tensorflow(limits_mib: Sequence[int]) -> None:
    """Call it before the model's code, since TensorFlow fixes its devices on first use."""
    config = importlib.import_module("tensorflow").config
    for device, limit_mib in zip(config.list_physical_devices("GPU"), limits_mib, strict=False):
        configuration = config.LogicalDeviceConfiguration(memory_limit=get_allocator_mib(limit_mib))
        config.set_logical_device_configuration(device, [configuration])


class TorchMemoryLimit:
    """A limit for each visible GPU. It takes effect when torch initializes CUDA, which this class never causes."""

    def __init__(self) -> None:
        self._requested_mib: Sequence[int] = ()
        self._applied_mib: Sequence[int] = ()
        self._is_deferred = False

    def set_limit(self, limits_mib: Sequence[int]) -> None:
        self._requested_mib = limits_mib
        cuda: Any = getattr(sys.modules.get("torch"), "cuda", None)
        if get_torch_cuda():
            self._apply_limit()
        elif hasattr(cuda, "_lazy_call") and not self._is_deferred:
            self._is_deferred = True
            cuda._lazy_call(self._apply_limit)

    def _apply_limit(self) -> None:
        limits_mib, cuda = self._requested_mib, sys.modules["torch"].cuda
        if limits_mib == self._applied_mib:
            return
        self._applied_mib = limits_mib
        for index, limit_mib in enumerate(limits_mib[: cuda.device_count()]):
            allocator_bytes = get_allocator_mib(limit_mib) * MIB
            fraction = allocator_bytes / cuda.get_device_properties(index).total_memory
            cuda.set_per_process_memory_fraction(min(fraction, 1.0), index)
            if cuda.memory_reserved(index) > allocator_bytes:
                cuda.empty_cache()
