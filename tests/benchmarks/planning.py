"""The planner alone, on random grids with a queue."""

import random
import timeit

from support.snapshots import NOW, generate_grid

from cortexgrid_nb.placement.plan import plan


def measure_plans(_directory):
    for nodes in (200, 2000):
        snapshots = [generate_grid(random.Random(seed), nodes, 5 * nodes, nodes // 4).snapshot for seed in range(7)]
        times = [min(timeit.repeat(lambda s=snapshot: plan(s, NOW), number=1, repeat=3)) for snapshot in snapshots]
        yield "alone", "time", f"one plan: {nodes:,} nodes, {5 * nodes:,} models, {nodes // 4} waiting", times
