"""What the controller knows about one deployed model."""

from __future__ import annotations

import asyncio
from dataclasses import dataclass, field, replace
from enum import StrEnum, auto

from cortexgrid_nb.placement.snapshot import ResourceAssignment
from cortexgrid_nb.protocol.schemas import RunningCall, Usage
from cortexgrid_nb.records import ModelRequirements
from cortexgrid_nb.runtime.controller.load import LoadTracker
from cortexgrid_nb.runtime.messages import (
    IDLE_REPORT_INTERVAL_S,
    Outage,
    ReplicaError,
    ReplicaSpec,
    ReplicaState,
    ReplicaStatus,
    ReplicaTargetState,
)
from cortexgrid_nb.store.documents import DeploymentRecord, Release
from cortexgrid_nb.store.jobs import JobRecord

STALL_AFTER_S = 2.0
"""A drain that takes longer than this is stalled, and the planner looks for capacity elsewhere."""
SILENT_AFTER_S = 3 * IDLE_REPORT_INTERVAL_S
"""A replica that sends no status for this long is unreachable, or in native code that holds the GIL."""
MIN_NODE_REPORTS = 6
"""A node reports about once a second, so these span more than one `IDLE_REPORT_INTERVAL_S`."""
AUTO_VRAM_HEADROOM = 1.1
AWAITED_TTL_S = 1.0
UNLOADED_STATES = (ReplicaState.NEW, ReplicaState.LOADING, ReplicaState.FAILED, ReplicaState.STOPPED)


class Goal(StrEnum):
    """What a user, or the recovery from a fault, has asked for and the controller has not yet reached."""

    NONE = auto()
    RUN = auto()
    SUSPEND = auto()
    UNLOAD = auto()
    DELETE = auto()


STOPPING_GOALS = (Goal.SUSPEND, Goal.UNLOAD, Goal.DELETE)


class InstancePhase(StrEnum):
    STARTING = auto()
    """Its replicas are loading. It can still be cancelled without any effect."""
    RUNNING = auto()
    SUSPENDING = auto()
    SUSPENDED = auto()
    RESUMING = auto()


_TRANSITIONS = {
    InstancePhase.STARTING: {InstancePhase.RUNNING},
    InstancePhase.RUNNING: {InstancePhase.SUSPENDING},
    InstancePhase.SUSPENDING: {InstancePhase.SUSPENDED, InstancePhase.RESUMING},
    InstancePhase.SUSPENDED: {InstancePhase.RESUMING},
    InstancePhase.RESUMING: {InstancePhase.RUNNING, InstancePhase.SUSPENDED},
}


class Routing(StrEnum):
    """Whether the router sends requests to a replica."""

    NONE = auto()
    PENDING = auto()
    """It may: the router has not acknowledged the replica's route, or the removal of that route."""
    ACTIVE = auto()
    DRAINING = auto()
    """It sends no new request, but an earlier one is open."""


class InvalidTransition(Exception):
    pass


@dataclass(eq=False)
class Replica:
    status: ReplicaStatus
    started_at: float
    reported_at: float
    assignment: ResourceAssignment | None = None
    """None for a replica that Serve started by itself. It never loads."""
    routing: Routing = Routing.NONE
    holds_gpu: bool = True
    """Whether its GPU memory is allocated. False from the confirmation of a suspend to the start of a resume."""
    target: ReplicaTargetState | None = None
    target_since: float = 0
    """When `target` got its revision."""
    target_changed: asyncio.Event = field(default_factory=asyncio.Event)
    draining_since: float | None = None
    awaited_at: float = 0
    """When the planner last gave its resources to a pending model."""
    grace_period_s: float | None = None
    """Replaces the drain timeout, and applies even if nothing waits for the replica."""
    is_being_killed: bool = False
    node_report_count: int = 0
    """The reports of its node's monitor since its own last status."""
    crash_cause: str = ""
    job: JobRecord | None = None
    """It is sent to the replica once it is stored as running."""

    @property
    def id(self) -> str:
        return self.status.id

    @property
    def node(self) -> str:
        return self.status.spec.assignment.node

    @property
    def has_acknowledged(self) -> bool:
        return self.target is not None and self.status.revision == self.target.revision

    @property
    def is_loaded(self) -> bool:
        return self.status.state not in UNLOADED_STATES

    @property
    def has_job(self) -> bool:
        """A job that was cancelled counts until it has stopped."""
        return self.job is not None or (self.status.job is not None and not self.status.job.is_finished)

    def is_awaited(self, now: float) -> bool:
        return now < self.awaited_at + AWAITED_TTL_S

    def is_silent(self, now: float) -> bool:
        return now > self.reported_at + SILENT_AFTER_S

    def find_long_call(self, now: float) -> RunningCall | None:
        if not self.is_silent(now):
            return self.status.long_call
        name = "native code that holds the GIL" if self.is_holding_gil(now) else "a replica that sends no status"
        call = self.status.long_call or RunningCall(name, 0)
        return replace(call, age_s=call.age_s + now - self.reported_at)

    def is_holding_gil(self, now: float) -> bool:
        """Unlike silence alone, this rules out an unreachable node and a controller that was itself stalled."""
        return self.is_silent(now) and self.node_report_count >= MIN_NODE_REPORTS

    def is_stalled(self, now: float) -> bool:
        is_overdue = self.draining_since is not None and now > self.draining_since + STALL_AFTER_S
        return is_overdue and not self.has_job and self.find_long_call(now) is not None


@dataclass
class Instance:
    """Replicas that share their setup."""

    id: str
    release: Release
    state: InstancePhase
    state_since: float
    replicas: list[Replica] = field(default_factory=list)
    """Oldest first."""
    unbound: list[ReplicaSpec] = field(default_factory=list)
    """Replicas that Serve is starting, and that have not reported yet."""
    unbound_since: float = 0
    error: ReplicaError | None = None
    """Set when one of its replicas has died, or Serve could not start one."""
    restart_reason: str = ""
    """Why it must be replaced although its release has not changed."""

    @property
    def replica_count(self) -> int:
        return len(self.replicas) + len(self.unbound)

    @property
    def loaded_replicas(self) -> list[Replica]:
        return [replica for replica in self.replicas if replica.is_loaded]

    def transition(self, state: InstancePhase, now: float) -> None:
        if state not in _TRANSITIONS[self.state]:
            raise InvalidTransition(f"{self.id}: {self.state} -> {state}")
        self.state, self.state_since = state, now


class DeploymentState:
    def __init__(self, record: DeploymentRecord) -> None:
        self.record = record
        self.saved_record: DeploymentRecord | None = record
        self.record_lock = asyncio.Lock()
        self.name, self.route = str(record.ref), record.ref.route
        self.goal = Goal.NONE
        self.current: Instance | None = None
        self.incoming: Instance | None = None
        """The instance in `STARTING`, which replaces `current` once it has loaded."""
        self.terminating: list[Replica] = []

        self.queued_count, self.queued_until = 0, 0.0
        """The requests that wait in the gateway, and when that report expires."""
        self.queued_job_count, self.load = 0, LoadTracker()
        self.caused_by = ""
        """The user or the caller whose command or request it last had, or for whose model it was preempted."""
        self.pending_since: float | None = None
        self.pending_reason = ""
        self.pause_reason = "paused since the grid started"
        self.restart_reason = ""
        self.is_fully_planned = False
        """The planner has seen the present replica count, and has nothing more to start."""

        self.failure_count = 0
        """Of running replicas, each within `STABLE_AFTER_S` of the last."""
        self.failed_start_count = 0
        """Since the last start or resume that succeeded."""
        self.retry_at = 0.0
        """No replica starts before this time."""
        self.outage, self.start_error = Outage(), ""
        """`start_error` is the outage's message, until the next start."""
        self.last_used = 0.0
        self.start_duration_s: float | None = None
        self.resume_duration_s: float | None = None
        self.log_count = 0
        self.past_usage = Usage()

    @property
    def instances(self) -> list[Instance]:
        return [instance for instance in (self.current, self.incoming) if instance]

    @property
    def replicas(self) -> list[Replica]:
        current, incoming = self.current, self.incoming
        return [*(current.replicas if current else ()), *(incoming.replicas if incoming else ()), *self.terminating]

    def is_in(self, *states: InstancePhase) -> bool:
        return self.current is not None and self.current.state in states

    @property
    def is_hidden(self) -> bool:
        """Whether it is only a replica that Serve has started by itself, while its model was being undeployed."""
        return (
            self.goal is Goal.DELETE
            and not self.record.owner
            and not any(replica.assignment for replica in self.replicas)
        )

    @property
    def is_failed(self) -> bool:
        record = self.record
        if record.candidate or self.current or not record.failure:
            return False
        return record.release is None or record.failure.release.id == record.release.id

    @property
    def is_paused(self) -> bool:
        """Whether it holds no GPU, and is not about to."""
        is_inactive = self.current is None or self.is_in(InstancePhase.SUSPENDED)
        return is_inactive and not self.incoming and not any(replica.holds_gpu for replica in self.terminating)

    @property
    def routed_replicas(self) -> list[Replica]:
        """Those that should have a route."""
        is_serving = self.is_in(InstancePhase.RUNNING) and not self.record.is_disabled
        return self.current.loaded_replicas if self.current and is_serving else []

    @property
    def is_routed(self) -> bool:
        return any(replica.routing is Routing.ACTIVE for replica in self.routed_replicas)

    @property
    def newest_release(self) -> Release | None:
        return self.record.candidate or self.record.release

    @property
    def can_update_in_place(self) -> bool:
        """Whether `current` can serve `newest_release` without new processes."""
        current, release = self.current, self.newest_release
        if current is None or release is None:
            return False
        return not current.restart_reason and not release.list_instance_changes(current.release)

    @property
    def pending_release(self) -> Release | None:
        """The release that needs resources now, for a new instance or for a resume."""
        if self.goal not in (Goal.NONE, Goal.RUN) or self.is_failed or self.incoming:
            return None
        if self.current and not self.is_in(InstancePhase.SUSPENDED):
            return None if self.can_update_in_place else self.newest_release
        has_demand = self.goal is Goal.RUN or self.queued_count or self.queued_job_count
        is_requested = self.record.candidate or (has_demand and not self.record.is_disabled)
        return self.newest_release if is_requested else None

    def get_target_replica_count(self, release: Release) -> int:
        record = self.record
        count = (record.candidate_options.num_replicas if release is record.candidate else None) or record.num_replicas
        return min(max(self.load.desired_count, release.min_replicas), count) if release.min_replicas else count

    @property
    def target_replica_count(self) -> int:
        """That of the current instance, while it runs."""
        return self.get_target_replica_count(self.current.release) if self.current else self.record.num_replicas

    def get_environment(self, release: Release) -> dict[str, str] | None:
        return self.record.environments.get(release.environment or "")

    def get_requirements(self, release: Release) -> ModelRequirements:
        """With `auto_vram`, the measured peak replaces the estimate."""
        served, peak_mib = self.record.release, self.record.peak_vram_mib
        if release.auto_vram and peak_mib and served and not release.list_instance_changes(served):
            return replace(release.requirements, vram_gb=round(peak_mib * AUTO_VRAM_HEADROOM / 1024, 2))
        return release.requirements
