"""The placement rules, as tables and as properties of random grids."""

import itertools
import random

import pytest
from support.snapshots import NOW, SnapshotBuilder, create_requirements, generate_grid

from cortexgrid_nb import DoesNotFit
from cortexgrid_nb.placement.fit import get_reserved_mib
from cortexgrid_nb.placement.plan import plan
from cortexgrid_nb.placement.preview import preview_placement
from cortexgrid_nb.runtime.ray_adapter.nodes import parse_node

# For each pending: its node, its gpus, and whom it pauses. Or a part of the reason for which it waits.
CASES = {
    "the smallest gpu that fits": (SnapshotBuilder(a=80, b=12, c=24).add_pending("w", 4), {"w": ("b", (0,), ())}),
    "13 > 12, so the next size": (SnapshotBuilder(a=80, b=12, c=24).add_pending("w", 13), {"w": ("c", (0,), ())}),
    "8 + 4 = 12 fills a gpu": (
        SnapshotBuilder(a=12, b=24).add_running("m", "a", 8).add_pending("w", 4),
        {"w": ("a", (0,), ())},
    ),
    "8 + 5 > 12 moves up, and pauses nobody": (
        SnapshotBuilder(a=12, b=24).add_running("m", "a", 8).add_pending("w", 5),
        {"w": ("b", (0,), ())},
    ),
    "three thirds fill a gpu": (
        SnapshotBuilder(a=12, b=24).add_running("m", "a", 4).add_running("n", "a", 4).add_pending("w", 4),
        {"w": ("a", (0,), ())},
    ),
    "a small model leaves 76 of 80": (
        SnapshotBuilder(a=80).add_running("m", "a", 4).add_pending("w", 76),
        {"w": ("a", (0,), ())},
    ),
    "20 + 20 > 24, though the node has 48": (
        SnapshotBuilder(a="2x24").add_running("m", "a", 20).add_pending("w", 20),
        {"w": ("a", (1,), ())},
    ),
    "4 + 4 free on two gpus is not 8": (
        SnapshotBuilder(a="2x24")
        .add_running("m", "a", 20, pinned=True)
        .add_running("n", "a", 20, pinned=True)
        .add_pending("w", 8),
        {"w": "pinned: m, n"},
    ),
    "40 over two gpus is 20 on each": (
        SnapshotBuilder(a=80, b="2x24").add_pending("w", create_requirements(40, num_gpus=2)),
        {"w": ("b", (0, 1), ())},
    ),
    "a share without a size": (
        SnapshotBuilder(a=12, b=24)
        .add_running("m", "a", create_requirements(num_gpus=0.75))
        .add_pending("w", create_requirements(num_gpus=0.5)),
        {"w": ("b", (0,), ())},
    ),
    "40 + 30 > 64 GiB of RAM": (
        SnapshotBuilder(a=12, b=24)
        .add_running("m", "a", create_requirements(1, ram_gb=40))
        .add_pending("w", create_requirements(1, ram_gb=30)),
        {"w": ("b", (0,), ())},
    ),
    "6 + 3 > 8 CPUs": (
        SnapshotBuilder(a=12)
        .add_running("m", "a", create_requirements(num_cpus=6))
        .add_pending("w", create_requirements(num_cpus=3)),
        {"w": ("a", (), ("m",))},
    ),
    "no GPU need spares the GPU nodes": (SnapshotBuilder(a=12, cpu=0).add_pending("w", 0), {"w": ("cpu", (), ())}),
    "one victim, not two older ones": (
        SnapshotBuilder(a=24)
        .add_running("old", "a", 6, idle=900)
        .add_running("older", "a", 6, idle=999)
        .add_running("m", "a", 12)
        .add_pending("w", 12),
        {"w": ("a", (0,), ("m",))},
    ),
    "the least recently used": (
        SnapshotBuilder(a=12, b=24)
        .add_running("m", "a", 12, idle=50)
        .add_running("n", "b", 24, idle=60)
        .add_pending("w", 12),
        {"w": ("b", (0,), ("n",))},
    ),
    "not an older model on a gpu that is too small": (
        SnapshotBuilder(a=12, b=24).add_running("m", "a", 12, idle=999).add_running("n", "b", 24).add_pending("w", 20),
        {"w": ("b", (0,), ("n",))},
    ),
    "the longest pending first, and its capacity is its own": (
        SnapshotBuilder(a=24)
        .add_running("m", "a", 24)
        .add_pending("late", 20, waited=1)
        .add_pending("early", 20, waited=9),
        {"early": ("a", (0,), ("m",)), "late": "reserved"},
    ),
    "capacity that is being left is not taken twice": (
        SnapshotBuilder(a=24)
        .add_running("m", "a", 12, terminating=True)
        .add_running("n", "a", 12)
        .add_pending("w", 12),
        {"w": ("a", (0,), ())},
    ),
    "other work is never touched": (
        SnapshotBuilder(a=24).add_running(None, "a", 20).add_pending("w", 8, waited=99),
        {"w": "other work holds 20 GiB"},
    ),
    "a busy model without a GPU blocks nobody": (
        SnapshotBuilder(a=24).add_running("cpu", "a", 0, idle=0).add_running("m", "a", 24, idle=0).add_pending("w", 8),
        {"w": "(busy: m)"},
    ),
    "a short request a second ago is use": (
        SnapshotBuilder(a=24).add_running("m", "a", 24, idle=1).add_pending("w", 8),
        {"w": "busy: m"},
    ),
    "a long request is use": (
        SnapshotBuilder(a=24).add_running("m", "a", 24, in_flight=1).add_pending("w", 8, 29),
        {"w": "after 30 s"},
    ),
    "a turn after 30 s": (
        SnapshotBuilder(a=24).add_running("m", "a", 24, in_flight=9).add_pending("w", 8, 30),
        {"w": ("a", (0,), ("m",))},
    ),
    "a turn takes idle models before busy ones": (
        SnapshotBuilder(a=24, b=24)
        .add_running("m", "a", 24, idle=0)
        .add_running("n", "b", 12)
        .add_running("o", "b", 12)
        .add_pending("w", 24, 30),
        {"w": ("b", (0,), ("n", "o"))},
    ),
    "no turn against a pinned model": (
        SnapshotBuilder(a=24).add_running("m", "a", 24, pinned=True).add_pending("w", 8, 99),
        {"w": "pinned"},
    ),
    "a model that has just woken answers first": (
        SnapshotBuilder(a=24).add_running("m", "a", 24, protected=True).add_pending("w", 8, 99),
        {"w": ("a", (0,), ())},
    ),
    "an extra replica goes before an idle model": (
        SnapshotBuilder(a=24, b=24, c=24)
        .add_running("m", "a", 24, idle=0)
        .add_running("m", "b", 24, extra=True)
        .add_running("n", "c", 24)
        .add_pending("w", 24),
        {"w": ("b", (0,), ())},
    ),
    "a kernel's memory is allocated": (
        SnapshotBuilder(a="2x24").add_process("a", 0, 22).add_pending("w", 8),
        {"w": ("a", (1,), ())},
    ),
    "an uncontended GPU is preferred": (
        SnapshotBuilder(a=24, b=24).add_process("a", 0, 22).add_pending("w", 1),
        {"w": ("b", (0,), ())},
    ),
    "the holder is named": (
        SnapshotBuilder(a=24).add_process("a", 0, 22).add_pending("w", 8),
        {"w": "this kernel holds 22 GiB of GPU 0 on a"},
    ),
    "a whole GPU beside an idle context": (
        SnapshotBuilder(a=24).add_process("a", 0, 0.5).add_pending("w", 24),
        {"w": ("a", (0,), ())},
    ),
    "24 fits a GPU of 24,564 MiB": (SnapshotBuilder(a=24564 / 1024, b=80).add_pending("w", 24), {"w": ("a", (0,), ())}),
    "24 fits a GPU of 23,028 MiB": (SnapshotBuilder(a=23028 / 1024, b=80).add_pending("w", 24), {"w": ("a", (0,), ())}),
    "12 does not fit a GPU of 11 GiB": (SnapshotBuilder(a=11, b=80).add_pending("w", 12), {"w": ("b", (0,), ())}),
    "a model that is slow to bring back is kept": (
        SnapshotBuilder(a=24, b=24)
        .add_running("slow", "a", 24, idle=100, resume_cost_s=60)
        .add_running("fast", "b", 24, idle=10)
        .add_pending("w", 24),
        {"w": ("b", (0,), ("fast",))},
    ),
    "a victim with no long call is preferred": (
        SnapshotBuilder(a=24, b=24)
        .add_running("hung", "a", 24, idle=999, in_flight=1, has_long_call=True)
        .add_running("m", "b", 24, in_flight=1)
        .add_pending("w", 24, 30),
        {"w": ("b", (0,), ("m",))},
    ),
    "an idle model yields before a stalled drain": (
        SnapshotBuilder(a=24, b=24)
        .add_running("hung", "a", 24, stalled=True)
        .add_running("m", "b", 24)
        .add_pending("w", 24),
        {"w": ("b", (0,), ("m",))},
    ),
    "a stalled drain is awaited before another long call": (
        SnapshotBuilder(a=24, b=24)
        .add_running("hung", "a", 24, stalled=True)
        .add_running("m", "b", 24, in_flight=1, has_long_call=True)
        .add_pending("w", 24, 30),
        {"w": ("a", (0,), ())},
    ),
    "a resume preempts rather than start elsewhere": (
        SnapshotBuilder(a=24, b=24).add_running("m", "a", 24).add_pending("w", 24, suspended_on="a"),
        {"w": ("a", (0,), ("m",))},
    ),
    "unless a new start is sooner": (
        SnapshotBuilder(a=24, b=24).add_running("m", "a", 24, resume_cost_s=20).add_pending("w", 24, suspended_on="a"),
        {"w": ("b", (0,), ())},
    ),
    "or its GPU is pinned": (
        SnapshotBuilder(a=24, b=24).add_running("m", "a", 24, pinned=True).add_pending("w", 24, suspended_on="a"),
        {"w": ("b", (0,), ())},
    ),
    "an update waits for the smaller GPU that it has vacated": (
        SnapshotBuilder(a=12, b=24).add_running("w", "a", 8, terminating=True).add_pending("w", 8),
        {"w": ("a", (0,), ())},
    ),
    "another model does not": (
        SnapshotBuilder(a=12, b=24).add_running("m", "a", 8, terminating=True).add_pending("w", 8),
        {"w": ("b", (0,), ())},
    ),
    "a tier that has left": (SnapshotBuilder(a=12).add_pending("w", 20), {"w": "a node to join: it needs 20 GiB"}),
}


@pytest.mark.parametrize("name", CASES)
def test_placement_rule(name):
    builder, expected = CASES[name]
    decisions = plan(builder.snapshot, NOW).decisions
    assert decisions.keys() == expected.keys()
    for model, decision in decisions.items():
        if isinstance(expected[model], str):
            assert (decision.assignments, decision.pause) == ((), ())
            assert expected[model] in decision.reason
        else:
            assert (decision.assignments[0].node, decision.assignments[0].gpu_ids, decision.pause) == expected[model]


def test_update_starts_beside_old_instance_if_it_fits():
    def decide(builder):
        decision = plan(builder.snapshot, NOW).decisions["m"]
        return decision.assignments[0].node, decision.ready, decision.vacate, decision.pause

    assert decide(SnapshotBuilder(a=12).add_running("m", "a", 4).add_pending("m", 4)) == ("a", True, False, ())
    assert decide(SnapshotBuilder(a=12).add_running("m", "a", 8).add_pending("m", 8)) == ("a", False, True, ())
    assert decide(
        SnapshotBuilder(a=12).add_running("m", "a", 6, terminating=True).add_running("m", "a", 6).add_pending("m", 6)
    ) == ("a", False, False, ())


@pytest.mark.parametrize(("waiting_gb", "later_gb", "is_ready"), [(8, 4, True), (11, 1, True), (11, 2, False)])
def test_wait_for_stalled_drain_reserves_only_what_it_lacks(waiting_gb, later_gb, is_ready):
    builder = SnapshotBuilder(a=12).add_running("hung", "a", 8, stalled=True)
    builder.add_pending("waiting", waiting_gb, waited=5).add_pending("later", later_gb)
    decisions = plan(builder.snapshot, NOW).decisions
    assert (len(decisions["waiting"].awaited), decisions["waiting"].ready) == (1, False)
    assert decisions["later"].ready == is_ready


def test_extra_replicas_use_free_capacity_only():
    builder = SnapshotBuilder(a=24, b=24, c=24).add_running("idle", "c", 24).add_pending("w", 20, replicas=5)
    decision = plan(builder.snapshot, NOW).decisions["w"]
    assert (sorted(assignment.node for assignment in decision.assignments), decision.pause) == (["a", "b"], ())


def is_within_capacity(node, assignments):
    """The rule itself, apart from the planner's arithmetic."""
    on_gpu = [[assignment for assignment in assignments if gpu in assignment.gpu_ids] for gpu in range(node.gpu_count)]
    gpus_fit = all(sum(get_reserved_mib(s, node) for s in here) <= node.gpu_memory_mib + len(here) for here in on_gpu)
    return gpus_fit and sum(assignment.ram_mib for assignment in assignments) <= node.ram_mib


def fits_without(builder, requirements, without, sizes=None):
    gpus = int(requirements.num_gpus) or int(requirements.vram_gb > 0)
    for node in builder.nodes.values():
        assignments = [
            c.assignment for c in builder.allocations if c.assignment.node == node.id and c.model not in without
        ]
        taken = [
            (
                assignment.gpu_ids,
                get_reserved_mib(assignment, node) if len(assignment.gpu_ids) == 1 else node.gpu_memory_mib,
            )
            for assignment in assignments
        ]
        free = [node.gpu_memory_mib - sum(mib for on, mib in taken if gpu in on) for gpu in range(node.gpu_count)]
        each = max(requirements.vram_gb * 1024 / gpus, node.gpu_memory_mib) if gpus > 1 else requirements.vram_gb * 1024
        enough = sum(mib >= each for mib in free) >= gpus
        ram = node.ram_mib - sum(assignment.ram_mib for assignment in assignments) >= requirements.ram_gb * 1024
        if enough and ram and (sizes is None or node.gpu_memory_mib in sizes):
            return True
    return False


@pytest.mark.parametrize("seed", range(10))
def test_victims_match_brute_force(seed):
    rng, evictions = random.Random(seed), 0
    for _ in range(150):
        builder = generate_grid(rng, rng.randint(1, 3), 12, 0)
        requirements = generate_grid(rng, 1, 0, 1).pending[0].requirements
        decision = plan(builder.add_pending("w", requirements).snapshot, NOW).decisions["w"]
        idle = {m: t.last_used for m, t in builder.running.items() if not (t.pinned or t.protected)}
        idle = {model: used for model, used in idle.items() if NOW - used >= 2}
        subsets = (chosen for size in range(len(idle) + 1) for chosen in itertools.combinations(idle, size))
        ranked = sorted(subsets, key=lambda s: (len(s), sorted((idle[model] for model in s), reverse=True)))
        best = next((chosen for chosen in ranked if fits_without(builder, requirements, chosen)), None)
        assert (set(decision.pause) if decision.assignments else None) == (None if best is None else set(best))
        if best == () and requirements.vram_gb:
            assert not fits_without(
                builder, requirements, (), range(builder.nodes[decision.assignments[0].node].gpu_memory_mib)
            )
        evictions += bool(best)
    assert evictions > 10


@pytest.mark.parametrize("seed", range(10))
def test_plan_neither_overcommits_nor_pauses_protected_models(seed):
    rng = random.Random(seed)
    for _ in range(100):
        builder = generate_grid(rng, rng.randint(1, 6), 25, rng.randint(1, 8))
        decisions = plan(builder.snapshot, NOW).decisions
        paused = [model for decision in decisions.values() for model in decision.pause]
        assert len(paused) == len(set(paused))
        for pending in builder.pending:
            for running in (builder.running[model] for model in decisions[pending.model].pause):
                assert not (running.pinned or running.protected)
                assert NOW - running.last_used >= 2 or NOW - pending.since >= 30
        for node in builder.nodes.values():
            held = [
                (allocation.model, allocation.assignment)
                for allocation in builder.allocations
                if allocation.assignment.node == node.id
            ]
            here = [
                decision
                for decision in decisions.values()
                if decision.assignments and decision.assignments[0].node == node.id
            ]
            assert is_within_capacity(
                node, [assignment for _, assignment in held] + [d.assignments[0] for d in here if d.ready]
            )
            promised = [d.assignments[0] for d in here if "to respond first" not in d.reason]
            assert is_within_capacity(
                node, [assignment for model, assignment in held if model not in paused] + promised
            )


def test_preview_has_verdicts_and_selectors():
    builder = SnapshotBuilder(a=12, b=24, c=40, d=48, e="2x80").add_running("m", "b", 20).add_running("n", "d", 40)
    preview = preview_placement(builder.snapshot, NOW, create_requirements(16), 1, "w")
    assert [(t.gpu_memory_mib // 1024, t.free_mib // 1024, t.verdict, t.pauses) for t in preview.tiers] == [
        (24, 4, "fits after pausing", ("m",)),
        (40, 40, "chosen", ()),
        (48, 8, "fits after pausing", ("n",)),
        (80, 160, "fallback", ()),
        (12, 12, "too small", ()),
    ]
    assert preview.label_selector == {"ray.io/node-id": "c", "vram_mib": "40960"}
    assert [option["label_selector"].get("vram_mib") for option in preview.fallback_strategy] == [
        "24576",
        "49152",
        "163840",
    ]


@pytest.mark.parametrize(
    ("requirements", "message"),
    [
        (create_requirements(20), "needs 20 GiB on one GPU; the largest is 12 GiB (a)"),
        (create_requirements(30, num_gpus=2), "needs 15 GiB on each of 2 GPUs"),
        (create_requirements(num_gpus=3), "needs 3 GPUs on one node; the most is 2 (a)"),
        (create_requirements(ram_gb=65), "the nearest has 64 GiB RAM"),
    ],
)
def test_infeasible_requirements_are_refused_with_numbers(requirements, message):
    with pytest.raises(DoesNotFit) as refusal:
        preview_placement(SnapshotBuilder(a="2x12").snapshot, NOW, requirements, 1, "w")
    assert message in str(refusal.value)


@pytest.mark.parametrize(
    ("label", "size_mib"), [("49152", 24576), ("lots", 0), ("-1", 0), ("", 0), ("4e4", 0), ("²", 0)]
)
def test_gpu_size_is_read_from_valid_label_only(label, size_mib):
    row = {"NodeID": "n", "NodeManagerHostname": "h", "NodeManagerAddress": "", "Resources": {"GPU": 2}}
    assert parse_node(row | {"Labels": {"vram_mib": label}}).gpu_memory_mib == size_mib


def test_replicas_use_gpus_of_different_sizes():
    decision = plan(SnapshotBuilder(a=12, b=80).add_pending("w", 8, replicas=2).snapshot, NOW).decisions["w"]
    assert [(a.node, a.vram_mib, a.share) for a in decision.assignments] == [("a", 8192, 6666), ("b", 8192, 1000)]
