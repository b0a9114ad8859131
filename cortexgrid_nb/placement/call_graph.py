"""Models that call models. A caller keeps its resources while it waits, so each call chain must fit at once."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from cortexgrid_nb.placement.fit import Capacity, create_request
from cortexgrid_nb.placement.snapshot import Allocation, CallNode, Node, ResourceAssignment
from cortexgrid_nb.records import ModelRequirements, format_gib

type CallGraph = Mapping[str, CallNode]
MAX_GPU_COMBINATIONS = 70


def find_descendants(graph: CallGraph, model: str) -> set[str]:
    descendants, stack = set[str](), [model]
    while stack:
        if node := graph.get(stack.pop()):
            stack += [callee for callee in node.callees if callee not in descendants]
            descendants.update(node.callees)
    return descendants


def find_cycle(graph: CallGraph, model: str) -> list[str] | None:
    """Return a shortest chain of calls from `model` back to itself."""
    chains, visited = [[model]], set()
    for chain in chains:
        for callee in graph[chain[-1]].callees if chain[-1] in graph else ():
            if callee == model:
                return [*chain, model]
            if callee not in visited:
                visited.add(callee)
                chains.append([*chain, callee])
    return None


def iterate_assignments(capacity: Capacity, requirements: ModelRequirements) -> Iterator[ResourceAssignment]:
    """Yield each way in which `requirements` fit what is free on one node."""
    request = create_request(requirements, capacity.node.gpu_memory_mib)
    if request and capacity.has_host_resources(request):
        single_gpus = (request._replace(gpu_count=1, gpu_ids=(gpu_id,)) for gpu_id in range(capacity.node.gpu_count))
        fitting = [gpu_ids[0] for single in single_gpus if (gpu_ids := capacity.find_gpus(single))]
        for gpu_ids in itertools.islice(itertools.combinations(fitting, request.gpu_count), MAX_GPU_COMBINATIONS):
            yield capacity.create_assignment(request, gpu_ids)


class ChainChecker:
    """The grid with only the allocations that no callee can preempt: the `fixed` ones, and those of `holders`."""

    def __init__(self, graph: CallGraph, nodes: Sequence[Node], fixed: Iterable[Allocation] = ()) -> None:
        self._graph = graph
        self.capacities = {node.id: Capacity(node) for node in nodes}
        self.holders: dict[str, list[ResourceAssignment]] = defaultdict(list)
        self._placed: set[str | None] = set()
        for allocation in fixed:
            self._placed.add(allocation.model)
            self._allocate([allocation.assignment], 1)

    def add_holder(self, model: str, assignments: Collection[ResourceAssignment]) -> None:
        self.holders[model] += assignments
        self._allocate(assignments, 1)

    def remove_holder(self, model: str) -> list[ResourceAssignment]:
        assignments = self.holders.pop(model, [])
        self._allocate(assignments, -1)
        return assignments

    def find_deadlocked(self) -> set[str]:
        """Return the holders that can never finish a call. This is the banker's algorithm."""
        finished = {}
        while model := next((model for model in self.holders if self._can_finish(model, ())), None):
            finished[model] = self.remove_holder(model)
        deadlocked = set(self.holders)
        for model, assignments in finished.items():
            self.add_holder(model, assignments)
        return deadlocked

    def is_safe(self, model: str, assignment: ResourceAssignment, deadlocked: set[str]) -> bool:
        """Return whether `model` can also hold `assignment`, with no holder deadlocked beyond `deadlocked`."""
        previous = self.remove_holder(model)
        self.add_holder(model, [*previous, assignment])
        is_safe = self.find_deadlocked() <= deadlocked - {model}
        self.remove_holder(model)
        if previous:
            self.add_holder(model, previous)
        return is_safe

    def can_run(self, model: str, chain: tuple[str, ...] = ()) -> bool:
        """Return whether `model` can be placed so that each of its callees can run in turn."""
        if model not in self._graph or model in chain:
            return True  # the call fails at once, or its depth is up to the model
        if model in self._placed or model in self.holders:
            return self._can_finish(model, chain)
        tried = set()
        for capacity in self.capacities.values():
            gpus = sorted(zip(capacity.shares, capacity.vram_mib, strict=True))
            free = (capacity.node.gpu_memory_mib, capacity.cpus, capacity.ram_mib, *gpus)
            for assignment in iterate_assignments(capacity, self._graph[model].requirements):
                if (signature := (free, *(capacity.shares[gpu_id] for gpu_id in assignment.gpu_ids))) not in tried:
                    tried.add(signature)
                    capacity.allocate(assignment)
                    can_finish = self._can_finish(model, chain)
                    capacity.allocate(assignment, -1)
                    if can_finish:
                        return True
        return False

    def _can_finish(self, model: str, chain: tuple[str, ...]) -> bool:
        return all(self.can_run(callee, (*chain, model)) for callee in self._graph[model].callees)

    def _allocate(self, assignments: Iterable[ResourceAssignment], sign: int) -> None:
        for assignment in assignments:
            if assignment.node in self.capacities:
                self.capacities[assignment.node].allocate(assignment, sign)


def explain_infeasible_chain(graph: CallGraph, nodes: Sequence[Node], model: str) -> str | None:
    """Return why not even an empty grid could run a call chain through `model`, with the numbers; None if it could."""
    roots = [model, *(other for other in graph if model in find_descendants(graph, other))]
    root = next((root for root in roots if not ChainChecker(graph, nodes).can_run(root)), None)
    if root is None:
        return None
    involved = {name: graph[name] for name in (root, *sorted(find_descendants(graph, root))) if name in graph}
    for caller, node in list(involved.items()):  # drop each call that is not needed for the failure
        for callee in node.callees:
            callees = tuple(other for other in involved[caller].callees if other != callee)
            smaller = involved | {caller: CallNode(node.requirements, callees)}
            if not ChainChecker(smaller, nodes).can_run(root):
                involved = smaller
    calls = [
        f"{caller} ({involved[caller].requirements}) calls {callee} ({involved[callee].requirements})"
        for caller in (root, *sorted(find_descendants(involved, root)))
        for callee in involved[caller].callees
    ]
    gpus = [f"{node.gpu_count} x {format_gib(node.gpu_memory_mib)}" for node in nodes if node.gpu_count]
    return (
        f"{'; '.join(calls) or root}. A caller keeps its resources while it waits, and these do not fit together on "
        f"the grid's GPUs ({', '.join(gpus[:8]) or 'none'}), CPUs and RAM. "
        "Call the models from a class that needs no GPU"
    )
