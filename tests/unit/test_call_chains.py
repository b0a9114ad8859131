"""Scheduling models that call models. `python tests/unit/test_call_chains.py N` simulates N seeds."""

import asyncio
import contextlib
import random
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).parents[1]))

from support.simulation.clock import VirtualTimeLoop
from support.simulation.world import World
from support.snapshots import NOW, SnapshotBuilder

from cortexgrid_nb import Conflict, DoesNotFit, ModelRequirements, NotFound
from cortexgrid_nb.placement.call_graph import explain_infeasible_chain
from cortexgrid_nb.placement.plan import plan
from cortexgrid_nb.placement.snapshot import CallNode, Policy
from cortexgrid_nb.records import ModelRef
from cortexgrid_nb.store.documents import Release


def create_graph(active=(), **models):
    """Each model is `(vram_gb, *callees)`."""
    return {
        name: CallNode(ModelRequirements(vram_gb=vram_gb), tuple(callees), name in active)
        for name, (vram_gb, *callees) in models.items()
    }


def decide(builder, graph, model):
    return plan(replace(builder.snapshot, call_graph=graph), NOW).decisions[model]


def test_caller_preempts_another_model_in_place_of_its_callee():
    builder = SnapshotBuilder(a=12).add_running("callee", "a", 6, idle=999).add_running("other", "a", 6)
    graph = create_graph(caller=(6, "callee"), callee=(6,))
    assert decide(builder.add_pending("caller", 6), graph, "caller").pause == ("other",)


def test_caller_starts_if_only_its_callees_hold_the_gpu():
    builder = SnapshotBuilder(a=12).add_running("x", "a", 6, idle=999).add_running("y", "a", 6)
    graph = create_graph(caller=(6, "x", "y"), x=(6,), y=(6,))
    assert decide(builder.add_pending("caller", 6), graph, "caller").pause == ("x",)


def test_callee_does_not_preempt_the_caller_that_waits_for_it():
    builder = SnapshotBuilder(a=12).add_running("caller", "a", 6, idle=999, in_flight=1)
    builder.add_running("other", "a", 6, idle=0, in_flight=1).add_pending("callee", 6, waited=99)
    graph = create_graph(active=["caller"], caller=(6, "callee"), callee=(6,))
    assert decide(builder, graph, "callee").pause == ("other",)


def test_caller_does_not_take_the_only_gpu_that_fits_its_callee():
    builder = SnapshotBuilder(a=12, b=24).add_running("other", "a", 12).add_pending("caller", 8)
    decision = decide(builder, create_graph(caller=(8, "callee"), callee=(20,)), "caller")
    assert (decision.assignments[0].node, decision.pause) == ("a", ("other",))


@pytest.mark.parametrize(
    ("models", "expected"),
    [
        ({"a": (0, "b", "c"), "b": (12,), "c": (12,)}, None),
        ({"a": (4, "b", "c"), "b": (8,), "c": (8,)}, None),
        ({"a": (4, "b", "c"), "b": (8,), "c": (9,)}, "a (4 GiB VRAM) calls c (9 GiB VRAM). "),
    ],
)
def test_only_chains_must_fit_together(models, expected):
    reason = explain_infeasible_chain(create_graph(**models), SnapshotBuilder(a=12).snapshot.nodes, "c")
    assert reason is None if expected is None else reason.startswith(expected) and "1 x 12 GiB" in reason


async def simulate_calls(seed):
    """Random call graphs under concurrent calls, pauses and updates. No drain timeout ends a deadlock."""
    rng, counts, releases = random.Random(seed), Counter(), {}
    world = World(rng, rng.choice([[(1, 24)], [(2, 12)], [(1, 12), (1, 24)], [(1, 12), (2, 24)]]))
    await world.call_api(
        "update_policy", vars(Policy(idle_after_s=1, turn_after_s=4, drain_timeout_s=1e8, suspend_ram_gb=40))
    )

    async def deploy(ref, release):
        await world.call_api("deploy_release", ref, "user", release, rng.choice([1, 1, 2]))
        while (await world.call_api("get_view", [ref])).models[str(ref)].candidate:
            await asyncio.sleep(0.5)

    async def run_operation(ref, kind):
        try:
            async with asyncio.timeout(900):
                if kind == "call":
                    await world.call_model(ref, rng.choice([0.01, 0.01, 0.3, 2.5]))
                elif kind == "pause":
                    with contextlib.suppress(Conflict):
                        await world.call_api("pause_model", ref, unload=rng.random() < 0.3)
                else:
                    await deploy(ref, replace(releases[ref], id=str(rng.random()), setup=str(rng.random())))
        except TimeoutError:
            models = (await world.call_api("get_view")).models.values()
            lines = [f"{m.ref} {m.newest.requirements} {m.callees} {m.replicas}: {m.message}" for m in models]
            pytest.fail("\n".join([f"seed {seed}: {kind} of {ref} did not end", *lines]))
        counts[kind] += 1

    for index in range(7):
        ref = ModelRef(f"m{index}", "default", "user")
        callees = tuple(map(str, rng.sample(list(releases), min(rng.choice([0, 1, 1, 2]), len(releases)))))
        requirements = ModelRequirements(vram_gb=rng.choice([0, 4, 6, 8, 12, 12, 20]))
        release = Release(str(index), 1, "", "", "", None, {}, requirements, public=True, callees=callees)
        try:
            await asyncio.wait_for(deploy(ref, release), 900)
            releases[ref] = release
            counts["callers"] += bool(callees and requirements.vram_gb)
        except DoesNotFit, NotFound:
            counts["refused"] += 1
    tasks = []
    for kind in rng.choices(["call", "pause", "update"], [20, 1, 1], k=60):
        tasks.append(asyncio.create_task(run_operation(rng.choice(list(releases)), kind)))
        await asyncio.sleep(rng.expovariate(1))
    await asyncio.gather(*tasks)
    assert not world.violations
    return counts


def test_call_chains_never_deadlock():
    counts = sum((asyncio.run(simulate_calls(seed), loop_factory=VirtualTimeLoop) for seed in range(3)), Counter())
    assert min(counts[name] for name in ("call", "pause", "update", "callers", "refused")) > 0


if __name__ == "__main__":
    for seed in range(int(sys.argv[1]) if sys.argv[2:] else 0, int(sys.argv[-1])):
        print(seed, dict(asyncio.run(simulate_calls(seed), loop_factory=VirtualTimeLoop)), flush=True)
