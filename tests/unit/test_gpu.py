"""The GPU package against a stand-in for NVML and the simulated driver. `tests/gpu` runs it on hardware."""

import importlib.util
import os
import pickle
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pynvml
import pytest
from support import skip_unless

from cortexgrid_nb import InvalidRequest, ModelRequirements
from cortexgrid_nb.bundle.build import build_bundle
from cortexgrid_nb.client.rollout import Rollout
from cortexgrid_nb.client.serving_options import ServingOptions
from cortexgrid_nb.client.vram_estimate import estimate_vram_gb, estimate_weight_bytes
from cortexgrid_nb.gpu import limits, suspension
from cortexgrid_nb.gpu.cuda import CudaDriver
from cortexgrid_nb.gpu.driver import GPUError
from cortexgrid_nb.gpu.simulated import SimulatedDriver
from cortexgrid_nb.gpu.suspension import GPUProcess, InsufficientMemory
from cortexgrid_nb.local import layout
from cortexgrid_nb.local.environment import create_ray_environment
from cortexgrid_nb.runtime.node import fork_server, host_limits
from cortexgrid_nb.runtime.replica.resources import choose_thread_count

GIB = 2**30


def test_faulty_mig_and_unified_memory_gpus_do_not_break_detection(monkeypatch):
    def fail_for(index, error_code, value):
        def call(handle, **_):
            if handle == index:
                raise pynvml.NVMLError(error_code)
            return value(handle)

        return call

    memory = SimpleNamespace(total=24_564 * 2**20, used=0, free=23_900 * 2**20)
    functions = {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlDeviceGetCount": lambda: 4,
        "nvmlDeviceGetHandleByIndex": fail_for(0, pynvml.NVML_ERROR_GPU_IS_LOST, int),
        "nvmlDeviceGetUUID": lambda handle: f"GPU-{handle}",
        "nvmlDeviceGetName": lambda handle: "GPU",
        "nvmlDeviceGetMigMode": fail_for(2, pynvml.NVML_ERROR_NOT_SUPPORTED, lambda handle: [handle == 1] * 2),
        "nvmlDeviceGetMemoryInfo": fail_for(2, pynvml.NVML_ERROR_NOT_SUPPORTED, lambda handle: memory),
        "nvmlDeviceGetComputeRunningProcesses": fail_for(3, pynvml.NVML_ERROR_NO_PERMISSION, lambda handle: []),
    }
    for name, function in functions.items():
        monkeypatch.setattr(pynvml, name, function)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert [gpu.error for gpu in layout.list_visible_gpus()] == [
        "NVML cannot read it: GPU is lost",
        "MIG mode is enabled",
        "",
        "",
    ]
    host_mib = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2**20
    assert {node.devices: node.gpu_memory_mib for node in layout.detect_nodes()} == {
        ("GPU-2",): host_mib,
        ("GPU-3",): 24_564,
    }
    assert layout.list_visible_gpus()[3].free_mib == 23_900
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    monkeypatch.setattr(CudaDriver, "list_visible_uuids", lambda self, text: {"0,1": ["GPU-3", "GPU-1"]}[text])
    assert [node.devices for node in layout.detect_nodes()] == [("GPU-3",)]


@pytest.fixture
def driver(tmp_path):
    driver = SimulatedDriver(tmp_path)
    driver.create_gpu("GPU-a", 1000)
    driver.allocate_memory("GPU-a", 600)
    return driver


def test_resume_checks_free_memory_first(driver, tmp_path):
    process = GPUProcess(driver, ["GPU-a"])
    process.suspend()
    (other := tmp_path / "GPU-a" / str(os.getppid())).write_text("500")
    with pytest.raises(InsufficientMemory, match="needs 600 MiB on GPU-a, and 500 MiB are free"):
        process.resume()
    other.unlink()
    process.resume()
    assert process.measure_memory() == [600]


def test_checkpoint_that_releases_nothing_is_an_error(driver, monkeypatch):
    monkeypatch.setattr(driver, "checkpoint_processes", lambda pids: None)
    monkeypatch.setattr(suspension, "RELEASE_TIMEOUT_S", 0)
    with pytest.raises(GPUError, match="released 0 of 600 MiB"):
        GPUProcess(driver, ["GPU-a"]).suspend()


@pytest.fixture
def hidden_pids(driver, monkeypatch):
    """As in a container, NVML lists no process."""
    list_gpus = driver.list_gpus
    monkeypatch.setattr(driver, "list_gpus", lambda: [replace(gpu, process_mib={}) for gpu in list_gpus()])


def test_release_that_cannot_be_confirmed_is_an_error(driver, hidden_pids, monkeypatch):
    monkeypatch.setattr(driver, "checkpoint_processes", lambda pids: None)
    monkeypatch.setattr(suspension, "RELEASE_TIMEOUT_S", 0)
    with pytest.raises(GPUError, match="released 0"):
        GPUProcess(driver, ["GPU-a"]).suspend()


def test_resume_of_unlisted_process_needs_what_it_released(driver, hidden_pids, tmp_path):
    process = GPUProcess(driver, ["GPU-a"])
    process.suspend()
    (tmp_path / "GPU-a" / str(os.getppid())).write_text("500")
    with pytest.raises(InsufficientMemory, match="needs 600 MiB"):
        process.resume()


@pytest.mark.parametrize(
    ("cgroups", "files"),
    [
        ("0::/pod/container", {"pod/memory.max": "4096", "pod/container/memory.max": "max"}),
        ("0::/", {"memory.max": "4096"}),
        ("5:cpu:/a\n4:memory:/docker/a", {"memory/memory.limit_in_bytes": "4096"}),
    ],
)
def test_memory_limit_is_that_of_the_cgroup(cgroups, files, tmp_path, monkeypatch):
    for name, text in (files | {"own": cgroups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(host_limits, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(host_limits, "OWN_CGROUPS", tmp_path / "own")
    assert host_limits.read_memory_limit() == 4096


def test_tensorflow_gets_a_limit_for_each_gpu(monkeypatch):
    configured = {}
    config = SimpleNamespace(
        list_physical_devices=lambda kind: [f"{kind}:0", f"{kind}:1"],
        LogicalDeviceConfiguration=lambda memory_limit: memory_limit,
        set_logical_device_configuration=configured.__setitem__,
    )
    monkeypatch.setitem(sys.modules, "tensorflow", SimpleNamespace(config=config))
    limits.limit_tensorflow([4096, 2048])
    assert configured == {"GPU:0": [3584], "GPU:1": [1536]}


@pytest.mark.parametrize(
    ("file_sizes", "expected"),
    [
        ({"model-00001-of-00002.safetensors": 5, "model-00002-of-00002.safetensors": 3, "pytorch_model.bin": 7}, 8),
        ({"m.Q4_K_M.gguf": 4, "m.Q8_0.gguf": 8, "README.md": 99}, 8),
        ({"onnx/model.onnx": 1, "onnx/model.onnx_data": 6, "onnx/model_int8.onnx": 2}, 7),
        ({"unet/model.safetensors": 6, "unet/model.fp16.safetensors": 3, "vae/model.safetensors": 1}, 7),
        ({"vocabulary.txt": 9}, 0),
    ],
)
def test_weight_estimate_counts_one_variant(file_sizes, expected):
    assert estimate_weight_bytes(file_sizes) == expected


def test_vram_estimate_and_thread_count():
    assert [estimate_vram_gb(size) for size in (0, 10 * GIB)] == [0.5, 12.5]
    assert [choose_thread_count(*arguments) for arguments in ((30_000, "7"), (5_000, None), (0, "7"))] == [3, 1, 7]


@pytest.mark.parametrize(
    ("stated", "expected"),
    [({}, (3.0, True)), ({"vram_gb": 4}, (4.0, False)), ({"num_gpus": 1}, (0.0, False)), ({"vram_gb": 1}, None)],
)
def test_cuda_tensors_in_bundle_decide_the_reservation(stated, expected):
    rollout = Rollout(None, ServingOptions())
    manifest = SimpleNamespace(class_name="Model", cuda_bytes=2 * GIB, tensor_bytes=2 * GIB)
    if expected is None:
        with pytest.raises(InvalidRequest, match="holds 2 GiB of CUDA tensors, more than vram_gb=1; use --vram-gb 3,"):
            rollout._resolve_requirements(ModelRequirements(**stated), manifest, None)
    else:
        requirements = rollout._resolve_requirements(ModelRequirements(**stated), manifest, None)
        assert (requirements.vram_gb, rollout.options.auto_vram) == expected


@pytest.mark.heavy
def test_bundle_counts_tensors_and_maps_missing_gpu_index(nb):
    skip_unless(importlib.util.find_spec("torch"), "torch is not installed")
    nb.run("import torch\ndevice, table = torch.device('cuda:1'), torch.zeros(1000)")
    bundle = build_bundle(nb.define_class("class Model:\n    def run(self):\n        return str(device), len(table)"))
    assert (bundle.manifest.tensor_bytes, bundle.manifest.cuda_bytes) == (4000, 0)
    expected = "cuda:1" if nb["torch"].cuda.device_count() > 1 else "cuda:0"
    assert str(pickle.loads(bundle.blobs[bundle.manifest.units["name:device"].blob])) == expected


def test_variables_meant_for_ray_do_not_reach_workers(monkeypatch, tmp_path):
    monkeypatch.delenv("AWS_EC2_METADATA_DISABLED")
    home, ray_environment = str(Path.home()), create_ray_environment(tmp_path / "home", tmp_path / "token")
    assert ray_environment["AWS_EC2_METADATA_DISABLED"] == "true"
    monkeypatch.setattr(os, "environ", ray_environment)
    fork_server.restore_user_environment()
    assert (os.environ["HOME"], os.environ.get("AWS_EC2_METADATA_DISABLED")) == (home, None)
