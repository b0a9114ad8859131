"""Single scenarios against the real controller, on the simulation's backend and clock."""

import asyncio
import itertools
import random
from dataclasses import replace

import pytest
from support.simulation.clock import VirtualTimeLoop
from support.simulation.replica import CallFailed, SimulatedReplica
from support.simulation.world import World

from cortexgrid_nb import ModelRequirements, NotFound
from cortexgrid_nb.records import ModelRef
from cortexgrid_nb.runtime.controller.load import LoadTracker
from cortexgrid_nb.runtime.messages import ErrorKind, ReplicaError
from cortexgrid_nb.runtime.replica.state_machine import FaultDetected
from cortexgrid_nb.store.documents import Release
from cortexgrid_nb.store.jobs import JobRecord

REF = ModelRef("model", "default", "user")


def with_deployed_model(test):
    async def run():
        world = World(random.Random(0), [(2, 24)])
        release = Release("first", 1, "", "", "", None, {}, ModelRequirements(vram_gb=20), public=True)
        await world.call_api("deploy_release", REF, "user", release)
        async with asyncio.timeout(3600):
            assert await world.call_model(REF, 0) == "first"
            await test(world)
        assert not world.violations

    return lambda: asyncio.run(run(), loop_factory=VirtualTimeLoop)


async def wait_for_view(world, condition):
    while not condition(view := (await world.call_api("get_view")).models.get(str(REF))):
        await asyncio.sleep(0.1)
    return view


@with_deployed_model
async def test_crash_loop_backs_off(world):
    crash_times = []
    for _ in range(8):
        await wait_for_view(world, lambda view: view.phase == "running")
        crash_times.append(world.now())
        for replica in world.replicas:
            replica.exit("crash")
        await wait_for_view(world, lambda view: view.phase != "running")
    intervals = [later - earlier for earlier, later in itertools.pairwise(crash_times)]
    assert intervals[0] < 8
    assert 60 < intervals[-1] < 70


@with_deployed_model
async def test_package_index_outage_leaves_model_paused(world):
    await world.call_api("pause_model", REF, unload=True)
    await wait_for_view(world, lambda view: not view.pausing)
    world.is_index_down = True
    with pytest.raises(CallFailed, match="503"):
        await world.call_model(REF, 0)
    view = await wait_for_view(world, lambda view: not view.replicas)
    assert (view.phase, view.failure, view.start_error) == ("paused", None, "no index")
    world.is_index_down = False
    assert await world.call_model(REF, 0) == "first"


@with_deployed_model
async def test_scale_racing_undeploy_leaves_no_record(world):
    await world.service.wait_until_ready()
    outcomes = await asyncio.gather(
        world.api.undeploy_model(REF), world.api.scale_model(REF, 2), return_exceptions=True
    )
    assert [type(outcome) for outcome in outcomes] == [type(None), NotFound]
    await wait_for_view(world, lambda view: view is None)
    assert world.store.find_record(REF) is None


@with_deployed_model
async def test_resume_on_gpu_that_kernel_has_filled_starts_on_another(world):
    await world.call_api("pause_model", REF)
    await wait_for_view(world, lambda view: not view.pausing)
    (suspended,) = world.replicas
    world.kernel_mib["n0", suspended.assignment.gpu_ids[0]] = 22 * 1024
    assert await world.call_model(REF, 0) == "first"
    view = await wait_for_view(world, lambda view: view.phase == "running")
    assert (view.failure, world.counts["out of memory"]) == (None, 1)
    assert view.replicas[0].gpu_ids != suspended.assignment.gpu_ids


@with_deployed_model
async def test_replica_that_reports_after_its_undeploy_does_not_bring_the_model_back(world):
    spec = world.replicas[0].spec
    await world.call_api("undeploy_model", REF, force=True)
    await wait_for_view(world, lambda view: view is None)
    world.replicas.append(late := SimulatedReplica(world, spec))
    while late.is_alive:
        assert not (await world.api.get_view()).models
        await asyncio.sleep(0.001)


@with_deployed_model
async def test_concurrent_policy_changes_both_apply(world):
    await asyncio.gather(world.api.update_policy({"idle_after_s": 7}), world.api.update_policy({"turn_after_s": 9}))
    world.restart_controller()
    policy = (await world.call_api("get_view")).snapshot.policy
    assert (policy.idle_after_s, policy.turn_after_s) == (7, 9)


@with_deployed_model
async def test_update_in_place_that_never_ends_becomes_a_new_instance(world):
    (first,) = world.replicas
    first.switch_release = lambda release: asyncio.sleep(1e9)
    await world.call_api("deploy_release", REF, "user", replace(first.release, id="second", content="edited"))
    view = await wait_for_view(world, lambda view: view.release.id == "second")
    assert "took more than 120 s" in view.restart_reason
    assert await world.call_model(REF, 0) == "second"


@with_deployed_model
async def test_restart_ends_only_the_hung_call(world):
    hung = asyncio.create_task(world.call_model(REF, 1000))
    await wait_for_view(world, lambda view: view.long_call)
    await world.call_api("restart_model", REF)
    calls = []
    for _ in range(20):
        calls.append(asyncio.create_task(world.call_model(REF, 0.8)))
        await asyncio.sleep(0.5)
    assert await asyncio.gather(*calls) == ["first"] * 20
    assert str(hung.exception()) == "the replica died: killed"


@with_deployed_model
async def test_hottest_model_serves_its_queue_and_keeps_its_gpu_for_a_turn(world):
    """Every other model is overdue, and would take the GPU as soon as this one is ready."""
    await world.call_api("update_policy", {"turn_after_s": 0.5, "suspend_ram_gb": 1000})
    release = world.replicas[0].release
    refs = [REF, *(ModelRef(f"m{index}", "default", "user") for index in range(7))]
    for ref in refs[1:]:
        await world.call_api("deploy_release", ref, "user", replace(release, id=ref.family))

    async def call_repeatedly(ref):
        for _ in range(200):
            await world.call_model(ref, 0.05)

    await asyncio.gather(*map(call_repeatedly, refs))
    events = sorted(world.controller.events.events, key=lambda event: event.model)
    turns = [(a, b.time - a.time) for a, b in itertools.pairwise(events) if (a.kind, b.kind) == ("resumed", "paused")]
    assert turns
    for event, turn_s in turns:
        resume_s = float(event.text.split()[-2]) / 1000
        assert turn_s >= max(min(4 * resume_s, 0.5), resume_s) - 0.01


@with_deployed_model
async def test_replica_whose_replacement_fails_does_not_stay_running(world):
    world.is_index_down = True
    world.replicas[0].lifecycle.handle_event(FaultDetected(ReplicaError(ErrorKind.NEEDS_RESTART, "a thread is stuck")))
    with pytest.raises(CallFailed, match="no index"):
        await world.call_model(REF, 0)
    world.is_index_down = False
    assert await world.call_model(REF, 0) == "first"


@with_deployed_model
async def test_failed_checkpoint_is_not_tried_again_for_that_version(world):
    world.checkpoint_failure_rate = 1
    for _ in range(3):
        await world.call_api("pause_model", REF)
        await wait_for_view(world, lambda view: not view.pausing)
        await asyncio.sleep(2)
        world.restart_controller()
        assert await world.call_model(REF, 0) == "first"
    assert world.counts["failed checkpoints"] == 1


@with_deployed_model
async def test_routes_return_after_the_router_restarts(world):
    world.router.forget_routes()
    assert await asyncio.wait_for(world.call_model(REF, 0), 3) == "first"


@with_deployed_model
async def test_model_grows_while_a_replaced_replica_has_a_long_call(world):
    (first,) = world.replicas
    small = replace(first.release, id="small", requirements=ModelRequirements(vram_gb=4))
    call = asyncio.create_task(world.call_model(REF, 1000))
    await wait_for_view(world, lambda view: view.long_call)
    await world.call_api("deploy_release", REF, "user", small)
    await wait_for_view(world, lambda view: view.release.id == "small" and view.settled)
    await world.call_api("scale_model", REF, 2)
    view = await wait_for_view(world, lambda view: view.settled and view.num_replicas == 2)
    assert sorted(replica.state for replica in view.replicas) == ["RUNNING", "RUNNING", "STOPPING"]
    assert await call == "first"


@with_deployed_model
async def test_call_with_a_connected_caller_is_never_taken_for_abandoned(world):
    call = asyncio.create_task(world.call_model(REF, 100))
    await wait_for_view(world, lambda view: view.long_call)
    await world.call_api("pause_model", REF, unload=True)
    (replica,) = world.replicas
    create_status = replica._channel._create_status
    replica._channel._create_status = lambda: (replace(create_status()[0], in_flight=0), True)
    assert await call == "first"


@with_deployed_model
async def test_idle_model_is_paused_after_its_timeout_unless_pinned(world):
    await world.call_api("update_policy", {"idle_timeout_s": 600})
    await world.call_api("pin_model", REF, True, 1000)
    started_at = world.now()
    view = await wait_for_view(world, lambda view: view.phase == "paused")
    assert (round((world.now() - started_at) / 10), view.pinned) == (100, False)
    assert view.message.startswith("paused after 10 min without a call")


@with_deployed_model
async def test_queued_jobs_take_turns_with_a_waiting_model(world):
    other, release = ModelRef("other", "default", "user"), world.replicas[0].release
    fields = {
        "ref": REF,
        "version": 1,
        "model_identity": ("", None, {}, None, None),
        "endpoint": "/run",
        "query": "100",
        "caller": "a",
        "key_digest": "",
    }
    for index in range(3):
        await world.service.submit_job(JobRecord(id=f"{index}", is_trusted=True, submitted_at=world.now(), **fields))
    both_gpus = ModelRequirements(vram_gb=40, num_gpus=2)
    await world.call_api("deploy_release", other, "user", replace(release, id="other", requirements=both_gpus))
    await asyncio.sleep(90)
    assert "running: job 0 (model/default/user/run, from a)" in (await world.api.get_view()).models[str(other)].message
    assert await world.call_model(other, 0) == "other"
    assert [job.phase for job in await world.call_api("list_jobs")] == ["succeeded", "queued", "queued"]
    await asyncio.sleep(220)
    assert [job.phase for job in await world.call_api("list_jobs")] == ["succeeded"] * 3


@with_deployed_model
async def test_waiting_model_requests_a_node_from_the_autoscaler(world):
    world.nodes["n0"] = replace(world.nodes["n0"], is_autoscaled=True)
    await asyncio.sleep(2)
    large = replace(world.replicas[0].release, id="large", requirements=ModelRequirements(vram_gb=70))
    await world.call_api("deploy_release", other := ModelRef("large", "default", "user"), "user", large)
    await asyncio.sleep(3)
    assert world.requested_bundles == [{"GPU": 1, "vram_mib": 70 * 1024}, {"GPU": 1, "vram_mib": 24 * 1024}]
    for ref in (other, REF):
        await world.call_api("undeploy_model", ref)
    await asyncio.sleep(5)
    assert (world.requested_bundles, world.counts["stopped monitors"]) == ([], 1)


def test_replica_count_follows_queue_time_without_flapping():
    """Eight callers of a method that takes 100 ms, for 60 s."""
    tracker, counts, count = LoadTracker(), [], 1
    for second in range(1, 120):
        rate = 10 * count if second <= 60 else 0
        rows = [(second, "", "", 1, 200, 8000 / rate, 8000 / rate - 100) for _ in range(rate)]
        tracker.add_requests(rows, 0)
        tracker.update_count(second, count, 8 if rate else 0, 0)
        counts.append(count := min(max(tracker.desired_count, 1), 8))
    assert [(count, len(list(run))) for count, run in itertools.groupby(counts)] == [(8, 90), (1, 29)]
