"""The NVIDIA driver: NVML for memory, and the CUDA checkpoint API (driver 570 or later) for suspension."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import subprocess
import sys
import uuid as uuid_module
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from .driver import GPU, MIB, GPUError
from .nvml import read_gpus

HELPER_TIMEOUT_S = 60
SELF_TEST_MIB = 16
LOCK_TIMEOUT_MS = 10_000
NOT_INITIALIZED = 3
CONTEXT_DEVICES = ("/dev/nvidia-uvm", "/dev/dxg")
"""CUDA opens the first when it initializes, which NVML and importing a framework do not. WSL2 has only the second."""


class DriverError(GPUError):
    def __init__(self, function_name: str, code: int) -> None:
        error_name, self.code = ctypes.c_char_p(b"an unknown error"), code
        _load_library().cuGetErrorName(code, ctypes.byref(error_name))
        super().__init__(f"{function_name} returned {code} ({(error_name.value or b'').decode()})")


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
        raise DriverError(function_name, code)


def has_cuda_context(pid: int) -> bool:
    with contextlib.suppress(OSError):
        descriptors = Path(f"/proc/{pid}/fd").iterdir()
        return any(os.path.realpath(descriptor).startswith(CONTEXT_DEVICES) for descriptor in descriptors)
    return False


class CudaDriver:
    def __init__(self, nvml: ModuleType) -> None:
        """`nvml` is the pynvml module."""
        self._nvml = nvml

    def list_gpus(self) -> list[GPU]:
        return read_gpus(self._nvml)

    def list_visible_uuids(self, visible_devices: str) -> list[str]:
        return _list_visible_uuids(visible_devices)

    def has_context(self, pid: int) -> bool:
        return has_cuda_context(pid)

    def checkpoint_processes(self, pids: Sequence[int]) -> None:
        _checkpoint_processes(pids)

    def restore_processes(self, pids: Sequence[int]) -> None:
        _restore_processes(pids)

    def find_context_error(self) -> str:
        """Only a fatal error of a kernel persists, and every later call returns it."""
        device_count, flags, is_active = ctypes.c_int(), ctypes.c_uint(), ctypes.c_int()
        try:
            _call_driver("cuDeviceGetCount", ctypes.byref(device_count))
            for device in range(device_count.value):
                _call_driver("cuDevicePrimaryCtxGetState", device, ctypes.byref(flags), ctypes.byref(is_active))
                if is_active.value:
                    _enter_context(device)
                    _call_driver("cuCtxSynchronize")
        except DriverError as error:
            return "" if error.code == NOT_INITIALIZED else str(error)
        return ""

    def allocate_test_memory(self, mib: int) -> Callable[[], bool]:
        return _allocate_test_memory(mib)

    def test_checkpoint(self, uuid: str) -> str:
        try:
            _run_helper("test", uuid)
        except GPUError as error:
            return str(error)
        return ""


def _run_helper(command: str, visible_devices: str) -> str:
    """CUDA cannot be shut down in a process, so this runs the module in another."""
    root = Path(__file__).parents[__name__.count(".")]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": visible_devices, "PYTHONPATH": str(root)}
    arguments = [sys.executable, "-P", "-m", __name__, command]
    try:
        result = subprocess.run(arguments, env=environment, capture_output=True, text=True, timeout=HELPER_TIMEOUT_S)
    except subprocess.TimeoutExpired:
        raise GPUError(f"a test process did not finish its CUDA calls in {HELPER_TIMEOUT_S} s") from None
    if result.returncode:
        raise GPUError((result.stderr.strip() or f"the test process exited with {result.returncode}").splitlines()[-1])
    return result.stdout


@functools.cache
def _list_visible_uuids(visible_devices: str) -> list[str]:
    with contextlib.suppress(GPUError):
        return _run_helper("list", visible_devices).split()
    return []


def _checkpoint_processes(pids: Sequence[int]) -> None:
    """All are locked first, since one may wait on the GPU for another."""
    lock_arguments = (ctypes.c_uint * 16)(LOCK_TIMEOUT_MS)  # CUcheckpointLockArgs
    for pid in pids:
        try:
            _call_driver("cuCheckpointProcessLock", pid, lock_arguments)
        except DriverError as error:
            if error.code != NOT_INITIALIZED:
                raise
            _call_driver("cuInit", 0)
            _call_driver("cuCheckpointProcessLock", pid, lock_arguments)
    for pid in pids:
        _call_driver("cuCheckpointProcessCheckpoint", pid, None)


def _restore_processes(pids: Sequence[int]) -> None:
    for function_name in ("cuCheckpointProcessRestore", "cuCheckpointProcessUnlock"):
        for pid in pids:
            _call_driver(function_name, pid, None)


def _enter_context(device: int) -> None:
    _call_driver("cuDevicePrimaryCtxRetain", ctypes.byref(context := ctypes.c_void_p()), device)
    _call_driver("cuCtxSetCurrent", context)


def _allocate_test_memory(mib: int) -> Callable[[], bool]:
    pointer, size, expected = ctypes.c_uint64(), ctypes.c_size_t(mib * MIB), os.urandom(MIB) * mib
    _call_driver("cuInit", 0)
    _enter_context(0)
    _call_driver("cuMemAlloc_v2", ctypes.byref(pointer), size)
    _call_driver("cuMemcpyHtoD_v2", pointer, expected, size)

    def is_intact() -> bool:
        _enter_context(0)
        _call_driver("cuMemcpyDtoH_v2", actual := ctypes.create_string_buffer(size.value), pointer, size)
        return actual.raw == expected

    return is_intact


def _run_self_test() -> None:
    is_intact = _allocate_test_memory(SELF_TEST_MIB)
    _checkpoint_processes([os.getpid()])
    _restore_processes([os.getpid()])
    if not is_intact():
        raise GPUError("GPU memory differed after a checkpoint and restore")


def _print_uuids() -> None:
    _call_driver("cuInit", 0)
    _call_driver("cuDeviceGetCount", ctypes.byref(device_count := ctypes.c_int()))
    for device in range(device_count.value):
        _call_driver("cuDeviceGetUuid_v2", data := ctypes.create_string_buffer(16), device)
        print(f"GPU-{uuid_module.UUID(bytes=data.raw)}")


if __name__ == "__main__":
    try:
        {"test": _run_self_test, "list": _print_uuids}[sys.argv[1]]()
    except GPUError as helper_error:
        sys.exit(str(helper_error))
