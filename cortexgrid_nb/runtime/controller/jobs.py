"""Gives each queued job to a replica, at most once. A job's phase changes only once the change is stored."""

from __future__ import annotations

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace

from cortexgrid_nb.errors import Conflict, NotFound, ServiceError
from cortexgrid_nb.records import JobPhase, JobStatus, format_duration, to_datetime
from cortexgrid_nb.runtime.backend import AsyncStore, Clock
from cortexgrid_nb.runtime.controller.event_log import EventLog
from cortexgrid_nb.runtime.controller.state import DeploymentState, Goal, Replica
from cortexgrid_nb.runtime.controller.tasks import TaskSet
from cortexgrid_nb.runtime.messages import JobProgress, ReplicaState
from cortexgrid_nb.store import jobs as stored
from cortexgrid_nb.store.jobs import JobRecord, ResponseHead

LOST_MESSAGE = "its replica ended while it ran, so it may have run; it was not repeated"


class JobManager:
    def __init__(
        self, states: Mapping[str, DeploymentState], store: AsyncStore, clock: Clock, events: EventLog, tasks: TaskSet
    ) -> None:
        self._states, self._store, self._clock, self._events, self._tasks = states, store, clock, events, tasks
        self._jobs: dict[str, JobRecord] = {}
        self._unfinished: dict[str, JobRecord] = {}
        """Oldest first."""
        self._outages: dict[str, int] = {}
        """For each queued job, the number of its model's last outage when the job was first seen."""
        self._locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def load_jobs(self) -> dict[str, str]:
        """Return the error for each record that cannot be read."""
        records, errors = await self._store.read_all_tolerant(stored.JOB_RECORDS, JobRecord)
        for job in sorted(records.values(), key=lambda job: job.submitted_at):
            self._remember_job(job)
        return errors

    def get_job(self, job_id: str) -> JobRecord:
        job = self._jobs.get(job_id)
        if job is None or self._is_expired(job):
            raise NotFound(
                f"there is no job {job_id[:40]!r}; a job is kept for {format_duration(stored.JOB_RETENTION_S)}"
            )
        return job

    def list_jobs(self, *, unfinished_only: bool) -> list[JobRecord]:
        self._jobs = self._jobs if unfinished_only else {i: j for i, j in self._jobs.items() if not self._is_expired(j)}
        return list((self._unfinished if unfinished_only else self._jobs).values())

    def check_no_running_jobs(self, is_affected: Callable[[Replica], bool], action: str) -> None:
        jobs = [r.job for state in self._states.values() for r in state.replicas if r.job and is_affected(r)]
        if jobs:
            names = "; ".join(map(str, jobs))
            raise Conflict(f"{action} would end {names}. Wait for it, cancel it, or use force=True or --force")

    def describe_job(self, job: JobRecord) -> JobStatus:
        progress = self._find_progress(job) or job
        return JobStatus(
            id=job.id,
            model=str(job.ref),
            endpoint=job.endpoint,
            version=job.version,
            caller=job.caller,
            phase=job.phase,
            completed=progress.completed,
            total=progress.total,
            submitted_at=to_datetime(job.submitted_at),
            started_at=to_datetime(job.started_at) if job.started_at else None,
            finished_at=to_datetime(job.finished_at) if job.finished_at else None,
            error=job.error
            if job.is_trusted or not job.has_result
            else "the model raised an exception" * bool(job.error),
        )

    async def submit_job(self, job: JobRecord) -> None:
        """The gateway has stored its body. A repeated call does nothing."""
        async with self._locks[job.id]:
            if job.id not in self._jobs:
                if (state := self._states.get(str(job.ref))) and state.queued_job_count >= stored.MAX_QUEUED_JOBS:
                    raise Conflict(f"{stored.MAX_QUEUED_JOBS} jobs are already queued for {job.ref}")
                await self._store.write(stored.get_job_record_key(job.id), job)
                self._remember_job(job)

    async def cancel_job(self, job_id: str) -> None:
        await self._finish_job(self.get_job(job_id).id, JobPhase.CANCELLED, "it was cancelled")

    async def cancel_queued_jobs(self, key_digest: str) -> None:
        for job in list(self._unfinished.values()):
            if job.key_digest == key_digest and self._jobs[job.id].phase is JobPhase.QUEUED:
                await self._finish_job(job.id, JobPhase.CANCELLED, "its key was revoked before it started")

    def observe_jobs(self) -> None:
        """Before planning: finish what has ended, and tell each model and replica about its jobs."""
        self._clear_assignments()
        for job in self._unfinished.values():
            state, replica = self._states.get(str(job.ref)), self._find_replica(job)
            if job.phase is JobPhase.QUEUED:
                if reason := self._explain_unrunnable(job, state):
                    self._tasks.start(("job", job.id), self._finish_job, job.id, JobPhase.FAILED, reason)
                elif state:
                    state.queued_job_count += 1
                continue
            progress = self._find_progress(job)
            if replica:
                replica.job = job
            if replica is None or replica.status.state is ReplicaState.SUSPENDED or (progress and progress.is_finished):
                self._tasks.start(("job", job.id), self._collect_job, job.id, progress.error if progress else "")

    def _clear_assignments(self) -> None:
        """Keep only those that are being stored."""
        for state in self._states.values():
            state.queued_job_count = 0
            for replica in state.replicas:
                if (job := replica.job) and not (
                    job.id in self._unfinished and self._tasks.is_running(("job", job.id))
                ):
                    replica.job = None

    def dispatch_jobs(self, *, has_overdue_model: bool) -> None:
        """After planning, so that between two jobs a waiting model can take the GPU."""
        free_replicas: dict[str, list[Replica]] = {}
        for job in self._unfinished.values():
            state = self._states.get(name := str(job.ref))
            if job.phase is not JobPhase.QUEUED or not (state and state.current):
                continue
            if name not in free_replicas:
                free_replicas[name] = self._list_free_replicas(state, has_overdue_model=has_overdue_model)
            is_served = state.current.release.model_identity == job.model_identity
            if free_replicas[name] and is_served and not self._tasks.is_running(("job", job.id)):
                replica = free_replicas[name].pop(0)
                replica.job, state.last_used = job, self._clock.now()
                self._tasks.start(("job", job.id), self._start_job, job.id, replica.id)

    @staticmethod
    def _list_free_replicas(state: DeploymentState, *, has_overdue_model: bool) -> list[Replica]:
        """With several replicas, jobs would otherwise always overlap, and the model would never be preempted."""
        if state.record.candidate or (has_overdue_model and any(replica.has_job for replica in state.replicas)):
            return []
        return [r for r in state.routed_replicas if r.status.state is ReplicaState.READY and not r.has_job]

    def _explain_unrunnable(self, job: JobRecord, state: DeploymentState | None) -> str:
        if state is None or state.goal is Goal.DELETE:
            return f"{job.ref} was undeployed before the job started"
        record = state.record
        if all(release.model_identity != job.model_identity for release in record.active_releases):
            return f"version {job.version} of {job.ref}, which received the job, was replaced before it started"
        has_outage = self._outages.setdefault(job.id, state.outage.number) != state.outage.number
        if (state.is_failed and record.failure) or has_outage:
            cause = record.failure.message if state.is_failed and record.failure else state.outage.message
            return f"{job.ref} could not start" + (f":\n{cause}" if job.is_trusted else "")
        return ""

    def _find_replica(self, job: JobRecord) -> Replica | None:
        state = self._states.get(str(job.ref)) if job.phase is JobPhase.RUNNING else None
        return next((replica for replica in state.replicas if replica.id == job.replica_id), None) if state else None

    def _find_progress(self, job: JobRecord) -> JobProgress | None:
        progress = replica.status.job if (replica := self._find_replica(job)) else None
        return progress if progress and progress.id == job.id else None

    def _is_expired(self, job: JobRecord) -> bool:
        return job.finished_at is not None and self._clock.now() > job.finished_at + stored.JOB_RETENTION_S

    def _remember_job(self, job: JobRecord) -> None:
        self._jobs[job.id] = self._unfinished[job.id] = job
        if job.phase.is_final:
            for by_id in (self._unfinished, self._outages, self._locks):
                by_id.pop(job.id, None)
        self._events.notify_change()

    async def _save_job(self, job: JobRecord) -> None:
        await self._store.write(stored.get_job_record_key(job.id), job)
        self._remember_job(job)

    async def _start_job(self, job_id: str, replica_id: str) -> None:
        async with self._locks[job_id]:
            if (job := self._jobs[job_id]).phase is JobPhase.QUEUED:
                now = self._clock.now()
                await self._save_job(replace(job, phase=JobPhase.RUNNING, replica_id=replica_id, started_at=now))

    async def _collect_job(self, job_id: str, error: str) -> None:
        """The replica has stored the response, unless it has died or reports `error`."""
        try:
            head = await self._store.read(stored.get_job_head_key(job_id), ResponseHead)
        except NotFound:
            await self._finish_job(job_id, JobPhase.FAILED, error or LOST_MESSAGE)
        else:
            phase = JobPhase.FAILED if head.error else JobPhase.SUCCEEDED
            await self._finish_job(job_id, phase, head.error, has_result=True)

    async def _finish_job(self, job_id: str, phase: JobPhase, error: str, has_result: bool = False) -> None:
        async with self._locks[job_id]:
            if (job := self._jobs[job_id]).phase.is_final:
                return
            now, progress = self._clock.now(), self._find_progress(job) or job
            job = replace(job, completed=progress.completed, total=progress.total)
            await self._save_job(replace(job, phase=phase, error=error, has_result=has_result, finished_at=now))
        if phase is JobPhase.FAILED and not has_result:
            self._events.record_event(str(job.ref), "job", f"{job} failed: {error.splitlines()[-1]}")
        with contextlib.suppress(ServiceError):  # `gc` deletes it with the job
            await self._store.delete(stored.get_job_request_key(job_id))
