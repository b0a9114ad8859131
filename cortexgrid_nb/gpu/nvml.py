"""Reads GPUs and their memory from NVML."""

from __future__ import annotations

import contextlib
import os
from types import ModuleType
from typing import Any

from .driver import GPU, MIB


def read_gpus(nvml: ModuleType) -> list[GPU]:
    """`nvml` is the pynvml module. Return no GPU on a machine without an NVIDIA driver."""
    try:
        nvml.nvmlInit()
    except nvml.NVMLError:
        return []
    try:
        return [_read_gpu(nvml, index) for index in range(nvml.nvmlDeviceGetCount())]
    except nvml.NVMLError:
        return []
    finally:
        nvml.nvmlShutdown()


def _read_gpu(nvml: Any, index: int) -> GPU:
    """A GPU that cannot be read keeps its index, because CUDA_VISIBLE_DEVICES may refer to later ones."""
    uuid, name = f"unreadable-{index}", "unknown"
    try:
        handle = nvml.nvmlDeviceGetHandleByIndex(index)
        uuid, name = nvml.nvmlDeviceGetUUID(handle), nvml.nvmlDeviceGetName(handle)
        if _is_mig_parent(nvml, handle):
            return GPU(uuid=uuid, name=name, total_mib=0, used_mib=0, error="MIG mode is enabled")
        process_mib = _read_process_memory(nvml, handle)
        try:
            memory = nvml.nvmlDeviceGetMemoryInfo(handle, version=nvml.nvmlMemory_v2)
            total_mib, used_mib = memory.total // MIB, memory.used // MIB
            reserved_mib = total_mib - used_mib - memory.free // MIB
        except nvml.NVMLError_NotSupported:  # unified memory: the GPU uses the host's
            total_mib = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // MIB
            used_mib, reserved_mib = sum(process_mib.values()), 0
    except nvml.NVMLError as error:
        return GPU(uuid=uuid, name=name, total_mib=0, used_mib=0, error=f"NVML cannot read it: {error}")
    return GPU(
        uuid=uuid, name=name, total_mib=total_mib, used_mib=used_mib, reserved_mib=reserved_mib, process_mib=process_mib
    )


def _is_mig_parent(nvml: Any, handle: Any) -> bool:
    with contextlib.suppress(nvml.NVMLError_NotSupported):
        return bool(nvml.nvmlDeviceGetMigMode(handle)[0] == nvml.NVML_DEVICE_MIG_ENABLE)
    return False


def _read_process_memory(nvml: Any, handle: Any) -> dict[int, int]:
    with contextlib.suppress(nvml.NVMLError):
        processes = nvml.nvmlDeviceGetComputeRunningProcesses(handle)
        return {process.pid: process.usedGpuMemory // MIB for process in processes if process.usedGpuMemory}
    return {}
