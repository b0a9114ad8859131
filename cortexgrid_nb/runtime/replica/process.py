"""One replica's process: it joins the HTTP server, the lifecycle and the control channel, and reports their state."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import math
import os
import time

from cortexgrid_nb.records import MIB
from cortexgrid_nb.runtime.backend import SystemClock
from cortexgrid_nb.runtime.http_server import serve_http, start_event_loop
from cortexgrid_nb.runtime.messages import (
    ErrorKind,
    ReplicaError,
    ReplicaMode,
    ReplicaSpec,
    ReplicaState,
    ReplicaStatus,
    ReplicaTargetState,
    Settings,
)
from cortexgrid_nb.runtime.node.disk import enter_working_directory
from cortexgrid_nb.runtime.node.process_tree import MAX_LISTING_AGE_S, OwnDescendants
from cortexgrid_nb.runtime.ports import create_listener, format_address
from cortexgrid_nb.runtime.ray_adapter.controller_link import ActorLink
from cortexgrid_nb.runtime.replica.capture import OutputCapture
from cortexgrid_nb.runtime.replica.control_channel import BUSY_REPORT_INTERVAL_S, ControlChannel
from cortexgrid_nb.runtime.replica.http.jobs import JobServer, is_in_job
from cortexgrid_nb.runtime.replica.http.server import ReplicaServer
from cortexgrid_nb.runtime.replica.job_slot import JobSlot
from cortexgrid_nb.runtime.replica.lifecycle import ReplicaLifecycle
from cortexgrid_nb.runtime.replica.model import threads
from cortexgrid_nb.runtime.replica.model.long_calls import LongCallDetector
from cortexgrid_nb.runtime.replica.operations import ModelOperations
from cortexgrid_nb.runtime.replica.state_machine import FaultDetected, Machine
from cortexgrid_nb.runtime.replica.watchdog import Watchdog


class ReplicaProcess:
    def __init__(self, spec: ReplicaSpec, settings: Settings, node_ip: str) -> None:
        self._spec, self._settings, self._descendants = spec, settings, OwnDescendants(settings.cache)
        self._loop, self._started_at = asyncio.get_running_loop(), time.monotonic()
        host = "127.0.0.1" if node_ip == settings.head_ip else node_ip
        self._listener = create_listener((host, 0))
        self._address = format_address(host, port := self._listener.getsockname()[1])
        self._channel = ControlChannel(ActorLink(), SystemClock(), self._create_status, self._receive_target)
        self._server = ReplicaServer(spec.ref, self._channel.report_activity, self._channel.report_now)
        self._operations = ModelOperations(
            spec, settings, self._server, self._descendants, self._report_step, self._report_fault
        )
        self._server.after_failure = self._operations.check_context
        self._jobs = JobSlot(
            JobServer(self._server, settings.store, self._report_fault).run_job, self._channel.report_now
        )
        self._operations.report_progress = self._report_progress
        self._lifecycle = ReplicaLifecycle(self._operations, self._apply_state)
        self._watchdog = Watchdog(self._server, port, lambda: self._lifecycle.machine, self._report_fault)
        self._long_calls, self._capture = LongCallDetector(), OutputCapture()
        self._sequence, self._step, self._report_id = itertools.count(), "starting", ""
        self._running_rss_mib = 0

    async def run(self) -> None:
        with contextlib.suppress(PermissionError):
            os.setpgid(0, 0)  # the node's monitor ends the whole group
        threads.restore_sigterm_in_forks()
        self._capture.start(self._settings.cache, self._spec.id, self._channel.report_activity)
        self._server.call_file.open(self._settings.cache)
        enter_working_directory(self._settings.cache)
        start_event_loop("control", self._channel.run)
        await asyncio.gather(serve_http(self._server, self._listener), self._watchdog.run())

    def _receive_target(self, target: ReplicaTargetState) -> None:
        """Keys and memory limits apply even while a call blocks the event loop."""
        self._server.access, has_new_report_id = target.access, target.report_id != self._report_id
        self._report_id = target.report_id
        if (gpus := self._operations.gpus) and target.memory_limits_mib:
            gpus.limits_mib = target.memory_limits_mib
            gpus.refresh_soon()
        self._loop.call_soon_threadsafe(self._lifecycle.handle_event, target)
        if has_new_report_id:
            self._channel.report_now()

    def _apply_state(self, machine: Machine) -> None:
        self._server.set_handling(machine.handling)
        self._jobs.set_job(machine.job)
        # These last under a millisecond for most models, and a report would delay the next state.
        if machine.state in (ReplicaState.QUIESCING, ReplicaState.CHECKPOINTING, ReplicaState.RESTORING):
            self._loop.call_later(0.02, self._channel.report_now)
        else:
            self._channel.report_now()

    def _report_progress(self, completed: float, total: float | None) -> None:
        if is_in_job():
            self._loop.call_soon_threadsafe(self._jobs.report_progress, completed, total)

    def _report_step(self, step: str) -> None:
        self._step = step
        self._channel.report_activity()

    def _report_fault(self, error: ReplicaError) -> None:
        self._loop.call_soon_threadsafe(self._lifecycle.handle_event, FaultDetected(error))

    def _measure_suspended_size(self, state: ReplicaState) -> int:
        """The driver's copy of the GPU memory may or may not be part of a suspended process's resident size."""
        max_age_s = MAX_LISTING_AGE_S if state in (ReplicaState.LOADING, ReplicaState.READY) else math.inf
        rss_mib, gpus = self._descendants.measure_resident_bytes(max_age_s) // MIB, self._operations.gpus
        if state is ReplicaState.READY:
            self._running_rss_mib = rss_mib
        return max(rss_mib, self._running_rss_mib + (gpus.total_mib if gpus else 0))

    def _create_status(self) -> tuple[ReplicaStatus, bool]:
        """Runs on the control channel's thread. The machine is read first, so the rest is at least as new."""
        machine, server, gpus = self._lifecycle.machine, self._server, self._operations.gpus
        state, target, error, idle_s = machine.state, machine.target, machine.error, server.metrics.idle_s
        if target and target.mode is ReplicaMode.SERVE and (reason := self._watchdog.explain_blocked_loop()):
            state, error = ReplicaState.FAILED, ReplicaError(ErrorKind.NEEDS_RESTART, reason)
        if gpus:
            gpus.refresh_soon()
        status = ReplicaStatus(
            id=f"{self._spec.id}-{os.getpid()}",
            spec=self._spec,
            process=self._descendants.root,
            address=self._address,
            sequence=next(self._sequence),
            state=state,
            step=self._step,
            revision=target.revision if target else "",
            release_id=machine.release.id if machine.release else None,
            error=error,
            target_mode=target.mode if target else None,
            job=self._jobs.progress,
            in_flight=len(server.requests),
            long_call=self._long_calls.find_long_call(server.requests),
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
        is_working = status.in_flight or threads.running_calls or state is ReplicaState.LOADING
        return status, bool(is_working or status.logs or is_recently_used)
