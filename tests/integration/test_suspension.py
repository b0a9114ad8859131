"""Measured GPU memory, suspension and leases, on a real grid with simulated GPUs of 12, 24 and 2 x 24 GiB."""

import os
from pathlib import Path

import psutil
import pytest
from support import map_in_threads, run_ray_driver, wait_until

import cortexgrid_nb as cg
from cortexgrid_nb.gpu.simulated import SimulatedDriver

CELL = """
    import os, numpy, threadpoolctl
    from cortexgrid_nb.gpu.simulated import SimulatedDriver
    def allocate(gib):
        for uuid in os.environ["CUDA_VISIBLE_DEVICES"].split(","):
            SimulatedDriver(os.environ["CORTEXGRID_SIMULATED_GPUS"]).allocate_memory(uuid, int(gib * 1024))
    class Model:
        def __init__(self, config):
            allocate(float(config["gib"]))
        def pid(self):
            return os.getpid()
        def version(self):
            return {version}
        def grow(self, gib: float):
            allocate(gib)
        def count(self):
            self.call_count = getattr(self, "call_count", 0) + 1
            return self.call_count
        def count_blas_threads(self):
            return [p["num_threads"] for p in threadpoolctl.threadpool_info() if numpy.__name__ in p["filepath"]]
        def getenv(self, name: str):
            return os.environ.get(name)
"""


@pytest.fixture
def serve(grid, nb):
    grid.configure(suspend_ram_gb=128)
    return lambda line, gib, version=1: nb.serve(f"{line} --config gib={gib}", CELL.format(version=version))


@pytest.fixture
def gpu_directory(grid, shared_home):
    directory = Path(shared_home.read().scratch, "gpus")
    yield directory
    for path in directory.glob(f"*/{os.getpid()}"):
        path.unlink()
    wait_until(lambda: not any(a.holder_pid for a in grid.controller.get_view().snapshot.allocations))


def get_used_gib(gpu_directory):
    return [gpu.used_mib / 1024 for gpu in SimulatedDriver(gpu_directory).list_gpus()]


def hold_in_kernel(grid, gpu_directory, node, gpu_id, gib):
    SimulatedDriver(gpu_directory).allocate_memory(f"GPU-{node}-{gpu_id:02}-simulated", gib * 1024)

    def is_seen():
        allocations = grid.controller.get_view().snapshot.allocations
        return any(a.holder == "this kernel" and a.assignment.vram_mib == gib * 1024 for a in allocations)

    wait_until(is_seen)


def list_events(grid, served):
    return [event.text for event in grid.controller.get_view().events if event.model == str(served.ref)]


def test_suspended_model_keeps_process_and_state_and_updates_in_place(serve, gpu_directory):
    first = serve("first --vram-gb 40 --num-gpus 2", 20)
    pid = first.client.pid()
    second = serve("second --vram-gb 40 --num-gpus 2", 15)
    assert "suspended, a request resumes it in" in first.status().message
    assert get_used_gib(gpu_directory) == [0, 0, 15, 15]
    serve("first --vram-gb 40 --num-gpus 2", 20, version=2)
    assert (first.client.version(), first.client.pid(), get_used_gib(gpu_directory)) == (2, pid, [0, 0, 20, 20])
    assert [served.client.count() for served in (first, second, first, second)] == [1, 1, 2, 2]

    first.pause(unload=True)
    assert "unloaded, a request starts it in" in first.status().message
    assert not psutil.pid_exists(pid)
    assert first.client.count() == 1


def test_replicas_use_mixed_gpus_by_uuid(serve, gpu_directory):
    serve("wide --vram-gb 10 --num-replicas 3", 9)
    wait_until(lambda: sorted(get_used_gib(gpu_directory)[1:]) == [0, 0, 18], what=lambda: get_used_gib(gpu_directory))
    assert get_used_gib(gpu_directory)[0] == 9


def test_memory_of_kernel_is_allocated_and_named(grid, serve, gpu_directory):
    hold_in_kernel(grid, gpu_directory, "sim-2", 0, 23)
    hold_in_kernel(grid, gpu_directory, "sim-3", 0, 22)
    assert "this kernel holds 22 GiB of GPU 0 on sim-3" in grid.preview(cg.ModelRequirements(vram_gb=16)).summary
    served = serve("beside --vram-gb 16", 16)
    assert get_used_gib(gpu_directory) == [0, 23, 22, 16]

    pid = served.client.pid()
    served.pause()
    driver = SimulatedDriver(gpu_directory)
    driver.allocate_memory("GPU-sim-3-00-simulated", 0)
    driver.allocate_memory("GPU-sim-3-01-simulated", 20 * 1024)  # too recently for the controller to know
    assert served.client.pid() != pid
    assert get_used_gib(gpu_directory) == [0, 23, 16, 20]


def test_measured_memory_beyond_reservation_is_planned_and_auto_follows_peak(grid, serve, gpu_directory):
    greedy = serve("greedy --vram-gb auto --pin", 1)
    assert greedy.placements()[0].node_name == "sim-1"
    greedy.client.grow(11.5)
    wait_until(lambda: grid.preview(cg.ModelRequirements(vram_gb=4)).vram_mib == 24 * 1024)
    with pytest.raises(MemoryError, match=r"reserved 0\.5 GiB of GPU memory, and may use 12 GiB"):
        greedy.client.grow(13)
    greedy.pause(unload=True)
    greedy.resume()
    assert greedy.placements()[0].vram_mib == 24 * 1024  # its peak, with headroom, exceeds 12 GiB


@pytest.mark.parametrize("operation", ["checkpoint", "restore"])
def test_failed_driver_call_starts_new_process_and_loses_no_request(grid, serve, gpu_directory, operation):
    served = serve(f"failing-{operation} --vram-gb 8", 8)
    pid = served.client.pid()
    (gpu_directory / f"fail-{operation}").touch()
    served.pause()
    assert get_used_gib(gpu_directory) == [0, 0, 0, 0]
    (new_pid,) = set(map_in_threads(lambda _: served.client.pid(), range(4)))
    assert new_pid != pid
    assert any(f"simulated {operation} failure" in text for text in list_events(grid, served))


def test_host_memory_budget_unloads_least_recently_used(grid, serve):
    grid.configure(suspend_ram_gb=7)
    older, newer = serve("older --vram-gb 4", 4), serve("newer --vram-gb 4", 4)
    older.pause()
    assert "suspended," in older.status().message
    newer.pause()
    wait_until(lambda: "unloaded," in older.status().message)
    assert "suspended," in newer.status().message
    grid.configure(suspend_ram_gb=0)
    wait_until(lambda: "unloaded," in newer.status().message)


def test_lease_keeps_other_ray_work_off_the_gpu_and_ends_with_its_use(grid, serve, shared_home, gpu_directory):
    script = """
        import os
        @ray.remote(num_gpus=0.25, label_selector={"cortexgrid/name": "sim-3"})
        class Training:
            def get_gpu(self):
                return os.environ["CUDA_VISIBLE_DEVICES"]
        training = Training.remote()
        print(ray.get(training.get_gpu.remote()))
    """
    hold_in_kernel(grid, gpu_directory, "sim-2", 0, 23)
    served = serve("leased --vram-gb 20", 20)
    own_gpu = served.client.getenv("CUDA_VISIBLE_DEVICES")
    with run_ray_driver(shared_home, script) as other_gpu:
        assert {own_gpu, other_gpu} == {"GPU-sim-3-00-simulated", "GPU-sim-3-01-simulated"}
        served.pause()
        assert serve("next --vram-gb 20", 20).client.getenv("CUDA_VISIBLE_DEVICES") == own_gpu
        grid.deployment("next").undeploy()
    with run_ray_driver(shared_home, script.replace("0.25", "2")) as other_gpus:
        assert len(other_gpus.split(",")) == 2


def test_replica_has_deploying_kernels_environment_and_thread_count(serve, monkeypatch):
    monkeypatch.setenv("MODEL_SETTING", "first")
    served = serve("environment --vram-gb 1 --num-cpus 3", 0)
    names = ["MODEL_SETTING", "OMP_NUM_THREADS", "XLA_PYTHON_CLIENT_PREALLOCATE"]
    assert [served.client.getenv(name) for name in names] == ["first", "3", "false"]
    assert served.client.count_blas_threads() == [3]
    monkeypatch.setenv("MODEL_SETTING", "second")
    pid = served.client.pid()
    serve("environment --vram-gb 1 --num-cpus 3", 0)
    assert (served.client.getenv("MODEL_SETTING"), served.client.pid() != pid) == ("second", True)
