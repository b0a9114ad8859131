"""What `reconcile` and the scheduler can decide. Only the executor applies them."""

from __future__ import annotations

from dataclasses import dataclass

from cortexgrid_nb.placement.snapshot import ResourceAssignment
from cortexgrid_nb.runtime.controller.state import Goal, InstancePhase, Replica
from cortexgrid_nb.runtime.messages import ReplicaError
from cortexgrid_nb.store.documents import Release


@dataclass(frozen=True)
class StartInstance:
    release: Release
    assignments: tuple[ResourceAssignment, ...]


@dataclass(frozen=True)
class CancelStart:
    """Terminate the incoming instance. If its release is still the target, it is planned again."""


@dataclass(frozen=True)
class PromoteInstance:
    """Make the incoming instance the current one, and terminate its predecessor."""


@dataclass(frozen=True)
class Transition:
    """Of the current instance."""

    state: InstancePhase
    event_kind: str = ""
    reason: str = ""


@dataclass(frozen=True)
class DropInstance:
    """Terminate the replicas of the current instance."""

    event_kind: str = ""
    reason: str = ""


@dataclass(frozen=True)
class AdoptReplicas:
    """Make terminating replicas, which an earlier controller has started, the current instance."""

    release: Release
    replicas: tuple[Replica, ...]
    state: InstancePhase


@dataclass(frozen=True)
class SetQueuedCount:
    count: int
    caller: str = ""


@dataclass(frozen=True)
class EndPin:
    pass


@dataclass(frozen=True)
class SetCause:
    """Name who causes the deployment's next events."""

    user: str


@dataclass(frozen=True)
class ClearFailures:
    """A user has asked for another attempt."""


@dataclass(frozen=True)
class AddReplicas:
    assignments: tuple[ResourceAssignment, ...]


@dataclass(frozen=True)
class RemoveReplicas:
    """Terminate these, and give up on the replicas that have not reported yet."""

    replicas: tuple[Replica, ...]
    reason: str = ""
    from_incoming: bool = False


@dataclass(frozen=True)
class KillReplica:
    replica: Replica
    reason: str = ""


@dataclass(frozen=True)
class RequestRestart:
    reason: str
    grace_period_s: float | None = None
    """How long calls in flight may run once their replica drains. None leaves it to the drain timeout."""


@dataclass(frozen=True)
class CommitUpdate:
    """Every replica of the current instance has switched to this release."""

    release: Release


@dataclass(frozen=True)
class FailRelease:
    release: Release
    error: ReplicaError


@dataclass(frozen=True)
class ForbidSuspension:
    """A checkpoint of the served release has failed."""


@dataclass(frozen=True)
class BackOff:
    """Count one more failure, and delay the next start accordingly."""

    is_start: bool = False
    """A start or a resume failed, rather than a running replica."""


@dataclass(frozen=True)
class SetGoal:
    goal: Goal
    force: bool = False
    """Do not wait for the requests in flight."""


@dataclass(frozen=True)
class RemoveDeployment:
    pass


type Action = (
    StartInstance
    | CancelStart
    | PromoteInstance
    | Transition
    | DropInstance
    | AdoptReplicas
    | SetQueuedCount
    | ClearFailures
    | EndPin
    | SetCause
    | ForbidSuspension
    | AddReplicas
    | RemoveReplicas
    | KillReplica
    | RequestRestart
    | CommitUpdate
    | FailRelease
    | BackOff
    | SetGoal
    | RemoveDeployment
)
