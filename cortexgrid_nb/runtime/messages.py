"""What the controller, the gateway, the replicas and the node monitors send each other."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import StrEnum, auto
from typing import Any, NamedTuple, Protocol

from cortexgrid_nb.gpu.driver import GPU
from cortexgrid_nb.placement.snapshot import ResourceAssignment
from cortexgrid_nb.protocol.schemas import RunningCall, Usage
from cortexgrid_nb.records import ModelRef
from cortexgrid_nb.runtime.access import ModelAccess
from cortexgrid_nb.runtime.node.fork_server import get_node_cache
from cortexgrid_nb.runtime.node.output_file import FinalOutput
from cortexgrid_nb.store.documents import Release

# A client of any release finds the controller under this name, in order to replace it.
NAMESPACE = "cortexgrid"
CONTROLLER_NAME = "agent"
GATEWAY_APP = "cortexgrid"
GATEWAY_DEPLOYMENT = "gateway"
MODEL_DEPLOYMENT = "model"
MAX_QUEUED_REQUESTS = 2000
MAX_ENDPOINT_LENGTH = 200
LONG_CALL_S = 2.0
"""A replica reports its oldest call once it has run for this long."""
SWITCH_DRAIN_TIMEOUT_S = 3.0
"""How long an in-place update holds new requests while those in flight finish."""
IDLE_REPORT_INTERVAL_S = 3.0
LONG_POLL_TIMEOUT_S = 20.0

type LogRow = tuple[float, str]
type RequestRow = tuple[float, str, str, int | None, int, float, float]
"""The fields of `RequestRecord`, with a Unix time."""


@dataclass(frozen=True)
class Settings:
    store: str
    default_cache: str
    """The cache directory of a node that names none."""
    local: bool = False
    """Every node is this machine, with this Python environment."""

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
    """What the replicas of one instance share. A change needs new processes."""

    id: str
    ref: ModelRef
    node: str
    """Where Serve starts a replica for which it has no other node."""
    cpus: int
    ram_mib: int
    runtime_env: dict[str, Any] | None = None
    """None until the backend has prepared it."""


class ReplicaMode(StrEnum):
    LOAD = auto()
    """Load the release, but do not join Serve's routing yet."""
    SERVE = auto()
    SUSPEND = auto()
    """Queue new requests, finish those in flight, and release the GPU."""
    DRAIN = auto()
    """Terminating, with no successor: serve what still arrives, but never resume."""
    FORWARD = auto()
    """Terminating: send new and queued requests to the gateway."""


@dataclass(frozen=True, kw_only=True)
class ReplicaTargetState:
    revision: str = field(compare=False)
    """Changes whenever a compared field does. The replica acknowledges it in its status."""
    mode: ReplicaMode
    release: Release | None
    access: ModelAccess = field(compare=False)
    report_id: str = field(default="", compare=False)
    """Changes to ask for a status report, and whenever `access` does. The replica returns it in its status."""
    assignment: ResourceAssignment | None
    gpu_uuids: tuple[str, ...]
    retire: bool
    """Finish the requests in flight, then report `RETIRED`."""
    is_route_changing: bool
    """Its application lives on, so a proxy may not have learned yet that this replica is terminating."""
    is_forced: bool
    """It will be killed shortly, whether or not its calls have finished."""
    may_queue_forwarded: bool
    """Whether a request that it forwards may wait for a resume or a start. Those could need its own resources."""
    environment: dict[str, str] | None = field(repr=False)
    memory_limits_mib: tuple[int, ...] = field(compare=False)


class ReplicaState(StrEnum):
    LOADING = auto()
    READY = auto()
    CHECKPOINTING = auto()
    SUSPENDED = auto()
    RESTORING = auto()
    FAILED = auto()
    RETIRED = auto()


class ErrorKind(StrEnum):
    MODEL = auto()
    """The model's own code or packages. Another attempt would fail too."""
    UNAVAILABLE = auto()
    """The store or a package index."""
    OUT_OF_MEMORY = auto()
    CRASH = auto()
    GPU = auto()
    """A suspend or a resume."""


@dataclass(frozen=True)
class ReplicaError:
    kind: ErrorKind
    message: str
    release_id: str | None = None


@dataclass(frozen=True, kw_only=True)
class ReplicaStatus:
    """A replica's whole state, so that a controller which has restarted needs nothing else."""

    id: str
    spec: ReplicaSpec
    node: str
    process: ProcessId
    sequence: int = 0
    state: ReplicaState = ReplicaState.LOADING
    step: str = "starting"
    revision: str = ""
    """That of the last target state on which the replica has acted."""
    assignment: ResourceAssignment | None = None
    release_id: str | None = None
    error: ReplicaError | None = None
    restart_reason: str = ""
    """Why this process cannot reach its target state. It is reported once."""
    target_mode: ReplicaMode | None = None
    in_flight: int = 0
    forwarded: int = 0
    """The part of `in_flight` that another replica serves."""
    queued: int = 0
    """Requests that wait for a resume."""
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


@dataclass(frozen=True)
class Admission:
    """The controller's response to the gateway about one request."""

    status: AdmissionStatus
    message: str = ""


@dataclass(frozen=True)
class CatalogEntry:
    """A model, and whether the key that the gateway presented may call it."""

    ref: ModelRef
    release: Release
    is_allowed: bool


class AdmissionStatus(StrEnum):
    FORWARD = auto()
    WAIT = auto()
    REDIRECT = auto()
    UNAUTHORIZED = auto()
    NOT_FOUND = auto()
    UNAVAILABLE = auto()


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

    async def call_with_credential(self, credential: bytes, name: str, body: bytes) -> tuple[int, bytes] | None:
        """The same, or None if `credential` is wrong."""

    async def report_status(self, status: ReplicaStatus) -> None: ...

    async def wait_for_target(
        self, replica_id: str, known: tuple[str, tuple[int, ...]], report_id: str = ""
    ) -> ReplicaTargetState | None:
        """`known` is the revision and the memory limits of the replica's present target."""

    async def admit_request(
        self, name: str, key: bytes, request_id: str, wait: bool, endpoint: str = "", may_queue: bool = True
    ) -> Admission: ...

    async def render_metrics(self, key: bytes) -> bytes | None:
        """Return None if `key` is not valid."""

    async def list_catalog(self, key: bytes, name: str | None) -> list[CatalogEntry]: ...

    async def release_request(self, name: str, request_id: str) -> None: ...

    async def request_start(self, name: str) -> None: ...
