"""Snapshots for the planner, written by hand or generated at random."""

from cortexgrid_nb import ModelRequirements
from cortexgrid_nb.placement.fit import Capacity, create_request
from cortexgrid_nb.placement.snapshot import (
    WHOLE,
    Allocation,
    Node,
    PendingModel,
    ResourceAssignment,
    RunningModel,
    Snapshot,
)

NOW = 10_000.0


def create_requirements(vram_gb=0, **others):
    return vram_gb if isinstance(vram_gb, ModelRequirements) else ModelRequirements(vram_gb=vram_gb, **others)


class SnapshotBuilder:
    """`SnapshotBuilder(a=12, b="2x24")` has two nodes, each with 8 CPUs and 64 GiB of RAM."""

    def __init__(self, **nodes):
        self.nodes, self.allocations, self.running, self.pending = {}, [], {}, []
        for name, size in nodes.items():
            count, _, gib = str(size).rpartition("x")
            size_mib = round(float(gib) * 1024)
            self.nodes[name] = Node(name, name, "", int(count or bool(size_mib)), size_mib, 8 * WHOLE, 64 * 1024)
        self._capacities = {name: Capacity(node) for name, node in self.nodes.items()}

    def try_add_running(
        self, model, node, requirements, idle=100, extra=False, terminating=False, stalled=False, **state
    ):
        capacity, request = self._capacities[node], create_request(requirements, self.nodes[node].gpu_memory_mib)
        if request is None or (gpu_ids := capacity.find_gpus(request)) is None:
            return False
        capacity.allocate(assignment := capacity.create_assignment(request, gpu_ids))
        holder = "" if model else "other work"
        self.allocations.append(Allocation(assignment, model, extra, terminating, stalled, holder))
        if model and not (extra or stalled):
            self.running[model] = RunningModel(NOW - idle, **state)
        return True

    def add_running(self, model, node, requirements, **options):
        assert self.try_add_running(model, node, create_requirements(requirements), **options)
        return self

    def add_process(self, node, gpu_id, gib):
        """A process outside the grid that holds GPU memory."""
        assignment = ResourceAssignment(node, (gpu_id,), 0, round(gib * 1024))
        self._capacities[node].allocate(assignment)
        self.allocations.append(Allocation(assignment, holder="this kernel", holder_pid=1))
        return self

    def add_pending(self, model, requirements, waited=0, replicas=1, suspended_on=None, resume_gain_s=10):
        requirements, suspended_at = create_requirements(requirements), None
        if suspended_on:
            node = self.nodes[suspended_on]
            suspended_at = Capacity(node).create_assignment(create_request(requirements, node.gpu_memory_mib), (0,))
        self.pending.append(PendingModel(model, requirements, NOW - waited, replicas, suspended_at, resume_gain_s))
        return self

    @property
    def snapshot(self):
        return Snapshot(tuple(self.nodes.values()), tuple(self.allocations), self.running, tuple(self.pending))


def generate_requirements(rng):
    if rng.random() < 0.1:
        return create_requirements(rng.choice([20, 40]), num_gpus=2)
    return create_requirements(rng.choice([0, 1, 2, 4, 4, 6, 8, 11, 12, 20, 24]), ram_gb=rng.choice([0, 0, 0, 8, 30]))


def generate_grid(rng, node_count, model_count, pending_count):
    builder = SnapshotBuilder(**{f"n{n}": rng.choice([12, 16, 24, "2x12", "2x24", "2x80"]) for n in range(node_count)})
    names = list(builder.nodes)
    for index in range(model_count):
        requirements, name = generate_requirements(rng), None if rng.random() < 0.05 else f"m{index}"
        state = {
            "idle": rng.uniform(0, 1) if rng.random() < 0.2 else rng.uniform(3, 900),
            "pinned": rng.random() < 0.1,
            "protected": rng.random() < 0.05,
        }
        any(builder.try_add_running(name, rng.choice(names), requirements, **state) for _ in range(5))
    for index in range(pending_count):
        builder.add_pending(f"w{index}", generate_requirements(rng), rng.choice([0, 5, 40]) + rng.random())
    return builder
