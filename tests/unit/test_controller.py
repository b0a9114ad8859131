"""Single scenarios against the real controller, on the simulation's backend and clock."""

import asyncio
import itertools
import random
from dataclasses import replace

import pytest
from support.simulation.clock import VirtualTimeLoop
from support.simulation.replica import CallFailed, FakeReplica
from support.simulation.world import World

from cortexgrid_nb import ModelRequirements, NotFound
from cortexgrid_nb.records import ModelRef
from cortexgrid_nb.runtime.messages import ReplicaState
from cortexgrid_nb.store.documents import Release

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
            replica.exit()
        await wait_for_view(world, lambda view: view.phase != "running")
    intervals = [later - earlier for earlier, later in itertools.pairwise(crash_times)]
    assert intervals[0] < 8
    assert 60 < intervals[-1] < 70


@with_deployed_model
async def test_package_index_outage_leaves_model_paused(world):
    await world.call_api("pause_model", REF, unload=True)
    await wait_for_view(world, lambda view: not view.pausing)
    world.is_index_down = True
    with pytest.raises(CallFailed, match="unavailable"):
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
    world.replicas.append(late := FakeReplica(world, spec, spec.node))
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
    first._serve = lambda release: asyncio.sleep(1e9)
    await world.call_api("deploy_release", REF, "user", replace(first.release, id="second", content="edited"))
    view = await wait_for_view(world, lambda view: view.release.id == "second")
    assert "took more than 120 s" in view.restart_reason
    assert await world.call_model(REF, 0) == "second"


@with_deployed_model
async def test_restart_spares_new_calls_while_routes_change_slowly(world):
    (old,) = world.replicas
    await world.call_api("restart_model", REF)
    await wait_for_view(world, lambda view: any(replica.state == "STOPPING" for replica in view.replicas))
    old.serve_state, calls = "RUNNING", []
    old._reach_target = lambda target: asyncio.sleep(0)  # it keeps serving what the proxy sends
    old._transition.cancel()
    old._handling = "serve"
    for _ in range(10):
        calls.append(asyncio.create_task(old.call(0.8)))
        await asyncio.sleep(0.5)
    assert await asyncio.gather(*calls) == ["first"] * 10


@with_deployed_model
async def test_restart_spares_a_call_that_the_hung_replica_has_forwarded(world):
    (old,) = world.replicas
    hung = asyncio.create_task(old.call(1000))
    await wait_for_view(world, lambda view: view.long_call)
    await world.call_api("restart_model", REF)
    await old._wait_until(lambda: old._handling == "forward")
    assert await old.call(6) == "first"
    with pytest.raises(CallFailed, match="the replica died"):
        await asyncio.wait_for(hung, 2)


@with_deployed_model
async def test_released_request_does_not_delay_an_unload(world):
    """The gateway repeats an admission until a replica accepts, and Ray may deliver its calls in any order."""

    def admit_request(request_id):
        return asyncio.create_task(world.service.admit_request(str(REF), b"", request_id, True, "", True))

    await world.service.release_request(str(REF), "reordered")
    await admit_request("reordered")
    await admit_request("repeated")
    await wait_for_view(world, lambda view: world.applications[REF].routed)
    await world.call_api("pause_model", REF, unload=True)
    repeated = admit_request("repeated")
    await asyncio.sleep(1)
    await world.service.release_request(str(REF), "repeated")
    await asyncio.wait_for(wait_for_view(world, lambda view: not view.pausing), 5)
    await repeated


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
async def test_replica_that_retires_with_an_abandoned_call_is_ended_at_once(world):
    (replica,) = world.replicas
    call = asyncio.create_task(world.call_model(REF, 1000))
    await wait_for_view(world, lambda view: view.long_call)
    await world.call_api("pause_model", REF, unload=True)
    await asyncio.sleep(10)
    status = replace(world.controller.replicas.list_replicas()[0].status, state=ReplicaState.RETIRED, in_flight=0)
    world.controller.record_status(replace(status, sequence=10**6))
    await asyncio.sleep(2)
    assert (replica.is_alive, type(call.exception())) == (False, CallFailed)
