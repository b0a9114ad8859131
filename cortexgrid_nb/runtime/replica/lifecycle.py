"""Moves a replica to the controller's target state: it loads, switches, suspends, resumes and retires."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import os
import sys
import time
from collections import deque

import psutil

from cortexgrid_nb.errors import ServiceError
from cortexgrid_nb.gpu.driver import GPUError
from cortexgrid_nb.gpu.suspension import InsufficientMemory
from cortexgrid_nb.records import MIB
from cortexgrid_nb.replica_context import set_replica_context
from cortexgrid_nb.runtime.environment import TrackedEnvironment, set_mlflow_defaults
from cortexgrid_nb.runtime.messages import (
    LONG_CALL_S,
    ErrorKind,
    ProcessId,
    ReplicaError,
    ReplicaMode,
    ReplicaSpec,
    ReplicaState,
    ReplicaStatus,
    ReplicaTargetState,
    Settings,
)
from cortexgrid_nb.runtime.ray_adapter import internals
from cortexgrid_nb.runtime.ray_adapter.ingress import list_abandoned_tasks
from cortexgrid_nb.runtime.replica import output, resources
from cortexgrid_nb.runtime.replica.capture import OutputCapture
from cortexgrid_nb.runtime.replica.control_channel import BUSY_REPORT_INTERVAL_S, ControlChannel
from cortexgrid_nb.runtime.replica.http.server import Handling, ReplicaServer
from cortexgrid_nb.runtime.replica.model import threads
from cortexgrid_nb.runtime.replica.model.long_calls import LongCallDetector
from cortexgrid_nb.runtime.replica.model.runner import ModelRunner, NeedsNewInstance, NeedsNewProcess
from cortexgrid_nb.store.documents import Release

DRAIN_POLL_INTERVAL_S = 0.005
REQUEST_PROPAGATION_DELAY_S = 0.05
"""How long a retiring replica waits for a request that a proxy had already sent to it."""
ROUTE_PROPAGATION_DELAY_S = 0.4
"""The same while the proxies are still learning of its termination."""
SHUTDOWN_TIMEOUT_S = 10
BLOCKED_AFTER_S = 1.0
ABANDONED_AFTER_S = 8.0
"""From then on, a call that blocks the event loop counts as in flight only while its caller is connected.
Ending its process also fails the requests that the loop has not read."""
DRAIN_HANDLING = {ReplicaState.READY: Handling.SERVE, ReplicaState.SUSPENDED: Handling.FORWARD}


class ReplicaLifecycle:
    def __init__(self, replica_id: str, node: str, spec: ReplicaSpec, settings: Settings) -> None:
        self._id, self._node, self._spec, self._settings = replica_id, node, spec, settings
        self._loop, self._started_at = asyncio.get_running_loop(), time.monotonic()
        self._process = psutil.Process()
        self._channel = ControlChannel(replica_id, self._create_status, self._receive_target)
        self.server = ReplicaServer(spec.ref, self._channel.report_activity, self._channel.report_now)
        self.server.on_timeout, self._has_stuck_thread = self._check_threads, False
        self._long_calls = LongCallDetector(threads.call_start_times)
        self._capture, self._report_id = OutputCapture(), ""
        self._running_rss_mib = 0
        self._sequence = itertools.count()
        self._state, self._step, self._revision = ReplicaState.LOADING, "starting", ""
        self._error: ReplicaError | None = None
        self._restart_reasons: deque[str] = deque()
        self._target: ReplicaTargetState | None = None
        self._target_changed = asyncio.Event()
        self._gpus: resources.ReplicaGPUs | None = None
        self._environment: TrackedEnvironment | None = None
        self._transition: asyncio.Task[None] | None = None
        self._gpu_operation: asyncio.Task[None] | None = None

    async def start(self) -> None:
        """Return once Serve may send requests. If the model cannot load this never returns: Serve would try again,
        or reject the requests that are waiting for the previous version."""
        with contextlib.suppress(PermissionError):
            os.setpgid(0, 0)  # the node's monitor ends the whole group
        internals.restore_print()
        threads.restore_sigterm_in_forks()
        self._capture.start(self._settings.cache, self._id, self._channel.report_activity)
        self._channel.start()
        while not ((target := self._target) and target.assignment and target.release):
            await self._wait_for_target()
        await self._load_release(target, target.release, target.assignment.vram_mib)
        self._start_transition()
        while self._state is not ReplicaState.READY or not self._target or self._target.mode is not ReplicaMode.SERVE:
            await self._wait_for_target()

    async def _wait_for_target(self) -> None:
        self._target_changed.clear()
        await self._target_changed.wait()

    async def _load_release(self, target: ReplicaTargetState, release: Release, reserved_mib: int) -> None:
        if target.environment is not None:
            self._environment = TrackedEnvironment()
            self._environment.apply_variables(target.environment)
        set_mlflow_defaults(release.mlflow_uri)
        self._gpus = gpus = resources.ReplicaGPUs(target.gpu_uuids, reserved_mib)
        gpus.limits_mib, output.describe_cause = target.memory_limits_mib, gpus.describe_limit
        thread_count = resources.choose_thread_count(self._spec.cpus, (target.environment or {}).get("OMP_NUM_THREADS"))
        runner = ModelRunner(release.source or self._spec.ref, release, self._settings, self._report_step)
        runner.reserved_vram_mib = reserved_mib
        set_replica_context(runner)
        try:
            await gpus.refresh()
            await runner.start(lambda: resources.limit_threads(thread_count))
            await gpus.refresh()
        except NeedsNewProcess:
            self._state = ReplicaState.RETIRED
        except Exception as error:
            self._record_error(release, error)
            self._state = ReplicaState.FAILED
        else:
            self.server.runner, self._state = runner, ReplicaState.READY

    def _receive_target(self, target: ReplicaTargetState) -> None:
        if target.report_id != self._report_id:
            self.server.access, self._report_id = target.access, target.report_id
            self._channel.report_now()
        if self._gpus and target.memory_limits_mib:
            self._gpus.limits_mib = target.memory_limits_mib
            self._gpus.refresh_soon()
        self._loop.call_soon_threadsafe(self._set_target, target)

    def _set_target(self, target: ReplicaTargetState) -> None:
        previous, self._target = self._target, target
        self._target_changed.set()
        if previous is None or previous.revision != target.revision:
            self._start_transition()

    def _start_transition(self) -> None:
        """A new target cancels the work towards the previous one, except for a driver call."""
        if self._transition:
            self._transition.cancel()
        if self._target:
            self._transition = asyncio.create_task(self._reach_target(self._target))

    async def _reach_target(self, target: ReplicaTargetState) -> None:
        server, runner = self.server, self.server.runner
        server.may_queue_forwarded = target.may_queue_forwarded or self._state is ReplicaState.SUSPENDED
        if runner and self._gpus and self._state is not ReplicaState.RETIRED:
            if target.mode is ReplicaMode.FORWARD:
                server.set_handling(Handling.FORWARD)
            elif target.mode is ReplicaMode.SUSPEND:
                server.set_handling(Handling.QUEUE)
                await self._suspend_process(self._gpus)
            elif target.mode is not ReplicaMode.DRAIN:
                await self._serve_release(target, runner, self._gpus)
            else:
                await self._wait_for_gpu_operation()
                handling = DRAIN_HANDLING.get(self._state, Handling.REDIRECT)
                server.set_handling(Handling.REDIRECT if self._has_stuck_thread else handling)
        self._revision = target.revision
        self._channel.report_now()
        if runner and target.retire and self._state is not ReplicaState.RETIRED:
            await self._retire_replica(target, runner)

    async def _serve_release(
        self, target: ReplicaTargetState, runner: ModelRunner, gpus: resources.ReplicaGPUs
    ) -> None:
        await self._wait_for_gpu_operation()
        if self._state is ReplicaState.SUSPENDED:
            self._start_gpu_operation(gpus, ReplicaState.RESTORING)
            await self._wait_for_gpu_operation()
        if self._state is not ReplicaState.READY or self._has_stuck_thread:
            return
        self.server.set_handling(Handling.SERVE)
        if (
            self._environment
            and target.environment
            and (names := self._environment.apply_variables(target.environment))
        ):
            self._restart_reasons.append(f"the environment variable {', '.join(names)} changed")
        elif (release := target.release) and release.id not in (
            runner.release.id,
            self._error and self._error.release_id,
        ):
            try:
                await runner.switch(release)
            except NeedsNewInstance as error:
                self._restart_reasons.append(str(error))
            except Exception as error:
                self._record_error(release, error)

    async def _suspend_process(self, gpus: resources.ReplicaGPUs) -> None:
        await self._wait_for_gpu_operation()
        if self._state is ReplicaState.READY:
            while self.server.calls or threads.call_start_times:
                await asyncio.sleep(DRAIN_POLL_INTERVAL_S)
            self._start_gpu_operation(gpus, ReplicaState.CHECKPOINTING)
            await self._wait_for_gpu_operation()

    def _start_gpu_operation(self, gpus: resources.ReplicaGPUs, state: ReplicaState) -> None:
        async def run_operation() -> None:
            is_suspend = state is ReplicaState.CHECKPOINTING
            try:
                await (gpus.suspend() if is_suspend else gpus.resume())
                self._state = ReplicaState.SUSPENDED if is_suspend else ReplicaState.READY
            except InsufficientMemory as error:
                self._state, self._error = ReplicaState.SUSPENDED, ReplicaError(ErrorKind.OUT_OF_MEMORY, str(error))
            except GPUError as error:
                message = f"{'suspending' if is_suspend else 'resuming'} it failed: {error}"
                self._state, self._error = ReplicaState.FAILED, ReplicaError(ErrorKind.GPU, message)

        self._state, self._gpu_operation = state, asyncio.create_task(run_operation())

    async def _wait_for_gpu_operation(self) -> None:
        if self._gpu_operation and not self._gpu_operation.done():
            await asyncio.shield(self._gpu_operation)

    async def _retire_replica(self, target: ReplicaTargetState, runner: ModelRunner) -> None:
        server = self.server
        delay_s = ROUTE_PROPAGATION_DELAY_S if target.is_route_changing else REQUEST_PROPAGATION_DELAY_S
        await asyncio.sleep(delay_s)
        while server.in_flight or (server.metrics.idle_s or delay_s) < delay_s:
            if target.is_forced and (self._is_blocked() or self._has_long_request()):
                server.set_handling(Handling.REDIRECT)  # a call that it forwards would be lost with this process
                runner.threads.reject_queued_calls()
            elif target.mode is ReplicaMode.FORWARD and self._is_blocked():
                runner.threads.reject_queued_calls()
            await asyncio.sleep(DRAIN_POLL_INTERVAL_S)
        internals.close_ingress()
        await asyncio.sleep(0.001)
        while server.in_flight:
            await asyncio.sleep(DRAIN_POLL_INTERVAL_S)
        # A lifespan's shutdown may call CUDA, which blocks in a process that is checkpointed.
        if self._state is ReplicaState.READY or not (self._gpus and self._gpus.has_context):
            with contextlib.suppress(Exception):
                await asyncio.wait_for(runner.stop(), SHUTDOWN_TIMEOUT_S)
        await self._wait_for_gpu_operation()
        self._state = ReplicaState.RETIRED
        self._channel.report_now()

    @staticmethod
    def _is_blocked() -> bool:
        return any(
            time.monotonic() > started_at + BLOCKED_AFTER_S for started_at in dict(threads.call_start_times).values()
        )

    def _has_long_request(self) -> bool:
        return any(time.monotonic() > started_at + LONG_CALL_S for started_at, _ in self.server.calls.values())

    def _check_threads(self, timeout_s: float) -> None:
        """Ask for a new process once a model thread has spent `timeout_s` on one call. New requests wait for it."""
        started_at = min(dict(threads.call_start_times).values(), default=None)
        if (
            started_at is None
            or self._has_stuck_thread
            or not self._target
            or self._target.mode is not ReplicaMode.SERVE
        ):
            return
        if (remaining_s := started_at + timeout_s - time.monotonic()) > REQUEST_PROPAGATION_DELAY_S:
            self._loop.call_later(remaining_s, self._check_threads, timeout_s)
            return
        self._has_stuck_thread = True
        self.server.set_handling(Handling.QUEUE)
        if self.server.runner:
            self.server.runner.threads.reject_queued_calls()
        self._restart_reasons.append(f"a call ran beyond request_timeout={timeout_s:g}")
        self._channel.report_now()

    def _record_error(self, release: Release, error: Exception) -> None:
        kind = ErrorKind.OUT_OF_MEMORY if resources.is_out_of_memory(error) else ErrorKind.MODEL
        kind = ErrorKind.UNAVAILABLE if isinstance(error, ServiceError) else kind
        self._error = ReplicaError(kind, output.format_error(error), release.id)
        print(self._error.message, file=sys.stderr)

    def _report_step(self, step: str) -> None:
        self._step = step
        self._channel.report_activity()

    def _measure_suspended_size(self, state: ReplicaState) -> int:
        """The driver's copy of the GPU memory may or may not be part of a suspended process's resident size."""
        rss_mib = self._process.memory_info().rss // MIB
        if state is ReplicaState.READY:
            self._running_rss_mib = rss_mib
        return max(rss_mib, self._running_rss_mib + (self._gpus.total_mib if self._gpus else 0))

    def _create_status(self) -> tuple[ReplicaStatus, bool]:
        """Runs on the control channel's thread. The revision is read first, so the rest is at least as new."""
        revision, server, gpus, target = self._revision, self.server, self._gpus, self._target
        state, idle_s = self._state, server.metrics.idle_s
        long_call, in_flight = self._long_calls.find_long_call(server.calls), server.in_flight
        if long_call and long_call.age_s > ABANDONED_AFTER_S:
            in_flight = max(in_flight - sum(task in server.calls for task in list_abandoned_tasks()), 0)
        if gpus:
            gpus.refresh_soon()
        status = ReplicaStatus(
            id=self._id,
            spec=self._spec,
            node=self._node,
            process=ProcessId(self._process.pid, self._process.create_time()),
            sequence=next(self._sequence),
            state=state,
            step=self._step,
            revision=revision,
            assignment=target.assignment if target else None,
            release_id=server.runner.release.id if server.runner else None,
            error=self._error,
            restart_reason=self._restart_reasons.popleft() if self._restart_reasons else "",
            target_mode=target.mode if target else None,
            queued=server.queued_count,
            in_flight=in_flight,
            forwarded=server.forwarded_count,
            long_call=long_call,
            idle_s=idle_s,
            age_s=time.monotonic() - self._started_at,
            usage=server.metrics.sample_usage(gpus.peak_mib if gpus else None),
            has_gpu_context=bool(gpus and gpus.has_context),
            vram_mib=gpus.vram_mib if gpus else 0,
            suspended_mib=self._measure_suspended_size(state),
            logs=self._capture.read_lines(),
            log_offset=self._capture.offset,
            requests=server.request_log.take_rows(),
            report_id=self._report_id,
        )
        is_recently_used = idle_s is not None and idle_s < BUSY_REPORT_INTERVAL_S
        is_working = status.in_flight or threads.call_start_times or state is ReplicaState.LOADING
        return status, bool(is_working or status.logs or is_recently_used)
