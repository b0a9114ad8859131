"""Sharing the GPUs of a real grid: 12, 24 and 2 x 24 GiB."""

import random
import time

import pytest
from support import call_repeatedly, find_overcommitted_gpus, list_errors, map_in_threads, run_ray_driver, wait_until

import cortexgrid_nb as cg

ECHO = """
    import os, time
    class Echo:
        def __init__(self, family):
            self.family = family
        def name(self):
            return self.family
        def where(self):
            return [os.getpid(), os.environ["CUDA_VISIBLE_DEVICES"]]
        def hold(self, path: str):
            yield "started"
            while not os.path.exists(path):
                time.sleep(0.01)
            yield "finished"
"""


@pytest.fixture
def deploy(grid, nb):
    cls = nb.define_class(ECHO)
    return lambda name, vram_gb=0, **options: grid.deploy(cls, name, vram_gb=vram_gb, **options)


def wait_until_idle(grid):
    def idle():
        view = grid.controller.get_view()
        running = view.snapshot.running.values()
        calm = not any(t.protected or t.in_flight or view.now - t.last_used < 0.4 for t in running)
        return calm and not any(
            allocation.terminating or allocation.model is None for allocation in view.snapshot.allocations
        )

    wait_until(idle)


def list_gpus(served):
    return [(placement.node_name, *placement.gpu_ids) for placement in served.placements()]


def test_fit_is_per_gpu_and_smallest_first(grid, deploy):
    assert grid.vram_tiers() == [12 * 1024, 24 * 1024]
    thirds = [deploy(f"third{n}", 4) for n in range(3)]
    assert [list_gpus(served) for served in thirds] == [[("sim-1", 0)]] * 3
    large = [deploy(f"large{n}", 20) for n in range(3)]
    assert sorted(list_gpus(served)[0] for served in large) == [("sim-2", 0), ("sim-3", 0), ("sim-3", 1)]
    assert [served.client.where()[1] for served in large] == [
        "GPU-{}-{:02}-simulated".format(*list_gpus(served)[0]) for served in large
    ]
    small = deploy("small", 4)
    assert small.placements()[0].vram_mib == 24 * 1024
    assert all(status.phase == "running" for status in grid.list_deployed_models())

    wait_until_idle(grid)
    deploy("fourth", 20)  # two of 20 GiB never share a GPU of 24
    assert [served.phase for served in large] == ["paused", "running", "running"]
    assert large[0].status().message.startswith("paused for fourth/default/tester; idle ")
    assert not find_overcommitted_gpus(grid)


def test_infeasible_model_is_refused_immediately(deploy):
    with pytest.raises(cg.DoesNotFit, match="needs 40 GiB on one GPU; the largest is 24 GiB"):
        deploy("huge", 40, timeout=None)  # the node of two GPUs has 48 GiB in all
    spread = deploy("huge", 40, num_gpus=2)
    assert list_gpus(spread) == [("sim-3", 0, 1)]
    assert spread.client.where()[1] == "GPU-sim-3-00-simulated,GPU-sim-3-01-simulated"


def test_pending_model_preempts_busy_model_after_turn_timeout(grid, deploy):
    grid.configure(idle_after_s=5, turn_after_s=1.5)
    busy = deploy("busy", 48, num_gpus=2)
    with call_repeatedly(busy.client.name) as results:
        pending = deploy("pending", 48, num_gpus=2, wait=False)
        wait_until(lambda: "busy: busy/default/tester" in pending.status().message)
        assert pending.client.name() == "pending"
        count = len(results)
        wait_until(lambda: len(results) > count + 5)
    assert list_errors(results) == []
    assert any("busy, but that one had waited" in event.text for event in grid.controller.get_view().events)


def test_model_never_pauses_itself_nor_a_pinned_one(grid, deploy):
    grid.configure(turn_after_s=0)
    greedy = deploy("greedy", 48, num_gpus=2, num_replicas=3, pin=True)
    process = greedy.client.where()
    assert greedy.status().message == "1 of 3 replicas; the rest are waiting for free capacity"
    with pytest.raises(TimeoutError, match="pinned: greedy/default/tester"):
        deploy("second", 48, num_gpus=2, timeout=1.5)
    assert greedy.client.where() == process
    greedy.unpin()
    grid.deployment("second").wait()
    assert greedy.phase == "paused"


def test_streams_finish_before_a_pause(grid, deploy, tmp_path):
    grid.configure(turn_after_s=0)
    first = deploy("first", 48, num_gpus=2)
    stream = first.client.hold(str(tmp_path / "go"))
    assert next(stream) == "started"
    second = deploy("second", 48, num_gpus=2, wait=False)
    wait_until(lambda: "finishing the requests in flight" in first.status().message)
    assert (first.phase, second.phase) == ("running", "waiting")
    (tmp_path / "go").touch()
    assert list(stream) == ["finished"]
    assert second.client.name() == "second"


def test_scaling_keeps_replicas_and_extras_go_first(grid, deploy):
    wide = deploy("wide", 20)
    (first,) = wide.placements()
    wide.scale(3)
    assert len(wide.placements()) == 3
    assert first in wide.placements()
    deploy("other", 20)
    assert (wide.phase, len(wide.placements())) == ("running", 2)
    assert first in wide.placements()
    grid.deployment("other").undeploy()
    wait_until(lambda: [placement.state for placement in wide.placements()] == ["RUNNING"] * 3)
    wide.pin()
    wide.scale(1)
    assert wide.placements() == [first]
    wide.pause()
    assert wide.placements() == []
    wide.resume()
    assert wide.phase == "running"


def test_other_ray_work_counts_as_allocated(grid, deploy, shared_home):
    hold = """
        @ray.remote(num_gpus=0.75, label_selector={"cortexgrid/name": "sim-1"})
        class Training:
            pass
        training = Training.remote()
        ray.get(training.__ray_ready__.remote())
    """
    with run_ray_driver(shared_home, hold):
        wait_until(lambda: grid.preview(cg.ModelRequirements(vram_gb=4)).tiers[0].free_mib == 0)
        assert deploy("three", 3).placements()[0].vram_mib == 24 * 1024
    wait_until(lambda: grid.preview(cg.ModelRequirements(vram_gb=4)).tiers[0].free_mib == 12 * 1024)


@pytest.mark.slow
def test_twelve_models_on_half_the_vram_serve_every_request(grid, deploy):
    grid.configure(idle_after_s=0.1, turn_after_s=2)
    sizes = [24, 20, 20, 16, 16, 12, 12, 12, 12, 10, 8, 6]
    assert sum(sizes) == 2 * 84
    models = [deploy(f"m{n}", size, wait=False) for n, size in enumerate(sizes)]
    rng = random.Random(4)
    chosen = [rng.choice(models) for _ in range(300)]
    with call_repeatedly(lambda: find_overcommitted_gpus(grid) or time.sleep(0.03), threads=1) as samples:
        responses = map_in_threads(lambda start: [served.client.name() for served in chosen[start::20]], range(20))
    assert responses == [[served.family for served in chosen[start::20]] for start in range(20)]
    assert len(samples) > 20
    assert not any(found for _, found in samples)
    assert sum(event.kind == "resumed" for event in grid.controller.get_view().events) > 10


@pytest.mark.slow
def test_preview_matches_placement(grid, deploy):
    rng, displaced = random.Random(7), 0
    for number in range(14):
        gpu_count = rng.choice([1] * 7 + [2])
        need = cg.ModelRequirements(
            gpu_count * (gpu_count > 1), 0, gpu_count * rng.choice([2, 4, 6, 8, 11, 12, 16, 20, 24])
        )
        wait_until_idle(grid)
        before = {status.family for status in grid.list_deployed_models() if status.phase == "running"}
        preview = grid.preview(need)
        (placement,) = deploy(f"p{number}", need.vram_gb, num_gpus=need.num_gpus).placements()
        after = {status.family for status in grid.list_deployed_models() if status.phase == "running"}
        assert (placement.vram_mib, placement.node_id) == (preview.vram_mib, preview.assignments[0].node)
        assert before - after == {name.partition("/")[0] for name in preview.pauses}
        displaced += len(preview.pauses)
    assert displaced > 3
