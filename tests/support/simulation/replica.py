"""A replica process: the real lifecycle and control channel, on simulated operations.

A release's config says how it misbehaves.
"""

import asyncio
import itertools

from cortexgrid_nb.protocol.schemas import RunningCall
from cortexgrid_nb.records import ModelRef
from cortexgrid_nb.runtime.messages import LONG_CALL_S, ErrorKind, ProcessId, ReplicaError, ReplicaState, ReplicaStatus
from cortexgrid_nb.runtime.replica.control_channel import ControlChannel
from cortexgrid_nb.runtime.replica.job_slot import JobSlot
from cortexgrid_nb.runtime.replica.lifecycle import OperationFailed, ReplicaLifecycle
from cortexgrid_nb.runtime.replica.state_machine import FaultDetected, Handling
from cortexgrid_nb.store.jobs import ResponseHead, get_job_head_key
from cortexgrid_nb.store.store import encode_document


class CallFailed(Exception):
    pass


class SimulatedReplica:
    def __init__(self, world, spec):
        self.world, self.spec, self.assignment, self.node = world, spec, spec.assignment, spec.assignment.node
        self.process = ProcessId(next(world.ids), 0)
        self.id = f"{spec.id}-{self.process.pid}"
        self.holds_gpu, self.is_alive, self.exit_cause = False, True, ""
        self.calls, self.child_pid = {}, None
        """With a child, that holds the GPU memory, until it is killed like the replica."""
        self._last_used, self._report_id = None, ""
        self._sequence, self._started_at = itertools.count(), world.now()
        self._tasks, self._changed = set(), asyncio.Event()
        self.lifecycle = ReplicaLifecycle(self, self._apply_state)
        self._jobs = JobSlot(lambda job: self._start_task(self._run_job(job)), self._notify_change)
        self._channel = ControlChannel(world, world.clock, self._create_status, self._receive_target)
        self._start_task(self._channel.run())

    @property
    def state(self):
        return self.lifecycle.machine.state

    @property
    def release(self):
        return self.lifecycle.machine.release

    def exit(self, cause):
        self.is_alive, self.holds_gpu = False, self.holds_gpu and self.child_pid is not None
        self._jobs.set_job(None)
        self.exit_cause = self.exit_cause or cause
        for task in (*self._tasks, self.lifecycle._task):
            if task:
                task.cancel()

    def kill_child(self):
        self.child_pid, self.holds_gpu = None, False
        if self.is_alive:
            self.exit_cause = "crash"
            self.lifecycle.handle_event(FaultDetected(ReplicaError(ErrorKind.CRASH, "its child process exited")))

    async def call(self, duration_s):
        """Return the id of the release that served the call, or None to give the call back to the router."""
        task = self._start_task(self._handle_call(duration_s))
        await asyncio.wait([task])
        if task.cancelled():
            raise CallFailed(f"the replica died: {self.exit_cause}")
        return task.result()

    async def load_release(self, release, target):
        fault = release.config.get("fault")
        if not self.world.allocate_gpu(self):
            raise OperationFailed(ReplicaError(ErrorKind.OUT_OF_MEMORY, "out of memory", release.id))
        self.child_pid = next(self.world.ids) if release.setup == "child" else None
        self.calls["__init__"] = self.world.now()
        await asyncio.sleep(1e9 if fault == "hang" else self.world.rng.uniform(0.1, 2))
        del self.calls["__init__"]
        if fault == "crash":
            self.exit("crash")
            await asyncio.Future()
        if self.world.is_index_down:
            raise OperationFailed(ReplicaError(ErrorKind.UNAVAILABLE, "no index", release.id))
        if fault == "raise":
            raise OperationFailed(ReplicaError(ErrorKind.MODEL, "ValueError", release.id))

    async def switch_release(self, release):
        await asyncio.sleep(self.world.rng.uniform(0.01, 0.5))
        if self.calls or release.content.endswith("stateful"):
            raise OperationFailed(ReplicaError(ErrorKind.NEEDS_RESTART, "its state has changed", release.id))
        if release.content.endswith("broken"):
            raise OperationFailed(ReplicaError(ErrorKind.MODEL, "NameError", release.id))

    async def wait_for_calls(self):
        await self._wait_until(lambda: not self.calls)

    async def suspend_process(self):
        await self._call_driver("suspended")
        self.holds_gpu = False

    async def resume_process(self):
        if not self.world.allocate_gpu(self):
            raise OperationFailed(ReplicaError(ErrorKind.OUT_OF_MEMORY, "GPU is full"))
        await self._call_driver("resumed")

    async def stop_model(self):
        await self.world.delay()

    async def _call_driver(self, outcome):
        await asyncio.sleep(self.world.rng.uniform(0.01, 0.5))
        if self.world.rng.random() < self.world.checkpoint_failure_rate:
            self.world.counts["failed checkpoints"] += 1
            raise OperationFailed(ReplicaError(ErrorKind.GPU, "the driver failed"))
        self.world.counts[outcome] += 1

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
        self._channel.report_now()

    def _apply_state(self, machine):
        self._jobs.set_job(machine.job)
        self._notify_change()

    async def _run_job(self, job):
        if self.release.model_identity != job.model_identity:
            return "its version was replaced"
        self.world.job_runs[job.id] += 1
        await self._handle_call(float(job.query))
        self.world.store.documents[get_job_head_key(job.id)] = encode_document(ResponseHead(200, []))
        return ""

    async def _handle_call(self, duration_s):
        await self._wait_until(lambda: self.lifecycle.machine.handling is not Handling.HOLD)
        if self.lifecycle.machine.handling is Handling.REJECT:
            return None
        if not self.holds_gpu:
            self.world.violations.append(f"{self.id} served a call while it was suspended")
        release, self.calls[asyncio.current_task()] = self.release, self.world.now()
        self._notify_change()
        try:
            await asyncio.sleep(duration_s)
            for callee in release.callees:
                await self.world.call_model(ModelRef.parse(callee), duration_s)
            return release.id
        finally:
            del self.calls[asyncio.current_task()]
            self._last_used = self.world.now()
            self._notify_change()

    def _receive_target(self, target):
        self._report_id = target.report_id
        self.lifecycle.handle_event(target)

    def _create_status(self):
        now, machine = self.world.now(), self.lifecycle.machine
        age_s = now - min(self.calls.values(), default=now)
        status = ReplicaStatus(
            id=self.id,
            spec=self.spec,
            process=self.process,
            address=self.id,
            sequence=next(self._sequence),
            state=machine.state,
            revision=machine.target.revision if machine.target else "",
            release_id=self.release and self.release.id,
            error=machine.error,
            target_mode=machine.target and machine.target.mode,
            in_flight=0 if machine.state is ReplicaState.LOADING else len(self.calls),
            job=self._jobs.progress,
            long_call=RunningCall("run", age_s) if age_s >= LONG_CALL_S else None,
            idle_s=self._last_used and now - self._last_used,
            age_s=now - self._started_at,
            has_gpu_context=self.holds_gpu,
            vram_mib=self.assignment.vram_mib if self.release else 0,
            suspended_mib=200 + self.assignment.vram_mib,
            report_id=self._report_id,
        )
        return status, 0 < age_s < 2 * LONG_CALL_S
