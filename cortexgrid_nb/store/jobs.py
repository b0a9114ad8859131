"""A job is a stored request: its record, its body, and then its response."""

from __future__ import annotations

import io
import tempfile
from dataclasses import dataclass, field
from typing import IO

from cortexgrid_nb.records import MIB, JobPhase, ModelRef
from cortexgrid_nb.store.documents import ModelIdentity
from cortexgrid_nb.store.store import Store

JOBS = "jobs/"
JOB_RECORDS = f"{JOBS}records/"
JOB_RETENTION_S = 7 * 86400
MAX_RESULT_BYTES = 1024 * MIB
MAX_QUEUED_JOBS = 2000
"""For each model."""
SPOOL_BYTES = MIB


@dataclass(frozen=True, kw_only=True)
class JobRecord:
    id: str
    ref: ModelRef
    version: int
    model_identity: ModelIdentity = field(repr=False)
    endpoint: str
    query: str = field(default="", repr=False)
    headers: dict[str, str] = field(default_factory=dict)
    """Those that say how the body is encoded."""
    caller: str
    is_trusted: bool
    key_digest: str = field(repr=False)
    submitted_at: float
    phase: JobPhase = JobPhase.QUEUED
    replica_id: str = ""
    started_at: float | None = None
    finished_at: float | None = None
    has_result: bool = False
    """Whether its response is stored. That of a failed call holds the error."""
    error: str = ""
    completed: float | None = None
    total: float | None = None
    """This and `completed` are its progress when it ended."""

    def __str__(self) -> str:
        return f"job {self.id[:8]} ({self.ref}{self.endpoint}, from {self.caller.strip('()')})"


@dataclass(frozen=True)
class ResponseHead:
    status: int
    headers: list[tuple[str, str]]
    error: str = ""


def get_job_record_key(job_id: str) -> str:
    return f"{JOB_RECORDS}{job_id}.json"


def get_job_request_key(job_id: str) -> str:
    return f"{JOBS}requests/{job_id}"


def get_job_result_key(job_id: str) -> str:
    """The object is the response's body. `get_job_head_key` is written after it."""
    return f"{JOBS}results/{job_id}"


def get_job_head_key(job_id: str) -> str:
    return f"{JOBS}heads/{job_id}.json"


def write_file(store: Store, key: str, file: IO[bytes]) -> None:
    size = file.seek(0, io.SEEK_END)
    file.seek(0)
    store.backend.write(key, file, size)


def read_file(store: Store, key: str) -> IO[bytes]:
    """Return a temporary file, which is positioned at its end."""
    store.backend.read(key, file := tempfile.SpooledTemporaryFile(SPOOL_BYTES))  # noqa: SIM115
    file.seek(0, io.SEEK_END)
    return file


def delete_expired_jobs(store: Store, now: float) -> tuple[int, int]:
    """Delete what belongs to no job that is unfinished, or finished within `JOB_RETENTION_S`. Return count and size."""
    objects = list(store.backend.list_objects(JOBS))
    records, errors = store.read_all_tolerant(JOB_RECORDS, JobRecord)
    kept_ids = {job.id for job in records.values() if now < (job.finished_at or now) + JOB_RETENTION_S}
    known_ids = {job.id for job in records.values()}

    def is_expired(key: str, modified_at: float) -> bool:
        job_id = key.rpartition("/")[2].removesuffix(".json")
        is_known = job_id in known_ids and key not in errors
        return job_id not in kept_ids and (is_known or now > modified_at + JOB_RETENTION_S)

    expired = [info for info in objects if is_expired(info.key, info.modified_at)]
    for info in expired:
        store.backend.delete(info.key)
    return len(expired), sum(info.size for info in expired)
