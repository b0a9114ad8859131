"""The GPU package on a real NVIDIA GPU. It needs only torch, nvidia-ml-py and pytest, on Python 3.12 or later:

PYTHONPATH=. python -m pytest -c /dev/null --noconftest tests/gpu
"""

import os
import subprocess
import sys
import textwrap

import pynvml
import pytest

from cortexgrid_nb.gpu.cuda import CudaDriver

DRIVER = CudaDriver(pynvml)
GPUS = [gpu for gpu in DRIVER.list_gpus() if not gpu.error]
PRELUDE = """
import os, pynvml, pytest, torch
from cortexgrid_nb.gpu.cuda import CudaDriver
from cortexgrid_nb.gpu.limits import TorchMemoryLimit
from cortexgrid_nb.gpu.suspension import GPUProcess, InsufficientMemory
uuid, driver = os.environ["CUDA_VISIBLE_DEVICES"], CudaDriver(pynvml)
process = GPUProcess(driver, [uuid])
def get_gpu():
    return next(gpu for gpu in driver.list_gpus() if gpu.uuid == uuid)
"""

pytestmark = pytest.mark.skipif(not GPUS, reason="this machine has no NVIDIA GPU")


def run_in_new_process(body):
    """A checkpoint affects the whole process, and a failed one can leave it blocked."""
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": GPUS[0].uuid, "PYTHONPATH": os.pathsep.join(sys.path)}
    script = PRELUDE + textwrap.dedent(body)
    result = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True, timeout=120
    )
    assert result.returncode == 0, result.stderr


@pytest.fixture(scope="module")
def checkpoint_support():
    if error := DRIVER.test_checkpoint(GPUS[0].uuid):
        pytest.skip(f"this driver cannot checkpoint a process: {error}")


def test_self_test_fails_without_a_gpu():
    assert "cuInit returned 100" in DRIVER.test_checkpoint("GPU-none")


def test_memory_is_measured_only_once_cuda_has_started():
    run_in_new_process("""
        assert (driver.has_context(os.getpid()), process.measure_memory()) == (False, [0])
        process.suspend(), process.resume()
        assert not driver.has_context(os.getpid())
        tensor = torch.ones(2**30, dtype=torch.uint8, device="cuda")
        assert driver.has_context(os.getpid())
        assert 1024 < process.measure_memory()[0] < 2560
    """)


def test_suspend_releases_all_memory_and_resume_restores_results(checkpoint_support):
    run_in_new_process("""
        from concurrent.futures import ThreadPoolExecutor
        used_before_mib = get_gpu().used_mib
        model, inputs = torch.nn.Linear(8192, 8192, device="cuda"), torch.randn(4, 8192, device="cuda")
        with torch.no_grad():
            expected = model(inputs).cpu()
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                replayed = model(inputs)
            with ThreadPoolExecutor(1) as pool:  # as in a replica, another thread than the model's
                for _ in range(3):
                    pool.submit(process.suspend).result()
                    assert get_gpu().used_mib <= used_before_mib + 16
                    pool.submit(process.resume).result()
                    graph.replay()
                    assert torch.equal(model(inputs).cpu(), expected)
                    assert torch.allclose(replayed.cpu(), expected, atol=1e-4)
    """)


def test_resume_on_full_gpu_is_refused_and_can_be_repeated(checkpoint_support):
    run_in_new_process("""
        import subprocess, sys
        tensor = torch.ones(2**31, dtype=torch.uint8, device="cuda")
        process.suspend()
        fill = "import torch; t = torch.empty(torch.cuda.mem_get_info()[0] - 2**30, dtype=torch.uint8, device='cuda')"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen([sys.executable, "-c", fill + "; print(flush=True); input()"], **pipes) as other:
            other.stdout.readline()
            with pytest.raises(InsufficientMemory):
                process.resume()
            other.communicate(b"\\n")
        process.resume()
        assert tensor.min().item() == 1
    """)


def test_torch_limit_applies_lazily_and_follows_changes():
    run_in_new_process("""
        limit = TorchMemoryLimit()
        limit.set_limit([2048])
        assert not driver.has_context(os.getpid())
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(3 * 2**30, dtype=torch.uint8, device="cuda")
        limit.set_limit([4096])
        torch.empty(3 * 2**30, dtype=torch.uint8, device="cuda")
        limit.set_limit([2048])
        assert process.measure_memory()[0] < 2048
    """)


def test_child_process_is_measured_suspended_and_resumed(checkpoint_support):
    run_in_new_process("""
        import subprocess, sys
        code = "import torch; t = torch.ones(2**30, dtype=torch.uint8, device='cuda'); print(flush=True); input()"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        used_before_mib = get_gpu().used_mib
        with subprocess.Popen([sys.executable, "-c", code + "; print(int(t.min()))"], **pipes) as child:
            child.stdout.readline()
            process = GPUProcess(driver, [uuid], lambda: [child.pid])
            process.suspend()
            assert get_gpu().used_mib <= used_before_mib + 16
            process.resume()
            assert child.communicate(b"\\n")[0] == b"1\\n"
    """)


def test_device_side_assert_is_found():
    run_in_new_process("""
        table = torch.nn.Embedding(10, 4).cuda()
        assert driver.find_context_error() == ""
        with pytest.raises(RuntimeError):
            table(torch.tensor([99], device="cuda")).tolist()
        assert "ASSERT" in driver.find_context_error()
        os._exit(0)
    """)


def test_cuda_names_its_gpus_as_nvml_does():
    assert DRIVER.list_visible_uuids("0")[0] in [gpu.uuid for gpu in GPUS]
