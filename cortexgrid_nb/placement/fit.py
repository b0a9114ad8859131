"""Whether one replica fits on one node, and on which GPUs."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

from cortexgrid_nb.placement.selectors import LOCAL_NODE_NAME
from cortexgrid_nb.placement.snapshot import WHOLE, Allocation, Node, ResourceAssignment
from cortexgrid_nb.records import ModelRequirements, format_gib

GIB_PER_GB = 1e9 / 2**30
EXTERNAL_TOLERANCE_MIB = 1024
"""An idle CUDA context or a display server does not keep a model that needs a whole GPU from it."""


class ResourceRequest(NamedTuple):
    """Requirements converted to the amounts that one GPU size must supply."""

    gpu_count: int
    share: int
    vram_mib: int
    cpus: int
    ram_mib: int
    gpu_ids: tuple[int, ...] | None = None
    """Set for a suspended replica, which can resume on these GPUs only."""

    @classmethod
    def from_assignment(cls, assignment: ResourceAssignment) -> ResourceRequest:
        amounts = (assignment.share, assignment.vram_mib, assignment.cpus, assignment.ram_mib)
        return cls(len(assignment.gpu_ids), *amounts, assignment.gpu_ids)


def count_gpus(requirements: ModelRequirements) -> int:
    return max(math.ceil(requirements.num_gpus), int(requirements.vram_gb > 0))


def get_nominal_size_mib(gpu_memory_mib: int) -> int:
    """Return the size under which a GPU is sold: one of "24 GB" reports between 23,028 and 24,576 MiB."""
    multiple_of_4_gib = math.ceil(gpu_memory_mib / 4096) * 4096
    if multiple_of_4_gib * GIB_PER_GB <= gpu_memory_mib:
        return multiple_of_4_gib
    return math.ceil(gpu_memory_mib / 1024) * 1024


@lru_cache(maxsize=4096)
def create_request(requirements: ModelRequirements, gpu_memory_mib: int) -> ResourceRequest | None:
    """Return what `requirements` take on GPUs of this size, or None if they are too small.

    `share` divides a GPU among the grid's models, and is rounded down so that three thirds fill it. `vram_mib` is
    the memory that must really be free. A share with no stated size needs half of its memory to be free.
    """
    gpu_count = count_gpus(requirements)
    cpus, ram_mib = round(requirements.num_cpus * WHOLE), math.ceil(requirements.ram_gb * 1024)
    if not gpu_count:
        return ResourceRequest(0, 0, 0, cpus, ram_mib)
    vram_mib = math.ceil(requirements.vram_gb * 1024 / gpu_count)
    if not gpu_memory_mib or vram_mib > get_nominal_size_mib(gpu_memory_mib):
        return None
    share = min(max(int(requirements.num_gpus * WHOLE), vram_mib * WHOLE // gpu_memory_mib, 1), WHOLE)
    if vram_mib >= gpu_memory_mib:
        vram_mib = max(gpu_memory_mib - EXTERNAL_TOLERANCE_MIB, gpu_memory_mib // 2)
    return ResourceRequest(gpu_count, share, vram_mib or share * gpu_memory_mib // (2 * WHOLE), cpus, ram_mib)


def get_reserved_mib(assignment: ResourceAssignment, node: Node) -> int:
    """Return the memory of each of its GPUs that an assignment keeps from other models."""
    return max(assignment.vram_mib, round(assignment.share * node.gpu_memory_mib / WHOLE))


class Capacity:
    """What is free on a node."""

    __slots__ = ("contended", "cpus", "node", "ram_mib", "shares", "vram_mib")

    def __init__(self, node: Node, allocations: Iterable[Allocation] = ()) -> None:
        self.node = node
        self.shares = [WHOLE] * node.gpu_count
        self.vram_mib = [node.gpu_memory_mib] * node.gpu_count
        self.cpus, self.ram_mib = node.cpus, node.ram_mib
        self.contended: set[int] = set()
        """GPUs on which a process outside the grid holds memory, and may allocate more."""
        for allocation in allocations:
            self.allocate(allocation.assignment)
            if allocation.model is None and allocation.assignment.vram_mib > EXTERNAL_TOLERANCE_MIB:
                self.contended.update(allocation.assignment.gpu_ids)

    def copy(self) -> Capacity:
        duplicate = Capacity(self.node)
        duplicate.shares, duplicate.vram_mib = self.shares.copy(), self.vram_mib.copy()
        duplicate.cpus, duplicate.ram_mib, duplicate.contended = self.cpus, self.ram_mib, self.contended
        return duplicate

    def allocate(self, assignment: ResourceAssignment, sign: int = 1) -> None:
        """`sign=-1` releases the assignment."""
        for gpu_id in assignment.gpu_ids:
            self.shares[gpu_id] -= assignment.share * sign
            self.vram_mib[gpu_id] -= assignment.vram_mib * sign
        self.cpus -= assignment.cpus * sign
        self.ram_mib -= assignment.ram_mib * sign

    def has_host_resources(self, request: ResourceRequest) -> bool:
        has_resources = request.cpus <= max(self.cpus, 0) and request.ram_mib <= max(self.ram_mib, 0)
        return has_resources and not self.node.is_drained

    def find_gpus(self, request: ResourceRequest) -> tuple[int, ...] | None:
        """Return the fullest GPUs that fit `request`, uncontended ones first, or None."""
        if not self.has_host_resources(request):
            return None
        if not request.gpu_count:
            return ()
        if max(self.shares, default=0) < request.share:
            return None
        candidates = range(self.node.gpu_count) if request.gpu_ids is None else request.gpu_ids
        fitting = sorted(
            (gpu_id in self.contended, self.shares[gpu_id], gpu_id)
            for gpu_id in candidates
            if self.shares[gpu_id] >= request.share and self.vram_mib[gpu_id] >= request.vram_mib
        )
        if len(fitting) < request.gpu_count:
            return None
        return tuple(sorted(gpu_id for *_, gpu_id in fitting[: request.gpu_count]))

    def find_gpus_without(
        self, request: ResourceRequest, released: Sequence[ResourceAssignment]
    ) -> tuple[int, ...] | None:
        for assignment in released:
            self.allocate(assignment, -1)
        gpu_ids = self.find_gpus(request)
        for assignment in released:
            self.allocate(assignment)
        return gpu_ids

    def create_assignment(self, request: ResourceRequest, gpu_ids: tuple[int, ...]) -> ResourceAssignment:
        return ResourceAssignment(self.node.id, gpu_ids, request.share, request.vram_mib, request.cpus, request.ram_mib)


def could_fit(node: Node, requirements: ModelRequirements) -> bool:
    request = create_request(requirements, node.gpu_memory_mib)
    if request is None:
        return False
    return request.gpu_count <= node.gpu_count and request.cpus <= node.cpus and request.ram_mib <= node.ram_mib


SIMULATION_HINT = "simulate GPUs: `cortexgrid-nb down`, then `cortexgrid-nb up --simulate 12,24`"


def explain_refusal(nodes: Sequence[Node], requirements: ModelRequirements) -> str | None:
    """Like `explain_infeasible`, except that under Ray's autoscaler a model may wait for a node."""
    return None if any(node.is_autoscaled for node in nodes) else explain_infeasible(nodes, requirements)


def explain_infeasible(nodes: Sequence[Node], requirements: ModelRequirements) -> str | None:
    """Return why not even an empty grid could fit a replica, with the numbers; None if it could."""
    if any(could_fit(node, requirements) for node in nodes):
        return None
    if not nodes:
        return "the grid has no live node"
    if gpu_count := count_gpus(requirements):
        widest = max(nodes, key=lambda node: node.gpu_count)
        if not widest.gpu_count:
            if widest.is_autoscaled:
                return f"needs {requirements}, and Ray's autoscaler has not yet started a node with a GPU"
            hint = SIMULATION_HINT if widest.name == LOCAL_NODE_NAME else "add a machine with `cortexgrid-nb join`"
            return f"needs {requirements}, and the grid has no GPU; drop the GPU requirement, or {hint}"
        if widest.gpu_count < gpu_count:
            return f"needs {gpu_count} GPUs on one node; the most is {widest.gpu_count} ({widest.name})"
        nodes = [node for node in nodes if node.gpu_count >= gpu_count]
        largest = max(nodes, key=lambda node: node.gpu_memory_mib)
        nodes = [node for node in nodes if create_request(requirements, node.gpu_memory_mib)]
        if not nodes:
            where = "one GPU" if gpu_count == 1 else f"each of {gpu_count} GPUs"
            return (
                f"needs {format_gib(requirements.vram_gb * 1024 / gpu_count)} on {where}; "
                f"the largest is {format_gib(largest.gpu_memory_mib)} ({largest.name})"
            )
    nearest = max(nodes, key=lambda node: node.ram_mib if requirements.ram_gb else node.cpus)
    return (
        f"needs {requirements} on one node; the nearest has {format_gib(nearest.ram_mib)} RAM "
        f"and {nearest.cpus / WHOLE:g} CPU ({nearest.name})"
    )
