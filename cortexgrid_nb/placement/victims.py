"""Which models to pause so that one replica fits: the fewest, and of those the least worth keeping."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from cortexgrid_nb.placement.cluster_state import ClusterState, NodeState
from cortexgrid_nb.placement.fit import Capacity, ResourceRequest, create_request
from cortexgrid_nb.placement.snapshot import Allocation, ResourceAssignment
from cortexgrid_nb.records import ModelRequirements

# Beyond this many subsets of one size, the search returns a minimal set that may not be the smallest.
MAX_SUBSETS = 2000


class Preemption(NamedTuple):
    cost: tuple[int, list[float], int, int]
    assignment: ResourceAssignment
    pause: tuple[str, ...]
    shrink: tuple[Allocation, ...]


def get_retention_score(idle_s: float, resume_cost_s: float) -> float:
    """Return a score that is higher for a model that was used more recently, or takes longer to bring back."""
    return -idle_s / (1 + round(resume_cost_s))


def find_cheapest_preemption(
    cluster: ClusterState, requirements: ModelRequirements, candidates: Mapping[str, float]
) -> Preemption | None:
    """`candidates` maps the models that may be paused to their retention scores, lowest first."""
    best: Preemption | None = None
    for state, lowest_score in _iterate_nodes(cluster, candidates):
        max_victims = len(candidates)
        if best:
            # No later node has a model with a lower score, so from here on only a smaller set can win.
            max_victims = len(best.pause)
            if best.pause and lowest_score > best.cost[1][0]:
                max_victims -= 1
            if max_victims == 0 and lowest_score > -math.inf:
                break
        request = create_request(requirements, state.node.gpu_memory_mib)
        if request and request.gpu_count <= state.node.gpu_count:
            preemption = find_preemption_on_node(state, request, candidates, max_victims)
            if preemption and (best is None or preemption.cost < best.cost):
                best = preemption
    return best


def _iterate_nodes(cluster: ClusterState, candidates: Mapping[str, float]) -> Iterator[tuple[NodeState, float]]:
    """Yield the nodes that have extra replicas, then the others by their lowest retention score."""
    visited: set[str] = set()
    extras = ((allocation, -math.inf) for allocation in cluster.extras)
    others = ((a, score) for model, score in candidates.items() for a in cluster.allocations_by_model[model])
    for allocation, score in itertools.chain(extras, others):
        if allocation.assignment.node not in visited:
            visited.add(allocation.assignment.node)
            yield cluster.nodes[allocation.assignment.node], score


def find_preemption_on_node(
    state: NodeState, request: ResourceRequest, candidates: Mapping[str, float], max_victims: int
) -> Preemption | None:
    capacity = state.soon
    active = [allocation for allocation in state.allocations if not (allocation.stalled or allocation.job)]
    extras = [allocation for allocation in active if allocation.extra]
    spare = [allocation.assignment for allocation in extras]
    primaries = {a.model: a.assignment for a in active if a.model and not a.extra and a.model in candidates}
    if (
        not extras
        and _get_max_free_share(capacity, primaries.values(), max_victims) < request.share * request.gpu_count
    ):
        return None

    def fits_without(models: tuple[str, ...]) -> bool:
        return capacity.find_gpus_without(request, spare + [primaries[model] for model in models]) is not None

    def get_scores(models: tuple[str, ...]) -> list[float]:
        return sorted((candidates[model] for model in models), reverse=True)

    options: list[tuple[str, ...]] = [()] if extras and fits_without(()) else []
    for pool, min_victims in () if options else _iterate_pools(state, request, primaries, spare):
        for count in range(min_victims, min(max_victims, len(pool)) + 1):
            if math.comb(len(pool), count) > MAX_SUBSETS:
                minimal = tuple(sorted(pool, key=lambda model: (primaries[model].share, -candidates[model])))
                for model in minimal:
                    if fits_without(smaller := tuple(other for other in minimal if other != model)):
                        minimal = smaller
                victims = minimal if fits_without(minimal) else None
            else:
                victims = next(filter(fits_without, sorted(itertools.combinations(pool, count), key=get_scores)), None)
            if victims:
                options.append(victims)
                max_victims = len(victims)
                break
    if not options:
        return None
    pause = min(options, key=lambda models: (len(models), get_scores(models)))
    released = [allocation.assignment for allocation in active if allocation.model in pause]
    shrink = [allocation for allocation in extras if allocation.model not in pause]
    for allocation in shrink.copy():
        others = [other for other in shrink if other is not allocation]
        if capacity.find_gpus_without(request, released + [other.assignment for other in others]) is not None:
            shrink = others
    gpu_ids = capacity.find_gpus_without(request, released + [allocation.assignment for allocation in shrink])
    if gpu_ids is None:
        return None
    cost = (len(pause), get_scores(pause), len(shrink), state.node.gpu_memory_mib)
    return Preemption(cost, capacity.create_assignment(request, gpu_ids), pause, tuple(shrink))


def _get_max_free_share(capacity: Capacity, victims: Iterable[ResourceAssignment], max_count: int) -> int:
    """Return an upper bound over all GPUs together, which rules out most nodes before any subset is tried."""
    shares = sorted([assignment.share * len(assignment.gpu_ids) for assignment in victims], reverse=True)
    return sum(share for share in capacity.shares if share > 0) + sum(shares[:max_count])


def _iterate_pools(
    state: NodeState,
    request: ResourceRequest,
    primaries: Mapping[str, ResourceAssignment],
    spare: list[ResourceAssignment],
) -> Iterator[tuple[list[str], int]]:
    """Yield groups of models within which a smallest set must lie, each with a lower bound on that set's size."""
    capacity = state.soon
    if request.gpu_count != 1 or not capacity.has_host_resources(request):
        if capacity.find_gpus_without(request, [*spare, *primaries.values()]) is not None:
            yield list(primaries), 1
        return
    for gpu_id, free_share in enumerate(capacity.shares):
        pool = [model for model, assignment in primaries.items() if gpu_id in assignment.gpu_ids]
        free_share += sum(assignment.share for assignment in spare if gpu_id in assignment.gpu_ids)
        for count, share in enumerate(sorted([primaries[model].share for model in pool], reverse=True), 1):
            free_share += share
            if free_share >= request.share:
                yield pool, count
                break
