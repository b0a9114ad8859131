"""The planner for a grid on which models call models."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import replace

from cortexgrid_nb.placement.call_safety import CallSafety
from cortexgrid_nb.placement.fit import ResourceRequest
from cortexgrid_nb.placement.planner import Planner, list_names
from cortexgrid_nb.placement.snapshot import Decision, PendingModel, ResourceAssignment, Snapshot
from cortexgrid_nb.placement.victims import find_preemption_on_node


class CallChainPlanner(Planner):
    """A callee never waits for a caller's resources, and a caller goes only where every call chain can finish."""

    def __init__(self, snapshot: Snapshot, now: float) -> None:
        self._safety = CallSafety(snapshot)
        super().__init__(self._safety.snapshot, now)

    def decide_placement(self, pending: PendingModel) -> Decision:
        safety, model = self._safety, pending.model
        if model in safety.blocked and model in safety.checker.holders:
            return Decision(model, reason="its calls to other models to finish")
        placements = safety.list_placements(pending) if model in safety.descendants else []
        with self._spare_models(safety.blocked if model in safety.awaited else set()):
            return self._decide_caller(pending, placements) if placements else super().decide_placement(pending)

    def _admit_extra(self, model: str, assignment: ResourceAssignment) -> bool:
        return self._safety.admit_replica(model, assignment)

    def _decide_caller(self, pending: PendingModel, placements: list[ResourceAssignment]) -> Decision:
        safety, model = self._safety, pending.model
        if pending.suspended_at:
            placements = [pending.suspended_at, *placements]
        if not (safe := safety.select_safe(model, placements)):
            return self._preempt_callers(pending, placements)
        callees = safety.descendants[model]
        # A callee is paused for its caller only if the caller could otherwise never start.
        beside_callees = safety.select_beside(safe, callees)
        with self._spare_models({model, *callees} if beside_callees else {model}):
            decision = self._choose_placement(pending, beside_callees or safe)
        if decision.assignments:
            safety.checker.add_holder(model, decision.assignments)
        return replace(decision, resume=decision.assignments == (pending.suspended_at,))

    def _choose_placement(self, pending: PendingModel, placements: list[ResourceAssignment]) -> Decision:
        nodes = self._cluster.nodes
        options = [(nodes[placement.node], ResourceRequest.from_assignment(placement)) for placement in placements]
        for now in (True, False):
            for state, request in options:
                if assignment := state.find_assignment(request, now=now):
                    decision = self._wait_for_release(pending, assignment)
                    return replace(decision, ready=True, reason="") if now else decision
        overdue_groups = (self._yielding, self._settled, self._unpinned) if self._is_overdue(pending) else ()
        for group in (self._idle, *overdue_groups):
            preemptions = (find_preemption_on_node(state, request, group, len(group)) for state, request in options)
            if preemption := min(filter(None, preemptions), key=lambda option: option.cost, default=None):
                return self._apply_preemption(pending, preemption)
        return Decision(pending.model, reason=self._describe_blockers(pending, [state.node for state, _ in options]))

    def _preempt_callers(self, pending: PendingModel, placements: list[ResourceAssignment]) -> Decision:
        """Release the fewest other callers, or the model's own old instance, that make a placement safe."""
        safety, model, running = self._safety, pending.model, self._snapshot.running
        checker, group = safety.checker, self._settled if self._is_overdue(pending) else self._idle
        draining = [holder for holder in checker.holders if holder not in running]
        # What comes first here is kept in preference to what comes later.
        candidates = dict.fromkeys([*reversed(list(group)), *draining, model])
        released = {name: checker.remove_holder(name) for name in candidates if name in checker.holders}
        safe = safety.select_safe(model, placements)
        for name in list(released) if safe else ():
            checker.add_holder(name, released[name])
            if still_safe := safety.select_safe(model, placements):
                safe = still_safe
                del released[name]
            else:
                checker.remove_holder(name)
        for name, assignments in released.items():
            checker.add_holder(name, assignments)
        if not safe:
            callees = list_names(sorted(safety.descendants[model]))
            nodes = list(self._snapshot.nodes)
            return Decision(model, reason=f"{self._describe_blockers(pending, nodes)}; it must fit beside {callees}")
        pause = tuple(name for name in released if name != model and name in running)
        reason = f"{list_names(released)} to free capacity for its calls to other models"
        return Decision(model, (safe[0],), pause=pause, vacate=list(released) == [model], reason=reason)

    @contextlib.contextmanager
    def _spare_models(self, models: set[str]) -> Iterator[None]:
        """Within the block, none of `models` is a victim."""
        if not models:
            yield
            return
        groups = self._idle, self._yielding, self._settled, self._unpinned
        reduced = [{name: score for name, score in group.items() if name not in models} for group in groups]
        self._idle, self._yielding, self._settled, self._unpinned = reduced
        reasons, self._blocked_reasons = self._blocked_reasons, {}
        yield
        self._blocked_reasons = reasons
        self._idle, self._yielding, self._settled, self._unpinned = (
            {name: score for name, score in group.items() if name in models or name in remaining}
            for group, remaining in zip(groups, reduced, strict=True)
        )
