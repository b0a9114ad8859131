"""Times a suspend and a resume on a real GPU, beside a bare copy of the same bytes from pinned memory.

PYTHONPATH=. python tests/benchmarks/gpu_resume.py GIB
"""

import statistics
import sys
import time

import pynvml
import torch

from cortexgrid_nb.gpu.cuda import CudaDriver
from cortexgrid_nb.gpu.suspension import GPUProcess

TENSOR_BYTES = 64 * 2**20


def measure_seconds(function):
    started_at = time.perf_counter()
    function()
    return time.perf_counter() - started_at


def copy_tensors(sources, targets):
    for source, target in zip(sources, targets, strict=True):
        target.copy_(source, non_blocking=True)
    torch.cuda.synchronize()


if __name__ == "__main__":
    driver, count = CudaDriver(pynvml), int(float(sys.argv[1]) * 2**30 / TENSOR_BYTES)
    tensors = [torch.full((TENSOR_BYTES,), index % 256, dtype=torch.uint8, device="cuda") for index in range(count)]
    process = GPUProcess(driver, [f"GPU-{torch.cuda.get_device_properties(0).uuid}"])
    cycles = [(measure_seconds(process.suspend), measure_seconds(process.resume)) for _ in range(3)]
    assert [int(tensor.max()) for tensor in tensors] == [index % 256 for index in range(count)]
    buffers = [torch.empty(TENSOR_BYTES, dtype=torch.uint8, pin_memory=True) for _ in tensors]
    copy_s = statistics.median(measure_seconds(lambda: copy_tensors(buffers, tensors)) for _ in range(3))
    suspend_s, resume_s = map(statistics.median, zip(*cycles, strict=True))
    print(f"{sys.argv[1]} GiB: suspend {suspend_s:.2f} s, resume {resume_s:.2f} s, pinned copy {copy_s:.3f} s")
