"""A replica's lifecycle, without I/O: an event gives the next state, and the operation to start for it.

NEW -> LOADING -> READY <-> SWITCHING
READY <-> QUIESCING -> CHECKPOINTING -> SUSPENDED -> RESTORING -> READY
QUIESCING, SUSPENDED -> STOPPING -> STOPPED
any -> FAILED
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from enum import Enum, auto

from cortexgrid_nb.runtime.messages import ErrorKind, ReplicaError, ReplicaMode, ReplicaState, ReplicaTargetState
from cortexgrid_nb.store.documents import Release
from cortexgrid_nb.store.jobs import JobRecord

IDLE_STATES = (ReplicaState.NEW, ReplicaState.READY, ReplicaState.SUSPENDED, ReplicaState.STOPPED, ReplicaState.FAILED)
"""Every other state has an operation, whose end is an `OperationFinished`."""


class Handling(Enum):
    """What becomes of a request that arrives."""

    SERVE = auto()
    HOLD = auto()
    """The router still sends requests here, and would send this one back."""
    REJECT = auto()
    """The router sends it to another replica, or to the gateway."""


@dataclass(frozen=True, kw_only=True)
class Machine:
    state: ReplicaState = ReplicaState.NEW
    target: ReplicaTargetState | None = None
    release: Release | None = None
    """The one that it has loaded."""
    next_release: Release | None = None
    """The one that it is loading, or switching to."""
    error: ReplicaError | None = None
    unreachable_revision: str = ""
    """That of a target for which a resume has failed, and is not tried again."""

    @property
    def job(self) -> JobRecord | None:
        """The one that it should be running."""
        return self.target.job if self.target and self.handling is Handling.SERVE else None

    @property
    def handling(self) -> Handling:
        if self.state in (ReplicaState.READY, ReplicaState.SWITCHING):
            return Handling.SERVE
        return Handling.HOLD if self.target and self.target.mode is ReplicaMode.SERVE else Handling.REJECT


@dataclass(frozen=True)
class OperationFinished:
    error: ReplicaError | None = None


@dataclass(frozen=True)
class FaultDetected:
    """The process cannot serve any more."""

    error: ReplicaError


type Event = ReplicaTargetState | OperationFinished | FaultDetected


def handle_event(machine: Machine, event: Event) -> tuple[Machine, bool]:
    """Also return whether to cancel the running operation, and to start that of the new state."""
    before = machine
    if isinstance(event, OperationFinished):
        machine = _fail_operation(machine, event.error) if event.error else _finish_operation(machine)
    elif isinstance(event, ReplicaTargetState):
        machine = replace(machine, target=event)
    elif machine.state not in (ReplicaState.STOPPING, ReplicaState.STOPPED, ReplicaState.FAILED):
        machine = replace(machine, state=ReplicaState.FAILED, error=event.error)
    machine = _follow_target(machine, machine.target) if machine.target else machine
    has_changed = (machine.state, machine.next_release) != (before.state, before.next_release)
    return machine, has_changed or isinstance(event, OperationFinished)


def _finish_operation(machine: Machine) -> Machine:
    match machine.state:
        case ReplicaState.LOADING | ReplicaState.SWITCHING:
            return replace(machine, state=ReplicaState.READY, release=machine.next_release)
        case ReplicaState.QUIESCING:
            is_suspending = machine.target and machine.target.mode is ReplicaMode.SUSPEND
            return replace(machine, state=ReplicaState.CHECKPOINTING if is_suspending else ReplicaState.STOPPING)
        case ReplicaState.CHECKPOINTING:
            return replace(machine, state=ReplicaState.SUSPENDED)
        case ReplicaState.RESTORING:
            return replace(machine, state=ReplicaState.READY, error=None)
    return replace(machine, state=ReplicaState.STOPPED)


def _fail_operation(machine: Machine, error: ReplicaError) -> Machine:
    if machine.state is ReplicaState.SWITCHING:
        return replace(machine, state=ReplicaState.READY, error=error)
    if machine.state is ReplicaState.RESTORING and error.kind is ErrorKind.OUT_OF_MEMORY and machine.target:
        return replace(machine, state=ReplicaState.SUSPENDED, error=error, unreachable_revision=machine.target.revision)
    return replace(machine, state=ReplicaState.FAILED, error=error)


def _follow_target(machine: Machine, target: ReplicaTargetState) -> Machine:
    """Only a switch and a wait for calls can be interrupted. Any other operation first runs to its end."""
    release = target.release if target.mode is ReplicaMode.SERVE else None
    match machine.state:
        case ReplicaState.NEW if release:
            return replace(machine, state=ReplicaState.LOADING, next_release=release)
        case ReplicaState.READY | ReplicaState.SWITCHING | ReplicaState.QUIESCING:
            if target.mode in (ReplicaMode.SUSPEND, ReplicaMode.STOP):
                return replace(machine, state=ReplicaState.QUIESCING, next_release=None)
            known_ids = (machine.release and machine.release.id, machine.error and machine.error.release_id)
            if release and release.id not in known_ids:
                return replace(machine, state=ReplicaState.SWITCHING, next_release=release)
            return replace(machine, state=ReplicaState.READY, next_release=None)
        case ReplicaState.SUSPENDED if target.mode is ReplicaMode.STOP:
            return replace(machine, state=ReplicaState.STOPPING)
        case ReplicaState.SUSPENDED if release and target.revision != machine.unreachable_revision:
            return replace(machine, state=ReplicaState.RESTORING)
    return machine
