"""Runs the operations that the state machine asks for, and passes their outcomes back to it."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from typing import Protocol

from cortexgrid_nb.runtime.messages import ReplicaError, ReplicaState, ReplicaTargetState
from cortexgrid_nb.runtime.replica.state_machine import IDLE_STATES, Event, Machine, OperationFinished, handle_event
from cortexgrid_nb.store.documents import Release


class OperationFailed(Exception):
    def __init__(self, error: ReplicaError) -> None:
        self.error = error


class Operations(Protocol):
    """Each raises nothing but OperationFailed."""

    async def load_release(self, release: Release, target: ReplicaTargetState) -> None: ...

    async def switch_release(self, release: Release) -> None:
        """It has no effect if it fails or is cancelled."""

    async def wait_for_calls(self) -> None: ...

    async def suspend_process(self) -> None: ...

    async def resume_process(self) -> None: ...

    async def stop_model(self) -> None: ...


class ReplicaLifecycle:
    def __init__(self, operations: Operations, on_change: Callable[[Machine], None]) -> None:
        self.machine = Machine()
        self._operations, self._on_change = operations, on_change
        self._task: asyncio.Task[None] | None = None

    def handle_event(self, event: Event) -> None:
        self.machine, has_new_operation = handle_event(self.machine, event)
        if has_new_operation:
            if self._task and self._task is not asyncio.current_task():
                self._task.cancel()
            is_idle = self.machine.state in IDLE_STATES
            self._task = None if is_idle else asyncio.create_task(self._run_operation(self.machine))
        self._on_change(self.machine)

    async def _run_operation(self, machine: Machine) -> None:
        try:
            await self._start_operation(machine)
        except OperationFailed as failure:
            self.handle_event(OperationFinished(failure.error))
        else:
            self.handle_event(OperationFinished())

    def _start_operation(self, machine: Machine) -> Awaitable[None]:
        operations, release = self._operations, machine.next_release
        match machine.state:
            case ReplicaState.LOADING if release and machine.target:
                return operations.load_release(release, machine.target)
            case ReplicaState.SWITCHING if release:
                return operations.switch_release(release)
            case ReplicaState.QUIESCING:
                return operations.wait_for_calls()
            case ReplicaState.CHECKPOINTING:
                return operations.suspend_process()
            case ReplicaState.RESTORING:
                return operations.resume_process()
        return operations.stop_model()
