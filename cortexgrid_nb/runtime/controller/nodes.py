"""The live nodes, and the resources on them that work outside this grid holds."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from cortexgrid_nb.placement.fit import get_reserved_mib
from cortexgrid_nb.placement.snapshot import WHOLE, Allocation, Node, ResourceAssignment
from cortexgrid_nb.runtime.backend import Clock, NodeResources
from cortexgrid_nb.runtime.controller.leases import RESOURCE_PROPAGATION_DELAY_S, LeaseManager
from cortexgrid_nb.runtime.controller.state import Replica
from cortexgrid_nb.runtime.messages import NodeReport

MIN_UNATTRIBUTED_MIB = 256
"""The driver's own bookkeeping is smaller than this."""
RAY_WORK = "other Ray work"


class NodeTracker:
    def __init__(self, clock: Clock, leases: LeaseManager) -> None:
        self._clock, self._leases = clock, leases
        self.nodes: dict[str, Node] = {}
        self.reports: dict[str, NodeReport] = {}
        self.drained_names: Collection[str] = ()
        self._advertised: dict[str, Node] = {}
        self._host_allocations: dict[str, Allocation] = {}
        self._process_allocations: dict[str, list[Allocation]] = {}
        self._unattributed_mib: dict[tuple[str, int], int] = {}
        self.changed_at: dict[str, float] = defaultdict(float)
        """When a replica last started, exited, was suspended or resumed on each node."""

    @property
    def gpu_node_ids(self) -> list[str]:
        return [node.id for node in self._advertised.values() if node.gpu_count]

    def observe_resources(self, readings: Sequence[NodeResources], replicas: Sequence[Replica], read_at: float) -> None:
        self._advertised = {reading.node.id: reading.node for reading in readings}
        self.reports = {node_id: report for node_id, report in self.reports.items() if node_id in self._advertised}
        self._update_nodes()
        for reading in readings:
            node = reading.node
            self._leases.observe_free_gpus(node, reading.free_gpus, read_at)
            # While replicas start and exit, the difference would be mistaken for other work.
            if self._is_settled(node.id, read_at):
                specs = [replica.status.spec.assignment for replica in replicas if replica.node == node.id]
                cpus = node.cpus - reading.free_cpus - sum(spec.cpus for spec in specs)
                ram_mib = node.ram_mib - reading.free_ram_mib - sum(spec.ram_mib for spec in specs)
                # Ray may round each of ours by one unit.
                cpus, ram_mib = (amount if amount > len(specs) + 1 else 0 for amount in (cpus, ram_mib))
                assignment = ResourceAssignment(node.id, cpus=cpus, ram_mib=ram_mib)
                self._host_allocations[node.id] = Allocation(assignment, holder=RAY_WORK)

    def observe_report(self, node_id: str, report: NodeReport, replicas: Sequence[Replica]) -> None:
        """`replicas` are those on this node."""
        self.reports[node_id] = report
        self._update_nodes()
        # The monitor does not know a replica that has started since it was asked.
        roots = {replica.status.process.pid for replica in replicas}
        own_pids = report.replica_pids | roots | {pid for pid, pids in report.ancestor_pids.items() if roots & pids}
        allocations = self._process_allocations[node_id] = []
        for gpu_id, gpu in enumerate(report.gpus):
            visible = {pid: mib for pid, mib in gpu.process_mib.items() if pid in report.process_names}
            for pid, mib in visible.items():
                if pid not in own_pids:
                    holder = f"{report.process_names[pid]} (pid {pid})"
                    allocations.append(
                        Allocation(ResourceAssignment(node_id, (gpu_id,), 0, mib), holder=holder, holder_pid=pid)
                    )
            if gpu.error:
                allocations.append(self._allocate_whole_gpu(node_id, gpu_id, f"a fault ({gpu.error})"))
            # In a container NVML lists no process, or ids of another namespace, so the replicas' own figures are used.
            unlisted_mib = sum(
                replica.status.vram_mib or replica.assignment.vram_mib
                for replica in replicas
                if replica.assignment
                and gpu_id in replica.assignment.gpu_ids
                and replica.holds_gpu
                and own_pids.isdisjoint(visible)
                and replica.status.has_gpu_context
            )
            unattributed_mib = gpu.used_mib - sum(visible.values()) - unlisted_mib
            if self._is_settled(node_id, self._clock.now()):
                self._unattributed_mib[node_id, gpu_id] = unattributed_mib
            elif (node_id, gpu_id) in self._unattributed_mib:
                self._unattributed_mib[node_id, gpu_id] = min(unattributed_mib, self._unattributed_mib[node_id, gpu_id])

    def iterate_external_allocations(self) -> Iterator[Allocation]:
        for node in self.nodes.values():
            host = self._host_allocations.get(node.id)
            if host and (host.assignment.cpus or host.assignment.ram_mib):
                yield host
            for gpu_id in self._leases.list_external_gpus(node):
                yield self._allocate_whole_gpu(node.id, gpu_id, RAY_WORK)
            processes = self._process_allocations.get(node.id, ())
            yield from (allocation for allocation in processes if allocation.assignment.gpu_ids[0] < node.gpu_count)
            for gpu_id in range(node.gpu_count):
                if (mib := self._unattributed_mib.get((node.id, gpu_id), 0)) >= MIN_UNATTRIBUTED_MIB:
                    yield Allocation(
                        ResourceAssignment(node.id, (gpu_id,), 0, mib), holder="another process", holder_pid=-1
                    )

    def set_drained_names(self, names: Collection[str]) -> None:
        if names != self.drained_names:
            self.drained_names = names
            self._update_nodes()

    def list_names(self, node_id: str) -> set[str]:
        """Return each name that means the node: its own, its id and its machine's."""
        node, report = self._advertised[node_id], self.reports.get(node_id)
        return {node.name, node.id, *([report.machine.hostname] if report else ())}

    def get_reserved_mib(self, assignment: ResourceAssignment) -> int:
        return get_reserved_mib(assignment, self.nodes[assignment.node])

    def get_gpu_uuids(self, assignment: ResourceAssignment) -> tuple[str, ...]:
        return tuple(self.reports[assignment.node].gpu_uuids[gpu_id] for gpu_id in assignment.gpu_ids)

    def _allocate_whole_gpu(self, node_id: str, gpu_id: int, holder: str) -> Allocation:
        size_mib = self.nodes[node_id].gpu_memory_mib if node_id in self.nodes else 0
        return Allocation(ResourceAssignment(node_id, (gpu_id,), WHOLE, size_mib), holder=holder)

    def _is_settled(self, node_id: str, at: float) -> bool:
        return at > self.changed_at[node_id] + 2 * RESOURCE_PROPAGATION_DELAY_S

    def _update_nodes(self) -> None:
        """A node offers its GPUs once its monitor has named them, and their size is known."""
        nodes = {}
        for node in self._advertised.values():
            report = self.reports.get(node.id)
            measured_mib = min((gpu.total_mib for gpu in report.gpus if not gpu.error), default=0) if report else 0
            size_mib = node.gpu_memory_mib or measured_mib
            gpu_count = min(node.gpu_count, len(report.gpu_uuids)) if report and size_mib else 0
            is_drained = not self.list_names(node.id).isdisjoint(self.drained_names)
            size_mib = size_mib if gpu_count else 0
            nodes[node.id] = replace(node, gpu_count=gpu_count, gpu_memory_mib=size_mib, is_drained=is_drained)
        self.nodes = nodes
