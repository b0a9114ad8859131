"""Runs the job that a replica's target names, once, and keeps its outcome for the status reports."""

from __future__ import annotations

import asyncio
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from dataclasses import replace

from cortexgrid_nb.runtime.messages import JobProgress
from cortexgrid_nb.store.jobs import JobRecord

MAX_REMEMBERED_JOBS = 100


class JobSlot:
    def __init__(self, run_job: Callable[[JobRecord], Awaitable[str]], on_change: Callable[[], None]) -> None:
        """`run_job` stores the response, or returns why it could not. It is cancelled if the target drops the job."""
        self.progress: JobProgress | None = None
        self._run_job, self._on_change = run_job, on_change
        self._task: asyncio.Task[str] | None = None
        self._target: JobRecord | None = None
        self._finished: OrderedDict[str, JobProgress] = OrderedDict()
        """A controller that has restarted can name a job again."""

    def set_job(self, job: JobRecord | None) -> None:
        self._target = job
        if self._task and self.progress:
            if (job is None or job.id != self.progress.id) and not self._task.cancelling():
                self._task.cancel()
        elif job and job.id in self._finished:
            self.progress = self._finished[job.id]
        elif job:
            self.progress, self._task = JobProgress(job.id), asyncio.ensure_future(self._run_job(job))
            self._task.add_done_callback(self._finish_job)

    def report_progress(self, completed: float, total: float | None) -> None:
        if (progress := self.progress) and not progress.is_finished:
            self.progress = replace(progress, completed=completed, total=total)

    def _finish_job(self, task: asyncio.Task[str]) -> None:
        assert self.progress is not None
        error = "" if task.cancelled() else repr(task.exception()) if task.exception() else task.result()
        self.progress = self._finished[self.progress.id] = replace(self.progress, is_finished=True, error=error)
        if len(self._finished) > MAX_REMEMBERED_JOBS:
            self._finished.popitem(last=False)
        self._task = None
        self.set_job(self._target)
        self._on_change()
