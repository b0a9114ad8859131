"""A deployment's state as its users see it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from cortexgrid_nb.placement.plan import list_names
from cortexgrid_nb.placement.snapshot import Node
from cortexgrid_nb.protocol.schemas import READY_MESSAGE, ModelView, RunningCall
from cortexgrid_nb.records import ReplicaPlacement, ServingPhase, format_duration
from cortexgrid_nb.runtime.controller.allocations import estimate_resume_duration
from cortexgrid_nb.runtime.controller.dependencies import list_callees
from cortexgrid_nb.runtime.controller.host_memory import get_suspended_mib
from cortexgrid_nb.runtime.controller.replicas import sum_usage
from cortexgrid_nb.runtime.controller.state import DeploymentState, Goal, InstancePhase, Routing


def _format_estimate(seconds: float) -> str:
    return "under 0.1 s" if seconds < 0.1 else f"about {seconds:.1f} s"


def find_long_call(state: DeploymentState, now: float) -> RunningCall | None:
    calls = []
    for replica in state.replicas:
        if not replica.job and (call := replica.find_long_call(now)):
            is_replaced = replica in state.terminating and state.is_in(InstancePhase.RUNNING)
            calls.append(replace(call, name=f"{call.name} in a replaced process") if is_replaced else call)
    return max(calls, key=lambda call: call.age_s, default=None)


def _describe_pause(state: DeploymentState) -> str:
    if state.record.is_disabled:
        return "disabled; every call gets a 503 until enable()"
    if state.current and state.is_in(InstancePhase.SUSPENDED):
        duration = _format_estimate(estimate_resume_duration(state, state.current))
        return f"{state.pause_reason}; suspended, a request resumes it in {duration}"
    duration = "" if state.start_duration_s is None else f" in {_format_estimate(state.start_duration_s)}"
    return f"{state.pause_reason}; unloaded, a request starts it{duration}"


def describe_phase(state: DeploymentState, now: float) -> tuple[ServingPhase, str]:
    record, current = state.record, state.current
    old = (
        f"; version {current.release.version} serves meanwhile"
        if current and state.is_in(InstancePhase.RUNNING)
        else ""
    )
    if state.goal is Goal.DELETE:
        return ServingPhase.DELETING, "finishing the requests in flight"
    if state.is_failed and record.failure:
        return ServingPhase.FAILED, record.failure.message
    if state.incoming:
        steps = [replica.status.step for replica in state.incoming.replicas]
        return ServingPhase.DEPLOYING, (steps[0] if steps else "starting a replica") + old
    if state.pending_release:
        if now < state.retry_at:
            delay = format_duration(state.retry_at - now)
            return ServingPhase.UNHEALTHY, f"its replica was lost; starting another in {delay}{old}"
        if state.pending_reason:
            return ServingPhase.WAITING, f"waiting for {state.pending_reason}{old}"
        return ServingPhase.NOT_STARTED, f"about to be placed{old}"
    if state.is_in(InstancePhase.RESUMING):
        return ServingPhase.DEPLOYING, "resuming"
    if record.candidate:
        return ServingPhase.DEPLOYING, "switching in place"
    if current is None or current.state is not InstancePhase.RUNNING:
        if any(replica.holds_gpu and replica.assignment for replica in state.replicas):
            has_calls = any(replica.status.in_flight for replica in state.replicas)
            step = "finishing the requests in flight" if has_calls else "releasing its resources"
            return ServingPhase.RUNNING, f"{step}, then {state.pause_reason}"
        return ServingPhase.PAUSED, _describe_pause(state)
    ready_count = len(current.loaded_replicas)
    if not ready_count:
        return ServingPhase.UNHEALTHY, "its replica was lost; starting another"
    if ready_count < state.target_replica_count:
        rest = "starting" if current.replica_count > ready_count else "waiting for free capacity"
        return ServingPhase.RUNNING, f"{ready_count} of {state.target_replica_count} replicas; the rest are {rest}"
    return ServingPhase.RUNNING, READY_MESSAGE


def _describe_status(state: DeploymentState, now: float) -> tuple[ServingPhase, str]:
    """Like a traceback, a message of several lines has its summary last."""
    phase, message = describe_phase(state, now)
    failure = state.record.failure
    if failure and phase in (ServingPhase.RUNNING, ServingPhase.PAUSED):
        message += f"; version {failure.release.version} failed: {failure.message.splitlines()[-1]}"
    if jobs := [replica.job for replica in state.replicas if replica.job]:
        message += f"; running {list_names(map(str, jobs))}"
    elif (call := find_long_call(state, now)) and phase is not ServingPhase.FAILED:
        message = f"{call.stack}\n{message}; {call}".lstrip()
    return phase, message


def _is_settled(state: DeploymentState, now: float) -> bool:
    if state.pending_release or state.incoming or state.goal is Goal.RUN or not state.is_fully_planned:
        return False
    if any(replica.routing in (Routing.PENDING, Routing.ACTIVE) for replica in state.terminating):
        return False
    current = state.current
    if current is None or current.state in (InstancePhase.SUSPENDING, InstancePhase.SUSPENDED):
        return True
    if (
        current.state is not InstancePhase.RUNNING
        or current.unbound
        or current.error
        or current.replica_count > state.target_replica_count
    ):
        return False
    return all(
        r.is_loaded
        and r.status.release_id == current.release.id
        and (r.routing is Routing.ACTIVE or state.record.is_disabled)
        and not r.is_being_killed
        and (r.has_acknowledged or r.is_silent(now))
        for r in current.replicas
    )


def create_model_view(
    state: DeploymentState, nodes: Mapping[str, Node], now: float, callers: tuple[str, ...] = ()
) -> ModelView:
    record, placements, suspended_mib = state.record, [], None
    for replica in state.replicas:
        status = replica.status
        if not replica.holds_gpu and state.is_in(InstancePhase.SUSPENDED) and replica not in state.terminating:
            suspended_mib = get_suspended_mib(replica)
        if replica.assignment and replica.holds_gpu:
            node, gpu_ids = nodes.get(replica.node) or Node(replica.node, ""), replica.assignment.gpu_ids
            label = "STOPPING" if replica.draining_since is not None else "RUNNING" if replica.is_loaded else "STARTING"
            size_mib = node.gpu_memory_mib if gpu_ids else 0
            placements.append(ReplicaPlacement(status.id, label, node.id, node.ip, size_mib, gpu_ids, node.name))
    phase, message = _describe_status(state, now)
    return ModelView(
        ref=record.ref,
        owner=record.owner,
        phase=phase,
        message=message,
        release=record.release,
        candidate=record.candidate,
        failure=record.failure,
        num_replicas=record.num_replicas,
        pinned=record.pinned,
        pinned_until=record.pinned_until,
        is_disabled=record.is_disabled,
        rollback_version=record.history[-1].version if record.history else None,
        vram_mib=sum(
            r.status.vram_mib * len(r.assignment.gpu_ids) for r in state.replicas if r.assignment and r.holds_gpu
        ),
        settled=_is_settled(state, now),
        pausing=state.goal in (Goal.SUSPEND, Goal.UNLOAD),
        suspended_mib=suspended_mib,
        restart_reason=state.restart_reason,
        start_error=state.start_error,
        long_call=find_long_call(state, now),
        replicas=tuple(placements),
        usage=sum_usage(state),
        log_count=state.log_count,
        callees=list_callees(state),
        callers=callers,
    )
