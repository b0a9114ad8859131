"""The NVIDIA driver: NVML for memory, and the CUDA checkpoint API (driver 570 or later) for suspension."""

from __future__ import annotations

import ctypes
import functools
import os
import subprocess
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from .driver import GPU, MIB, GPUError
from .nvml import read_gpus

SELF_TEST_TIMEOUT_S = 60
SELF_TEST_BYTES = 16 * MIB


@functools.cache
def _load_library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call_driver(function_name: str, *arguments: Any) -> None:
    """ctypes releases the GIL, so the process's other threads keep running if the call blocks."""
    try:
        code = getattr(_load_library(), function_name)(*arguments)
    except (OSError, AttributeError) as error:
        raise GPUError(f"the driver has no {function_name}; suspension needs driver 570 or later") from error
    if code:
        error_name = ctypes.c_char_p(b"an unknown error")
        _load_library().cuGetErrorName(code, ctypes.byref(error_name))
        raise GPUError(f"{function_name} returned {code} ({(error_name.value or b'').decode()})")


def has_cuda_context() -> bool:
    """CUDA opens this device file when it initializes. NVML, and importing a framework, do not."""
    descriptors = Path("/proc/self/fd").iterdir()
    return any(os.path.realpath(descriptor).startswith("/dev/nvidia-uvm") for descriptor in descriptors)


class CudaDriver:
    def __init__(self, nvml: ModuleType) -> None:
        """`nvml` is the pynvml module."""
        self._nvml = nvml

    def list_gpus(self) -> list[GPU]:
        return read_gpus(self._nvml)

    def has_context(self) -> bool:
        return has_cuda_context()

    def checkpoint_process(self) -> None:
        _checkpoint_process()

    def restore_process(self) -> None:
        _restore_process()

    def test_checkpoint(self, uuid: str) -> str:
        root = Path(__file__).parents[__name__.count(".")]
        environment = os.environ | {"CUDA_VISIBLE_DEVICES": uuid, "PYTHONPATH": str(root)}
        command = [sys.executable, "-P", "-m", __name__]
        try:
            result = subprocess.run(
                command, env=environment, capture_output=True, text=True, timeout=SELF_TEST_TIMEOUT_S
            )
        except subprocess.TimeoutExpired:
            return f"a test process did not finish its checkpoint and restore in {SELF_TEST_TIMEOUT_S} s"
        if result.returncode:
            return (result.stderr.strip() or f"the test process exited with {result.returncode}").splitlines()[-1]
        return ""


def _checkpoint_process() -> None:
    _call_driver("cuCheckpointProcessLock", os.getpid(), None)
    _call_driver("cuCheckpointProcessCheckpoint", os.getpid(), None)


def _restore_process() -> None:
    _call_driver("cuCheckpointProcessRestore", os.getpid(), None)
    _call_driver("cuCheckpointProcessUnlock", os.getpid(), None)


def _run_self_test() -> None:
    context, pointer, size = ctypes.c_void_p(), ctypes.c_uint64(), ctypes.c_size_t(SELF_TEST_BYTES)
    _call_driver("cuInit", 0)
    _call_driver("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
    _call_driver("cuCtxSetCurrent", context)
    _call_driver("cuMemAlloc_v2", ctypes.byref(pointer), size)
    expected = os.urandom(SELF_TEST_BYTES)
    _call_driver("cuMemcpyHtoD_v2", pointer, expected, size)
    _checkpoint_process()
    _restore_process()
    actual = ctypes.create_string_buffer(SELF_TEST_BYTES)
    _call_driver("cuMemcpyDtoH_v2", actual, pointer, size)
    if actual.raw != expected:
        raise GPUError("GPU memory differed after a checkpoint and restore")


if __name__ == "__main__":
    try:
        _run_self_test()
    except GPUError as self_test_error:
        sys.exit(str(self_test_error))
