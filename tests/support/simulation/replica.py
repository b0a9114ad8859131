"""A replica process that follows its target state as the real one does. A release's config says how it misbehaves."""

import asyncio
import contextlib
import itertools

from cortexgrid_nb.protocol.schemas import RunningCall
from cortexgrid_nb.records import ModelRef
from cortexgrid_nb.runtime.messages import (
    IDLE_REPORT_INTERVAL_S,
    LONG_CALL_S,
    ErrorKind,
    ProcessId,
    ReplicaError,
    ReplicaMode,
    ReplicaState,
    ReplicaStatus,
)


class CallFailed(Exception):
    pass


class FakeReplica:
    def __init__(self, world, spec, node):
        self.world, self.spec, self.node = world, spec, node
        self.process = ProcessId(next(world.ids), 0)
        self.id = f"replica-{self.process.pid}"
        self.serve_state = "STARTING"
        self.state, self.release, self.target, self.error = ReplicaState.LOADING, None, None, None
        self.holds_gpu, self.is_alive = False, True
        self.calls, self.queued_count, self.forwarded_count = {}, 0, 0
        self._handling, self._revision, self._restart_reason, self._last_used = "queue", "", "", None
        self._sequence, self._started_at = itertools.count(), world.now()
        self._report_due, self._changed = asyncio.Event(), asyncio.Event()
        self._tasks, self._transition, self._gpu_operation = set(), None, None
        for coroutine in (self._send_reports(), self._receive_targets(), self._load_release()):
            self._start_task(coroutine)

    @property
    def assignment(self):
        return self.target and self.target.assignment

    def exit(self):
        self.is_alive = self.holds_gpu = False
        for task in self._tasks:
            task.cancel()

    async def call(self, duration_s, may_queue=True):
        """Return the id of the release that served the call."""
        if not self.is_alive:
            raise CallFailed("connection refused")
        task = self._start_task(self._handle_call(duration_s, may_queue))
        await asyncio.wait([task])
        if task.cancelled():
            raise CallFailed("the replica died")
        return task.result()

    def _start_task(self, coroutine):
        self._tasks.add(task := asyncio.create_task(coroutine))
        task.add_done_callback(self._tasks.discard)
        return task

    async def _wait_until(self, condition):
        while not condition():
            await self._changed.wait()

    def _notify_change(self):
        self._changed.set()
        self._changed = asyncio.Event()
        self._report_due.set()

    async def _handle_call(self, duration_s, may_queue):
        if self._handling == "queue" and not may_queue:
            return None
        self.queued_count += 1
        self._notify_change()
        await self._wait_until(lambda: self._handling != "queue")
        self.queued_count -= 1
        if self._handling == "redirect":
            self._notify_change()
            return None
        try:
            if self._handling == "forward":
                self.forwarded_count += 1
                self._notify_change()
                try:
                    may_queue = may_queue and (self.target.may_queue_forwarded or self.state is ReplicaState.SUSPENDED)
                    return await self.world.call_through_gateway(self.spec.ref, duration_s, may_queue)
                finally:
                    self.forwarded_count -= 1
            assert self.holds_gpu, "a suspended replica served a call"
            release_id, self.calls[asyncio.current_task()] = self.release.id, self.world.now()
            self._notify_change()
            await asyncio.sleep(duration_s)
            for callee in self.release.callees:
                await self.world.call_model(ModelRef.parse(callee), duration_s)
            return release_id
        finally:
            self.calls.pop(asyncio.current_task(), None)
            self._last_used = self.world.now()
            self._notify_change()

    async def _send_reports(self):
        while True:
            self._report_due.clear()
            now = self.world.now()
            age_s = now - min(self.calls.values(), default=now)
            restart_reason, self._restart_reason = self._restart_reason, ""
            status = ReplicaStatus(
                id=self.id,
                spec=self.spec,
                node=self.node,
                process=self.process,
                sequence=next(self._sequence),
                state=self.state,
                revision=self._revision,
                assignment=self.assignment,
                release_id=self.release and self.release.id,
                error=self.error,
                restart_reason=restart_reason,
                target_mode=self.target and self.target.mode,
                in_flight=(len(self.calls) if self.release else 0) + self.forwarded_count,
                forwarded=self.forwarded_count,
                queued=self.queued_count,
                long_call=RunningCall("run", age_s) if age_s >= LONG_CALL_S else None,
                idle_s=self._last_used and now - self._last_used,
                age_s=now - self._started_at,
                has_gpu_context=self.holds_gpu,
                vram_mib=self.assignment.vram_mib if self.assignment and self.release else 0,
                suspended_mib=200 + (self.assignment.vram_mib if self.assignment else 0),
            )
            await self.world.call_controller(lambda service, status=status: service.report_status(status))
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._report_due.wait(), 1 if self.calls else IDLE_REPORT_INTERVAL_S)

    async def _receive_targets(self):
        while True:
            known = (self.target.revision, self.target.memory_limits_mib) if self.target else ("", ())
            target = await self.world.call_controller(
                lambda service, known=known: service.wait_for_target(self.id, known)
            )
            if target:
                self.target = target
                if target.revision != known[0]:
                    self._start_transition()

    async def _load_release(self):
        await self._wait_until(lambda: self.assignment and self.target.release)
        release, rng = self.target.release, self.world.rng
        self.calls["__init__"] = self.world.now()
        fault = release.config.get("fault")
        if not self.world.allocate_gpu(self):
            self.state, self.error = (
                ReplicaState.FAILED,
                ReplicaError(ErrorKind.OUT_OF_MEMORY, "out of memory", release.id),
            )
        else:
            await asyncio.sleep(1e9 if fault == "hang" else rng.uniform(0.1, 2))
            if fault == "crash":
                return self.exit()
            if self.world.is_index_down:
                self.state, self.error = (
                    ReplicaState.FAILED,
                    ReplicaError(ErrorKind.UNAVAILABLE, "no index", release.id),
                )
            elif fault == "raise":
                self.state, self.error = ReplicaState.FAILED, ReplicaError(ErrorKind.MODEL, "ValueError", release.id)
            else:
                self.state, self.release = ReplicaState.READY, release
        del self.calls["__init__"]
        self._start_transition()
        await self._wait_until(lambda: self.state is ReplicaState.READY and self.target.mode is ReplicaMode.SERVE)
        if self.serve_state == "STARTING":
            self.serve_state = "RUNNING"
        return None

    def _start_transition(self):
        if self._transition:
            self._transition.cancel()
        self._transition = self._start_task(self._reach_target(self.target))
        self._notify_change()

    async def _reach_target(self, target):
        is_active = self.release and self.state is not ReplicaState.RETIRED
        if is_active and target.mode in (ReplicaMode.FORWARD, ReplicaMode.SUSPEND):
            self._handling = "forward" if target.mode is ReplicaMode.FORWARD else "queue"
            self._notify_change()
        if is_active and target.mode is not ReplicaMode.FORWARD:
            await self._wait_for_gpu_operation()
            if target.mode is ReplicaMode.SUSPEND:
                if self.state is ReplicaState.READY:
                    await self._wait_until(lambda: not self.calls)
                    await self._run_gpu_operation(ReplicaState.CHECKPOINTING)
            elif target.mode is ReplicaMode.DRAIN:
                self._handling = {"ready": "serve", "suspended": "forward"}.get(self.state, "redirect")
            else:
                await self._serve(target.release)
        self._revision = target.revision
        self._notify_change()
        if is_active and target.retire:
            await asyncio.sleep(0.4)
            await self._wait_until(lambda: not (self.calls or self.forwarded_count or self.queued_count))
            await self._wait_for_gpu_operation()
            self.state = ReplicaState.RETIRED
            self._notify_change()

    async def _serve(self, release):
        if self.state is ReplicaState.SUSPENDED:
            await self._run_gpu_operation(ReplicaState.RESTORING)
        if self.state is not ReplicaState.READY:
            return
        self._handling = "serve"
        self._notify_change()
        if release and release.id not in (self.release.id, self.error and self.error.release_id):
            await asyncio.sleep(self.world.rng.uniform(0.01, 0.5))
            if self.calls or release.content.endswith("stateful"):
                self._restart_reason = "its state has changed"
            elif release.content.endswith("broken"):
                self.error = ReplicaError(ErrorKind.MODEL, "NameError", release.id)
            else:
                self.release = release

    async def _wait_for_gpu_operation(self):
        if self._gpu_operation:
            await asyncio.shield(self._gpu_operation)

    async def _run_gpu_operation(self, state):
        async def run_operation():
            if state is ReplicaState.RESTORING and not self.world.allocate_gpu(self):
                self.state, self.error = ReplicaState.SUSPENDED, ReplicaError(ErrorKind.OUT_OF_MEMORY, "GPU is full")
                return
            await asyncio.sleep(self.world.rng.uniform(0.01, 0.5))
            if self.world.rng.random() < self.world.checkpoint_failure_rate:
                self.world.counts["failed checkpoints"] += 1
                self.state, self.error = ReplicaState.FAILED, ReplicaError(ErrorKind.GPU, "the driver failed")
            else:
                self.holds_gpu = state is ReplicaState.RESTORING
                self.state = ReplicaState.READY if self.holds_gpu else ReplicaState.SUSPENDED
                self.world.counts[self.state] += 1
            self._notify_change()

        self.state, self._gpu_operation = state, self._start_task(run_operation())
        await self._wait_for_gpu_operation()
