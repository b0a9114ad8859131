"""What the controller, the router, the gateway, the replicas and the node monitors send each other."""

from __future__ import annotations

from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from enum import StrEnum, auto
from typing import Any, Concatenate, NamedTuple, Protocol

from cortexgrid_nb.gpu.driver import GPU
from cortexgrid_nb.placement.snapshot import ResourceAssignment
from cortexgrid_nb.protocol.schemas import RunningCall, Usage
from cortexgrid_nb.records import JobStatus, ModelRef
from cortexgrid_nb.runtime.access import ModelAccess
from cortexgrid_nb.runtime.node.fork_server import get_node_cache
from cortexgrid_nb.runtime.node.output_file import FinalOutput
from cortexgrid_nb.store.documents import Release
from cortexgrid_nb.store.jobs import JobRecord
from cortexgrid_nb.store.reservations import Machine

# A client of any release finds the controller under this name, in order to replace it.
NAMESPACE = "cortexgrid"
CONTROLLER_NAME = "agent"
ROUTER_NAME = "router"
GATEWAY_NAME = "gateway"
QUEUED_HEADER = b"x-cortexgrid-queued-s"
"""How long a request has waited in the gateway."""
REPLICA_MARK = "__cortexgrid-"
"""In the name of each Serve application that the grid owns, before the replica's id."""
MAX_QUEUED_REQUESTS = 2000
MAX_ENDPOINT_LENGTH = 200
LONG_CALL_S = 2.0
"""A replica reports its oldest call once it has run for this long."""
SWITCH_DRAIN_TIMEOUT_S = 3.0
"""How long an in-place update holds new requests while those in flight finish."""
IDLE_REPORT_INTERVAL_S = 3.0
LONG_POLL_TIMEOUT_S = 20.0
DEMAND_INTERVAL_S = 2.0
"""How often the gateway repeats its report while requests wait."""

type LogRow = tuple[float, str]
type RequestRow = tuple[float, str, str, int | None, int, float, float]
"""The fields of `RequestRecord`, with a Unix time."""
type Routes = dict[str, dict[str, str]]
"""For each model's route, the HOST:PORT of its running replicas by their ids."""


@dataclass(frozen=True)
class Settings:
    store: str
    default_cache: str
    """The cache directory of a node that names none."""
    directory: str
    """On the head: a private directory for the router's sockets and files."""
    host: str
    port: int
    """With `host`, where the router listens."""
    head_ip: str
    proxy_port: int = 0
    """On an existing Ray, the port of Serve's own proxy."""
    local: bool = False
    """Every node is this machine, with this Python environment."""

    @property
    def admin_socket(self) -> str:
        return f"{self.directory}/admin"

    @property
    def internal_socket(self) -> str:
        """The router's socket for the requests that the gateway relays."""
        return f"{self.directory}/internal"

    @property
    def gateway_socket(self) -> str:
        return f"{self.directory}/gateway"

    @property
    def cache(self) -> str:
        """The cache directory of the node on which this is called."""
        return get_node_cache(self.default_cache)


class ProcessId(NamedTuple):
    pid: int
    started_at: float
    """Distinguishes the process from a later one with the same `pid`."""

    def is_same_start(self, started_at: float) -> bool:
        """Two processes compute one start time slightly differently if the system clock is adjusted in between."""
        return abs(started_at - self.started_at) < 60


@dataclass(frozen=True, kw_only=True)
class ReplicaSpec:
    """One replica, which is one Serve application."""

    id: str
    instance_id: str
    ref: ModelRef
    assignment: ResourceAssignment

    @property
    def app_name(self) -> str:
        return f"{self.ref.app_name}{REPLICA_MARK}{self.id}"


class ReplicaMode(StrEnum):
    SERVE = auto()
    DRAIN = auto()
    """The router sends it no new request. It serves those that it has, and never resumes."""
    SUSPEND = auto()
    STOP = auto()
    """Like `SUSPEND`, this is sent only once the router has no request open to the replica."""


@dataclass(frozen=True, kw_only=True)
class ReplicaTargetState:
    revision: str = field(default="", compare=False)
    """Changes whenever a compared field does. The replica acknowledges it in its status."""
    mode: ReplicaMode
    release: Release | None
    job: JobRecord | None = None
    is_forced: bool
    """It will be killed shortly, whether or not its calls have finished."""
    access: ModelAccess = field(compare=False)
    report_id: str = field(compare=False)
    """Changes to ask for a status report, and whenever `access` does. The replica returns it in its status."""
    gpu_uuids: tuple[str, ...]
    memory_limits_mib: tuple[int, ...] = field(compare=False)
    environment: dict[str, str] | None = field(repr=False, compare=False)

    @property
    def tag(self) -> object:
        """Differs between any two targets that the replica must both receive."""
        return self.revision, self.report_id, self.memory_limits_mib


class ReplicaState(StrEnum):
    NEW = auto()
    """It has no release yet. A process that Serve has restarted by itself never gets one."""
    LOADING = auto()
    READY = auto()
    SWITCHING = auto()
    QUIESCING = auto()
    """Waiting for its last calls before it suspends or stops."""
    CHECKPOINTING = auto()
    SUSPENDED = auto()
    RESTORING = auto()
    STOPPING = auto()
    STOPPED = auto()
    FAILED = auto()


class ErrorKind(StrEnum):
    MODEL = auto()
    """The model's own code or packages. Another attempt would fail too."""
    UNAVAILABLE = auto()
    """The store or a package index."""
    OUT_OF_MEMORY = auto()
    CRASH = auto()
    GPU = auto()
    """A suspend or a resume."""
    NEEDS_RESTART = auto()
    """Nothing is wrong with the release, but only a new process can serve it."""


@dataclass(frozen=True)
class ReplicaError:
    kind: ErrorKind
    message: str
    release_id: str | None = None


@dataclass(frozen=True)
class JobProgress:
    id: str
    completed: float | None = None
    total: float | None = None
    is_finished: bool = False
    error: str = ""
    """Why a finished job has no stored response."""


@dataclass(frozen=True, kw_only=True)
class ReplicaStatus:
    """A replica's whole state, so that a controller which has restarted needs nothing else."""

    id: str
    spec: ReplicaSpec
    process: ProcessId
    address: str
    sequence: int = 0
    state: ReplicaState = ReplicaState.NEW
    step: str = "starting"
    revision: str = ""
    """That of the last target state on which the replica has acted."""
    release_id: str | None = None
    error: ReplicaError | None = None
    target_mode: ReplicaMode | None = None
    in_flight: int = 0
    job: JobProgress | None = None
    """The last one that it was given."""
    long_call: RunningCall | None = None
    idle_s: float | None = None
    age_s: float = 0
    usage: Usage = field(default_factory=Usage)
    has_gpu_context: bool = False
    vram_mib: int = 0
    """The most that it holds on any of its GPUs; while it is suspended, what it held."""
    suspended_mib: int = 0
    """The host memory that it holds, or would hold, while suspended."""
    logs: tuple[LogRow, ...] = ()
    log_offset: int = field(default=0, compare=False)
    """How much of its output file it has reported."""
    requests: tuple[RequestRow, ...] = field(default=(), compare=False)
    report_id: str = field(default="", compare=False)


class Outage(NamedTuple):
    """The last start that failed for a reason outside the model. It fails the requests that were waiting for it."""

    number: int = 0
    message: str = ""


@dataclass(frozen=True, kw_only=True)
class CatalogEntry:
    """What the gateway knows about one deployed model."""

    ref: ModelRef
    owner: str
    release: Release
    access: ModelAccess
    is_routed: bool
    """The router has acknowledged a route to a running replica."""
    is_disabled: bool = False
    failure: str
    outage: Outage


@dataclass(frozen=True)
class CatalogUpdate:
    revision: tuple[str, int]
    """The controller's instance id, and a counter."""
    names: frozenset[str]
    entries: dict[str, CatalogEntry]
    """Those that have changed since the revision that the gateway named."""


@dataclass(frozen=True)
class Demand:
    queued_counts: dict[tuple[str, int], int]
    """By model, and by the number of its last outage when the requests arrived."""
    callers: dict[str, str]
    """For each of those models, who sent the first request."""
    refused_rows: tuple[tuple[str, RequestRow], ...]


@dataclass(frozen=True)
class RouterReport:
    revision: str
    draining_ids: frozenset[str]
    """The replicas that have no route, and still have an open request."""


@dataclass(frozen=True, kw_only=True)
class NodeReport:
    """What a node's monitor has measured."""

    gpu_uuids: tuple[str, ...]
    """In the order of Ray's GPU indexes."""
    gpus: tuple[GPU, ...]
    """Empty where no driver reports them."""
    process_names: dict[int, str]
    """For each process on those GPUs that the node can see."""
    replica_pids: frozenset[int]
    """The processes on those GPUs that are replicas, or their descendants."""
    ancestor_pids: dict[int, frozenset[int]]
    """For each process in `process_names`: itself and its ancestors."""
    live_holders: frozenset[ProcessId]
    exited_holders: frozenset[ProcessId]
    machine: Machine
    exited: frozenset[ProcessId]
    total_ram_mib: int
    checkpoint_error: str | None
    """The result of the checkpoint test: empty on success, None if it has not finished or there is no GPU."""
    final_output: dict[ProcessId, FinalOutput] = field(default_factory=dict)
    """For the processes in `exited`."""


class ControllerActor(Protocol):
    """What the gateway and the replicas call. `ControllerService` implements it."""

    async def check_credential(self, credential: bytes) -> bool: ...

    async def call_operation(self, name: str, body: bytes) -> tuple[int, bytes]:
        """Call a method of `ControllerAPI`. Return the HTTP status and the JSON body."""

    async def call_with_credential(
        self, credential: bytes, name: str, body: bytes, user: str
    ) -> tuple[int, bytes] | None:
        """The same, or None if `credential` is wrong."""

    async def report_status(self, status: ReplicaStatus) -> None: ...

    async def wait_for_target(self, replica_id: str, known_tag: object) -> ReplicaTargetState | None:
        """Return None after a timeout, or if the replica must first send its status."""

    async def wait_for_catalog(self, known_revision: tuple[str, int], wait_s: float) -> CatalogUpdate: ...

    async def report_demand(self, demand: Demand) -> None: ...

    async def submit_job(self, job: JobRecord) -> JobStatus:
        """Raises Conflict if its model's queue is full."""

    async def follow_job(self, job_id: str, key: bytes, wait_s: float, cancel: bool) -> tuple[JobStatus, bool] | None:
        """Also return whether it has a stored response. Return None if `key` may not see it. Raises NotFound."""

    async def render_metrics(self, key: bytes) -> bytes | None:
        """Return None if `key` is not valid."""


class ControllerLink(Protocol):
    async def call[**P, R](
        self,
        method: Callable[Concatenate[ControllerActor, P], Coroutine[Any, Any, R]],
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> R:
        """Repeat the call while the controller restarts. Raises ServiceError if it stays down."""
