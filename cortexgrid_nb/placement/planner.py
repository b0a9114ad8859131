"""Decides for one pending model at a time where it starts or resumes, and which models it preempts."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace

from cortexgrid_nb.placement.cluster_state import ClusterState
from cortexgrid_nb.placement.fit import ResourceRequest, could_fit, count_gpus, explain_infeasible
from cortexgrid_nb.placement.snapshot import (
    Allocation,
    Decision,
    Node,
    PendingModel,
    ResourceAssignment,
    RunningModel,
    Snapshot,
)
from cortexgrid_nb.placement.victims import (
    Preemption,
    find_cheapest_preemption,
    find_preemption_on_node,
    get_retention_score,
)
from cortexgrid_nb.records import ModelRequirements, format_gib

# Bounds one round's work on a large grid. The pending models behind these are planned in the next round.
MAX_PREEMPTIONS_PER_ROUND = 8


def is_busy(model: RunningModel, snapshot: Snapshot, now: float) -> bool:
    return model.in_flight > 0 or (now - model.last_used < snapshot.policy.idle_after_s and not model.is_between_jobs)


def list_names(names: Iterable[str], max_count: int = 4) -> str:
    names = list(names)
    return ", ".join(names[:max_count]) + (f" and {len(names) - max_count} more" if len(names) > max_count else "")


def describe_external(allocation: Allocation, node: Node) -> str:
    assignment = allocation.assignment
    if not assignment.gpu_ids:
        return f"{allocation.holder} on {node.name}"
    return f"{allocation.holder} holds {format_gib(assignment.vram_mib)} of GPU {assignment.gpu_ids[0]} on {node.name}"


class Planner:
    def __init__(self, snapshot: Snapshot, now: float) -> None:
        self._snapshot, self._now = snapshot, now
        self._cluster = ClusterState(snapshot)
        running = snapshot.running
        scores = [(get_retention_score(now - m.last_used, m.resume_cost_s), name) for name, m in running.items()]
        # Each of these sets of victims contains the next, and is tried after it.
        with_jobs = {allocation.model for allocation in snapshot.allocations if allocation.job}
        self._unpinned = {n: score for score, n in sorted(scores) if not (running[n].pinned or n in with_jobs)}
        self._settled = {name: score for name, score in self._unpinned.items() if not running[name].protected}
        self._yielding = {name: score for name, score in self._settled.items() if not running[name].has_long_call}
        self._idle = {n: score for n, score in self._yielding.items() if not is_busy(running[n], snapshot, now)}
        self._stalled = [allocation for allocation in snapshot.allocations if allocation.stalled]
        self._vacating = {a.model for a in snapshot.allocations if a.terminating and a.assignment.gpu_ids}
        self._preemption_count = 0
        self._blocked_reasons: dict[tuple[ModelRequirements, bool], str] = {}

    def decide_placement(self, pending: PendingModel) -> Decision:
        if pending.suspended_at and (decision := self._decide_resume(pending, pending.suspended_at)):
            return replace(decision, resume=True)
        cluster = self._cluster
        beside = cluster.find_assignment(pending.requirements, now=True)
        own = list(cluster.allocations_by_model[pending.model])
        beside_soon = cluster.find_assignment(pending.requirements, now=False) if own else None
        for allocation in own:
            cluster.evict_allocation(allocation)
        # Once it has vacated its GPU, it waits for that one and takes no larger one.
        may_wait = own or pending.model in self._vacating or not beside
        instead = cluster.find_assignment(pending.requirements, now=False) if may_wait else None
        if beside and not (instead and self._get_gpu_size(instead) < self._get_gpu_size(beside)):
            self._keep_instance(pending.model, own)
            cluster.reserve_assignment(beside)
            return Decision(pending.model, (beside,), ready=True)
        if instead:
            if beside_soon and self._get_gpu_size(beside_soon) <= self._get_gpu_size(instead):
                self._keep_instance(pending.model, own)
                instead, own = beside_soon, []
            released = [allocation.assignment for allocation in own if allocation.assignment.node == instead.node]
            request = ResourceRequest.from_assignment(instead)
            vacate = bool(own) and cluster.nodes[instead.node].now.find_gpus_without(request, released) is not None
            return replace(self._wait_for_release(pending, instead), vacate=vacate)
        decision = self._preempt_victims(pending, cacheable=not own)
        if not decision.assignments:
            for allocation in own:
                cluster.restore_allocation(allocation)
        return decision

    def assign_extras(self, model: str, requirements: ModelRequirements, count: int) -> tuple[ResourceAssignment, ...]:
        assignments: list[ResourceAssignment] = []
        while len(assignments) < count and (assignment := self._cluster.find_assignment(requirements, now=True)):
            if not self._admit_extra(model, assignment):
                break
            self._cluster.reserve_assignment(assignment)
            assignments.append(assignment)
        return tuple(assignments)

    def _admit_extra(self, model: str, assignment: ResourceAssignment) -> bool:
        return True

    def _decide_resume(self, pending: PendingModel, assignment: ResourceAssignment) -> Decision | None:
        """Return None if a new start is expected to respond sooner."""
        state, request = self._cluster.nodes[assignment.node], ResourceRequest.from_assignment(assignment)
        if state.find_assignment(request, now=True):
            self._cluster.reserve_assignment(assignment)
            return Decision(pending.model, (assignment,), ready=True)
        if state.find_assignment(request, now=False):
            return self._wait_for_release(pending, assignment)
        running, waited_s = self._snapshot.running, self._now - pending.since
        for candidates in (self._idle, self._yielding) if self._is_overdue(pending) else (self._idle,):
            if preemption := find_preemption_on_node(state, request, candidates, len(candidates)):
                # Suspending a victim takes about as long as resuming it.
                delay_s = max((running[model].resume_cost_s for model in preemption.pause), default=0)
                if delay_s > pending.resume_gain_s and self._cluster.find_assignment(pending.requirements, now=True):
                    return None
                return self._apply_preemption(pending, preemption)
        # Its neighbours may be about to become idle. Waiting for at most the time of a new start costs at most double.
        soon_idle = {model: score for model, score in self._unpinned.items() if not running[model].has_long_call}
        if waited_s < pending.resume_gain_s and find_preemption_on_node(state, request, soon_idle, len(soon_idle)):
            return Decision(pending.model, reason=self._describe_blockers(pending, [state.node]))
        return None

    def _wait_for_release(self, pending: PendingModel, assignment: ResourceAssignment) -> Decision:
        self._cluster.reserve_assignment(assignment)
        node = self._cluster.nodes[assignment.node].node
        reason = f"capacity on {node.name}, once the requests in flight there finish"
        return Decision(pending.model, (assignment,), reason=reason)

    def _preempt_victims(self, pending: PendingModel, *, cacheable: bool) -> Decision:
        overdue = self._is_overdue(pending)
        if cacheable and (reason := self._blocked_reasons.get((pending.requirements, overdue))):
            return Decision(pending.model, reason=reason)
        if self._preemption_count >= MAX_PREEMPTIONS_PER_ROUND:
            return Decision(pending.model, reason="its turn, behind models that have waited longer")
        quick = (self._idle, self._yielding) if overdue else (self._idle,)
        slow = (self._settled, self._unpinned) if overdue else ()
        decision = self._try_preemption(pending, quick) or self._await_stalled(pending, (*quick, *slow))
        if decision := decision or self._try_preemption(pending, slow):
            return decision
        if reason := explain_infeasible(self._snapshot.nodes, pending.requirements):
            reason = f"a node to join: it {reason}"
        else:
            nodes = [node for node in self._snapshot.nodes if could_fit(node, pending.requirements)]
            reason = self._describe_blockers(pending, nodes)
        if cacheable:
            self._blocked_reasons[pending.requirements, overdue] = reason
        return Decision(pending.model, reason=reason)

    def _try_preemption(self, pending: PendingModel, groups: Iterable[Mapping[str, float]]) -> Decision | None:
        for candidates in groups:
            if preemption := find_cheapest_preemption(self._cluster, pending.requirements, candidates):
                return self._apply_preemption(pending, preemption)
        return None

    def _await_stalled(self, pending: PendingModel, groups: Iterable[Mapping[str, float]]) -> Decision | None:
        """Plan as if the stalled allocations were terminating. Their drain timeout bounds the wait."""
        if not (stalled := self._stalled):
            return None
        for allocation in stalled:
            self._cluster.evict_allocation(allocation)
        assignment = self._cluster.find_assignment(pending.requirements, now=False)
        decision = self._wait_for_release(pending, assignment) if assignment else self._try_preemption(pending, groups)

        def blocks_decision(other: ResourceAssignment) -> bool:
            if decision is None or (chosen := decision.assignments[0]).node != other.node:
                return False
            return chosen.shares_gpu_with(other) or bool(
                (chosen.cpus and other.cpus) or (chosen.ram_mib and other.ram_mib)
            )

        awaited = tuple(allocation for allocation in stalled if blocks_decision(allocation.assignment))
        self._stalled = [allocation for allocation in stalled if not blocks_decision(allocation.assignment)]
        for allocation in self._stalled:
            self._cluster.restore_allocation(allocation)
        if decision is None or not awaited:
            return decision
        largest = max((allocation.assignment for allocation in awaited), key=lambda held: held.share)
        self._cluster.overlap_reservation(decision.assignments[0], largest)
        names = list_names(dict.fromkeys(allocation.model or "" for allocation in awaited))
        timeout_s = self._snapshot.policy.drain_timeout_s
        reason = f"a long call of {names} to end, for up to {timeout_s:g} s (that model's restart() ends it sooner)"
        return replace(decision, awaited=awaited, reason=reason)

    def _apply_preemption(self, pending: PendingModel, preemption: Preemption) -> Decision:
        self._preemption_count += 1
        cluster, assignment = self._cluster, preemption.assignment
        node_name = cluster.nodes[assignment.node].node.name
        if protected := [model for model in preemption.pause if self._snapshot.running[model].protected]:
            # Reserve the capacity, or a stream of newer models would starve this one.
            cluster.reserve_assignment(assignment)
            return Decision(
                pending.model, (assignment,), reason=f"{list_names(protected)} on {node_name} to respond first"
            )
        paused = [allocation for model in preemption.pause for allocation in cluster.allocations_by_model[model]]
        for allocation in (*preemption.shrink, *paused):
            cluster.evict_allocation(allocation)
        cluster.reserve_assignment(assignment)
        victims = dict.fromkeys([*preemption.pause, *(allocation.model or "" for allocation in preemption.shrink)])
        reason = f"{list_names(victims)} to free capacity on {node_name}"
        return Decision(pending.model, (assignment,), pause=preemption.pause, shrink=preemption.shrink, reason=reason)

    def _describe_blockers(self, pending: PendingModel, nodes: list[Node]) -> str:
        kinds: dict[str, dict[str, None]] = {
            kind: {} for kind in ("busy", "pinned", "running", "reserved", "drained", "outside this grid")
        }
        needs = pending.requirements
        for node in nodes:
            kinds["drained"] |= {node.name: None} if node.is_drained else {}
            for allocation in () if node.is_drained else self._cluster.nodes[node.id].allocations:
                held = allocation.assignment
                if not (
                    (held.gpu_ids and count_gpus(needs))
                    or (held.cpus and needs.num_cpus)
                    or (held.ram_mib and needs.ram_gb)
                ):
                    continue
                if allocation.job:
                    kinds["running"][allocation.job] = None
                elif allocation.model is None:
                    kinds["reserved" if allocation.is_reservation else "outside this grid"][
                        describe_external(allocation, node)
                    ] = None
                elif allocation.model not in self._idle:
                    running = self._snapshot.running.get(allocation.model)
                    kinds["pinned" if running and running.pinned else "busy"][allocation.model] = None
        holders = "; ".join(f"{kind}: {list_names(names)}" for kind, names in kinds.items() if names)
        turn = (
            f"; it gets a turn after {self._snapshot.policy.turn_after_s:g} s"
            if kinds["busy"] and pending.node_ids is None
            else ""
        )
        return f"capacity for {pending.requirements} ({holders or 'reserved for models that have waited longer'}){turn}"

    def _keep_instance(self, model: str, evicted: list[Allocation]) -> None:
        """A model whose replacement starts beside it is no victim for a later pending model."""
        for allocation in evicted:
            self._cluster.restore_allocation(allocation)
        for candidates in (self._idle, self._yielding, self._settled):
            candidates.pop(model, None)

    def _is_overdue(self, pending: PendingModel) -> bool:
        return self._now - pending.since >= self._snapshot.policy.turn_after_s

    def _get_gpu_size(self, assignment: ResourceAssignment) -> int:
        return self._cluster.nodes[assignment.node].node.gpu_memory_mib if assignment.gpu_ids else 0
