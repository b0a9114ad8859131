"""What clients and the controller send each other over HTTP."""

from __future__ import annotations

import json
from dataclasses import dataclass, field

from cortexgrid_nb import errors
from cortexgrid_nb.placement.snapshot import ResourceAssignment, Snapshot
from cortexgrid_nb.records import (
    ROUTE_ROOT,
    JobStatus,
    ModelRef,
    ModelRequirements,
    ReplicaPlacement,
    ServingPhase,
    format_duration,
)
from cortexgrid_nb.store.documents import Failure, Release

PROTOCOL = 3
"""Raise it when the code in the cluster must be replaced for a newer client to work."""
CONTROLLER_ROUTE = f"{ROUTE_ROOT}/_grid"
METRICS_ROUTE = f"{CONTROLLER_ROUTE}/metrics"
JOBS_ROUTE = f"{ROUTE_ROOT}/_jobs"
NO_RESULT_HEADER = "x-cortexgrid-no-result"
"""Marks the 410 for a job that has no result, since a model can respond with 410 too."""
USER_HEADER = "x-cortexgrid-user"
"""Who calls the controller, for its events."""
ERROR_KEY = "cortexgrid_error"
HANDLED_HEADER = "x-cortexgrid-handled"
"""The model's method chose this response, so the call has run whatever the status is."""
MAP_SIZE_HEADER = "x-cortexgrid-map-size"
"""How many calls of `map` a batched method takes in one request."""
READY_MESSAGE = "ready"


def encode_error(error: errors.CortexGridError) -> bytes:
    return json.dumps({ERROR_KEY: {"type": type(error).__name__, "message": str(error)}}).encode()


def decode_error(body: bytes) -> errors.CortexGridError | None:
    """Return None if `body` is not one of this package's errors. One that has no type is a ServiceError."""
    if ERROR_KEY.encode() not in body[:30]:
        return None
    fields = json.loads(body)[ERROR_KEY]
    error_type: type[errors.CortexGridError] = getattr(errors, fields.get("type", ""), errors.ServiceError)
    return error_type(fields["message"])


@dataclass(frozen=True, kw_only=True)
class ControllerInfo:
    """The response to `hello`. A client reads it from every release, so each later field needs a default."""

    protocol: int
    ray: str
    python: tuple[int, int]
    haproxy: bool = True
    forks: bool = True
    """Earlier clients need these two fields to read the response, and so to learn that they must upgrade."""
    router_port: int = 0
    instance_id: str = ""
    """Changes when the controller restarts."""


@dataclass(frozen=True)
class Usage:
    requests: int = 0
    errors: int = 0
    per_second: float = 0
    latency_ms: float | None = None
    """The median of recent calls."""
    peak_vram_mib: int | None = None
    tokens: int = 0
    """Of prompts and completions."""
    tokens_per_second: float = 0
    """Of completions."""


@dataclass(frozen=True)
class RunningCall:
    name: str
    age_s: float
    stack: str = ""
    includes_queue: bool = False
    """Whether `age_s` may include its wait for a model thread."""

    def __str__(self) -> str:
        verb = "has been queued or running" if self.includes_queue else "has run"
        return f"a call to {self.name} {verb} for {format_duration(self.age_s)}"


@dataclass(frozen=True, kw_only=True)
class ModelView:
    ref: ModelRef
    owner: str
    phase: ServingPhase
    message: str
    release: Release | None
    candidate: Release | None = None
    failure: Failure | None = None
    num_replicas: int = 1
    pinned: bool = False
    pinned_until: float | None = None
    is_disabled: bool = False
    rollback_version: int | None = None
    vram_mib: int = 0
    """The GPU memory that its replicas hold now."""
    settled: bool = True
    """Every replica is in its target state, and none is about to start."""
    pausing: bool = False
    """A requested pause has not finished."""
    suspended_mib: int | None = None
    """The host memory of its suspended replica; None if it has none."""
    restart_reason: str = ""
    """Why its newest instance replaced one that could have been updated in place."""
    start_error: str = ""
    """Why its last start failed for a reason outside the model. The next request tries again."""
    long_call: RunningCall | None = None
    replicas: tuple[ReplicaPlacement, ...] = ()
    usage: Usage = Usage()
    log_count: int = 0
    callees: tuple[str, ...] = ()
    """The models that it calls."""
    callers: tuple[str, ...] = ()
    """The deployed models that call it."""

    @property
    def newest(self) -> Release | None:
        return self.candidate or self.release or (self.failure.release if self.failure else None)


@dataclass(frozen=True)
class Event:
    time: float
    model: str
    kind: str
    text: str
    user: str = ""


@dataclass(frozen=True)
class AllocationInterval:
    """A span of time in which a model held resources."""

    model: str
    assignment: ResourceAssignment
    start: float
    end: float | None = None


@dataclass(frozen=True, kw_only=True)
class ReservationView:
    id: str
    owner: str
    requirements: ModelRequirements
    is_ready: bool
    reason: str
    """What it waits for, until it is ready."""
    node_name: str
    gpu_ids: tuple[int, ...]
    gpu_uuids: tuple[str, ...]
    expires_at: float | None


@dataclass(frozen=True, kw_only=True)
class GridView:
    revision: str
    now: float
    python: tuple[int, int]
    snapshot: Snapshot
    models: dict[str, ModelView]
    events: tuple[Event, ...] = ()
    intervals: tuple[AllocationInterval, ...] = ()
    used_mib: dict[str, dict[int, int]] = field(default_factory=dict)
    """Measured memory by node and GPU."""
    jobs: tuple[JobStatus, ...] = ()
    """Those that are queued or running."""
    reservations: tuple[ReservationView, ...] = ()


@dataclass(frozen=True, kw_only=True)
class NodeCheck:
    name: str
    store_error: str
    checkpoint_error: str | None
    """Why replicas that hold GPU memory cannot be suspended; empty if they can, None if there is no GPU to test."""
    gpu_errors: tuple[str, ...] = ()


@dataclass(frozen=True)
class NodeDisk:
    used_bytes: dict[str, int]
    freed_file_count: int = 0
    freed_bytes: int = 0


@dataclass(frozen=True, kw_only=True)
class GridCheck:
    nodes: tuple[NodeCheck, ...]
    unreadable_documents: dict[str, str]
    """The error for each store key that the controller could not read."""
