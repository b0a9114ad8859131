"""One round of the control loop: reconcile each deployment, plan, and apply the plan."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from functools import partial

from cortexgrid_nb.placement.fit import Capacity, ResourceRequest, get_reserved_mib
from cortexgrid_nb.placement.plan import is_busy, plan
from cortexgrid_nb.placement.snapshot import Allocation, Decision, Policy, ResourceAssignment, Snapshot
from cortexgrid_nb.records import format_duration
from cortexgrid_nb.runtime.backend import Clock
from cortexgrid_nb.runtime.controller import actions, allocations, host_memory
from cortexgrid_nb.runtime.controller.capacity import Bundle, list_requested_bundles
from cortexgrid_nb.runtime.controller.dependencies import create_call_graph
from cortexgrid_nb.runtime.controller.event_log import GRID, EventLog
from cortexgrid_nb.runtime.controller.executor import Executor
from cortexgrid_nb.runtime.controller.jobs import JobManager
from cortexgrid_nb.runtime.controller.leases import GPUKey, LeaseManager
from cortexgrid_nb.runtime.controller.nodes import NodeTracker
from cortexgrid_nb.runtime.controller.reconcile import Context, pause_model, reconcile
from cortexgrid_nb.runtime.controller.reservations import ReservationManager
from cortexgrid_nb.runtime.controller.state import DeploymentState, Goal, InstancePhase, Replica
from cortexgrid_nb.runtime.controller.targets import update_replica_target
from cortexgrid_nb.store.keys import NamedKey

MAX_STEPS_PER_ROUND = 10
MEMORY_LIMIT_STEP_MIB = 256
RESERVATIONS = "(reservations)"
"""Stands for the model in the usage of reservations."""


def _list_gpus(*assignments: ResourceAssignment) -> set[GPUKey]:
    return {(assignment.node, gpu_id) for assignment in assignments for gpu_id in assignment.gpu_ids}


class Scheduler:
    def __init__(
        self,
        states: dict[str, DeploymentState],
        clock: Clock,
        events: EventLog,
        nodes: NodeTracker,
        leases: LeaseManager,
        jobs: JobManager,
        reservations: ReservationManager,
    ) -> None:
        self.policy = Policy()
        self.requested_bundles: list[Bundle] = []
        self._jobs, self._reservations, self._metered_at = jobs, reservations, clock.now()
        self.named_keys: dict[str, NamedKey] = {}
        self.executor = Executor(clock, events, nodes, states.pop)
        self._states, self._clock, self._events, self._nodes, self._leases = states, clock, events, nodes, leases

    def run_round(self) -> None:
        self._nodes.set_drained_names(self.policy.drained_nodes)
        context = self._create_context()
        self._jobs.observe_jobs()
        for state in list(self._states.values()):
            self._follow_load(state, context.now)
            self._reconcile_deployment(state, context)
        for state in host_memory.select_over_budget(self._states.values(), self._nodes, self.policy, context.now):
            self._unload_model(state, "the host memory for suspended models (suspend_ram_gb) is full")
        planned_gpus = self._plan_placements(context)
        waits_s = [context.now - s.pending_since for s in self._states.values() if s.pending_since is not None]
        self._jobs.dispatch_jobs(has_overdue_model=max(waits_s, default=-1) >= self.policy.turn_after_s)
        self._reservations.sync_reservations()
        held, reserved = list(self._iterate_allocations(context.now)), list(self._reservations.iterate_allocations())
        used_gpus = _list_gpus(*(a.assignment for a, _ in held), *(a.assignment for a in reserved))
        self._leases.sync_leases(planned_gpus | used_gpus, self._nodes.nodes)
        self._events.record_allocations({r.id: (a.model or "", a.assignment) for a, r in held if r and r.holds_gpu})
        self._meter_usage([*(a for a, replica in held if replica), *reserved], context.now)
        self._update_targets(held, context.now)

    def create_snapshot(self) -> Snapshot:
        now, nodes = self._clock.now(), tuple(self._nodes.nodes.values())
        running, pending = {}, []
        for name, state in self._states.items():
            if state.incoming or state.is_in(InstancePhase.RUNNING, InstancePhase.RESUMING):
                can_suspend = host_memory.can_suspend(state, self._nodes, self.policy)
                running[name] = allocations.describe_running(state, now, self.policy, can_suspend=can_suspend)
            if (release := state.pending_release) and now >= state.retry_at:
                pending.append(allocations.describe_pending(state, release, nodes, now))
        pending += self._reservations.list_pending()
        held = (*self._list_external_allocations(), *(a for a, _ in self._iterate_allocations(now)))
        return Snapshot(nodes, held, running, tuple(pending), self.policy, create_call_graph(self._states, nodes))

    def _create_context(self) -> Context:
        can_suspend = partial(host_memory.can_suspend, nodes=self._nodes, policy=self.policy)
        drained_ids = {node.id for node in self._nodes.nodes.values() if node.is_drained}
        return Context(self._clock.now(), self.policy, drained_ids, can_suspend)

    def _list_external_allocations(self) -> list[Allocation]:
        processes = self._reservations.discount_holders(list(self._nodes.iterate_external_allocations()))
        return [*processes, *self._reservations.iterate_allocations()]

    def _follow_load(self, state: DeploymentState, now: float) -> None:
        if (current := state.current) and current.release.min_replicas:
            in_flight, count = sum(r.status.in_flight for r in current.replicas), state.target_replica_count
            job_count = state.queued_job_count + sum(replica.has_job for replica in current.replicas)
            state.load.update_count(now, len(current.loaded_replicas), in_flight, job_count)
            if state.target_replica_count != count:
                self.executor.apply_action(state, actions.SetCause(GRID))

    def _meter_usage(self, held: list[Allocation], now: float) -> None:
        elapsed_s, self._metered_at = now - self._metered_at, now
        for allocation in held:
            gib = self._nodes.get_reserved_mib(allocation.assignment) * len(allocation.assignment.gpu_ids) / 1024
            if allocation.model:
                self._events.history.add_usage(
                    allocation.model, self._states[allocation.model].record.owner, gib * elapsed_s
                )
            else:
                self._events.history.add_usage(
                    RESERVATIONS, self._reservations.find_owner(allocation.holder), gib * elapsed_s
                )

    def _iterate_allocations(self, now: float) -> Iterator[tuple[Allocation, Replica | None]]:
        for state in self._states.values():
            for allocation, replica in allocations.iterate_allocations(state, now, self.policy.turn_after_s):
                node = self._nodes.nodes.get(allocation.assignment.node)
                if node and all(gpu_id < node.gpu_count for gpu_id in allocation.assignment.gpu_ids):
                    yield allocation, replica

    def _reconcile_deployment(self, state: DeploymentState, context: Context) -> None:
        for _ in range(MAX_STEPS_PER_ROUND):
            if state.name not in self._states or not (step := reconcile(state, context)):
                break
            for action in step:
                self.executor.apply_action(state, action)
        if not state.pending_release:
            state.pending_since, state.pending_reason = None, ""
        elif state.pending_since is None:
            state.pending_since = context.now

    def _plan_placements(self, context: Context) -> set[GPUKey]:
        """Return the GPUs that the plan uses."""
        states, planned_gpus = self._states, set[GPUKey]()
        incomplete = [
            s
            for s in states.values()
            if s.current and s.is_in(InstancePhase.RUNNING) and s.current.replica_count < s.target_replica_count
        ]
        unfinished, self.requested_bundles = set[str](), []
        if incomplete or self._reservations.list_pending() or any(state.pending_release for state in states.values()):
            snapshot = self.create_snapshot()
            growing = {
                state.name: allocations.get_requirements(state, state.current.release, snapshot.nodes)
                for state in incomplete
                if state.current and snapshot.running[state.name].missing_replicas
            }
            unfinished = {s.name for s in incomplete if s.name not in growing and context.now >= s.retry_at}
            result = plan(snapshot, context.now, growing)
            for decision in result.decisions.values():
                planned_gpus |= _list_gpus(*decision.assignments)
                if decision.model in states:
                    self._apply_decision(decision, snapshot, context)
                else:
                    self._preempt_victims(decision, self._reservations.find_owner(decision.model), snapshot, context)
                    holds_leases = self._leases.holds_leases(_list_gpus(*decision.assignments))
                    self._reservations.apply_decision(decision, holds_leases=holds_leases)
            if any(node.is_autoscaled for node in snapshot.nodes):
                blocked = [
                    p for p in snapshot.pending if p.model in states and not result.decisions[p.model].assignments
                ]
                self.requested_bundles = list_requested_bundles(snapshot, [pending.requirements for pending in blocked])
            for name, assignments in result.grow.items():
                planned_gpus |= _list_gpus(*assignments)
                unfinished.add(name)
                if self._leases.holds_leases(_list_gpus(*assignments)) and states[name].is_in(InstancePhase.RUNNING):
                    self.executor.apply_action(states[name], actions.AddReplicas(assignments))
        for name, state in states.items():
            if state.is_fully_planned != (name not in unfinished):
                state.is_fully_planned = name not in unfinished
                self._events.notify_change()
        return planned_gpus

    def _apply_decision(self, decision: Decision, snapshot: Snapshot, context: Context) -> None:
        state, now = self._states[decision.model], context.now
        if decision.reason != state.pending_reason:
            if decision.reason and not decision.assignments and not state.pending_reason:
                self._events.record_event(state.name, "waiting", f"waiting for {decision.reason}", state.caused_by)
            state.pending_reason = decision.reason
            self._events.notify_change()
        self._preempt_victims(decision, state.caused_by, snapshot, context)
        if (
            not decision.assignments
            and state.current
            and any(r.node in context.drained_node_ids for r in state.current.replicas)
        ):
            self.executor.apply_action(state, actions.DropInstance("unloaded", "unloaded, since its node is drained"))
        if not decision.assignments or not (release := state.pending_release):
            return
        if decision.vacate and state.is_in(InstancePhase.RUNNING, InstancePhase.RESUMING):
            self.executor.apply_action(
                state, actions.SetGoal(Goal.RUN)
            )  # the old version comes back if the new one fails
            reason = "releasing its GPU for its new version"
            self.executor.apply_action(state, actions.DropInstance("replacing", reason))
        elif not decision.ready:
            self._reclaim_host_resources(decision.assignments[0], snapshot, now)
        elif not self._leases.holds_leases(_list_gpus(*decision.assignments)):
            return
        elif decision.resume:
            if state.is_in(InstancePhase.SUSPENDED):  # an earlier decision may have unloaded it
                self.executor.apply_action(state, actions.Transition(InstancePhase.RESUMING))
        else:
            self.executor.apply_action(state, actions.StartInstance(release, decision.assignments))

    def _preempt_victims(self, decision: Decision, user: str, snapshot: Snapshot, context: Context) -> None:
        now, pending = context.now, self._states.get(decision.model)
        for name in decision.pause:
            victim, running = self._states[name], snapshot.running[name]
            if victim.is_in(InstancePhase.RUNNING):
                cause = (
                    "between jobs" if running.is_between_jobs else f"idle {format_duration(now - running.last_used)}"
                )
                if is_busy(running, snapshot, now):
                    waited_s = now - (pending.pending_since or now) if pending else None
                    cause = "busy" if waited_s is None else f"busy, but that one had waited {format_duration(waited_s)}"
                self.executor.apply_action(victim, actions.SetCause(user))
                self.executor.apply_action(
                    victim, pause_model(victim, f"paused for {decision.model}; {cause}", context)
                )
        if decision.shrink or decision.awaited:
            self._release_allocations(decision, now)

    def _release_allocations(self, decision: Decision, now: float) -> None:
        """Stop the extra replicas that a decision needs, and start the drain timeout of the stalled ones."""
        to_shrink = list(decision.shrink)
        for allocation, replica in reversed(list(self._iterate_allocations(now))):
            if replica and allocation in decision.awaited:
                replica.awaited_at = now
            elif replica and allocation.model and allocation in to_shrink:
                to_shrink.remove(allocation)
                removal = actions.RemoveReplicas((replica,), f"gave up an extra replica for {decision.model}")
                self.executor.apply_action(self._states[allocation.model], removal)

    def _reclaim_host_resources(self, assignment: ResourceAssignment, snapshot: Snapshot, now: float) -> None:
        """Unload the suspended replicas whose CPUs or RAM a planned assignment needs."""
        if not (assignment.cpus or assignment.ram_mib):
            return
        request = ResourceRequest.from_assignment(assignment)
        remaining = (a for a in snapshot.allocations if a.assignment.node == assignment.node and not a.terminating)
        capacity = Capacity(self._nodes.nodes[assignment.node], remaining)
        capacity.allocate(assignment)
        suspended = [s for s in self._states.values() if s.is_in(InstancePhase.SUSPENDED) and not s.incoming]
        idle = host_memory.sort_by_retention(suspended, now)
        for state in (*(other for other in suspended if other not in idle), *reversed(idle)):
            held = state.current.replicas[0].assignment if state.current and state.current.replicas else None
            if held and held.node == assignment.node:
                request = request._replace(
                    cpus=held.cpus if assignment.cpus else 0,
                    ram_mib=held.ram_mib if assignment.ram_mib else 0,
                )
                if capacity.has_host_resources(request):
                    capacity.allocate(capacity.create_assignment(request, ()))
                else:
                    self._unload_model(state, "its CPUs or RAM were needed")

    def _unload_model(self, state: DeploymentState, cause: str) -> None:
        reason = f"{state.pause_reason}; then {cause}"
        self.executor.apply_action(state, actions.DropInstance("unloaded", reason))

    def _update_targets(self, held: list[tuple[Allocation, Replica | None]], now: float) -> None:
        """A replica may use all the memory of its GPUs that nothing else has reserved or holds."""
        nodes, reserved_mib = self._nodes.nodes, defaultdict[GPUKey, int](int)
        own_mib: dict[Replica | None, int] = {}
        keys = self.named_keys.values()
        for allocation, replica in (*held, *((a, None) for a in self._list_external_allocations())):
            own_mib[replica] = get_reserved_mib(allocation.assignment, nodes[allocation.assignment.node])
            for gpu in _list_gpus(allocation.assignment):
                reserved_mib[gpu] += own_mib[replica]
        for state in self._states.values():
            for replica in state.replicas:
                assignment, limits_mib = replica.assignment, []
                if assignment is None or replica not in own_mib or not replica.holds_gpu:
                    previous = replica.target
                    update_replica_target(state, replica, previous.gpu_uuids if previous else (), (), keys, now)
                    continue
                node = nodes[assignment.node]
                for gpu_id in assignment.gpu_ids:
                    available_mib = node.gpu_memory_mib - reserved_mib[node.id, gpu_id] + own_mib[replica]
                    rounded_mib = available_mib - available_mib % MEMORY_LIMIT_STEP_MIB
                    limits_mib.append(max(rounded_mib, get_reserved_mib(assignment, node)))
                update_replica_target(
                    state, replica, self._nodes.get_gpu_uuids(assignment), tuple(limits_mib), keys, now
                )
