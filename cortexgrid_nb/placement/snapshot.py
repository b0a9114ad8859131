"""The planner's input and output."""

from __future__ import annotations

from dataclasses import dataclass, field

from cortexgrid_nb.records import ModelRequirements

# Ray counts resources in ten-thousandths. GPU shares and CPUs use the same unit, so sums are exact.
WHOLE = 10_000


@dataclass(frozen=True)
class Node:
    id: str
    name: str
    ip: str = ""
    gpu_count: int = 0
    gpu_memory_mib: int = 0
    """The size of each GPU."""
    cpus: int = 0
    ram_mib: int = 0
    labelled: bool = True
    """Whether the node advertises `vram_mib` as a Ray resource and label."""
    simulated: bool = False
    is_drained: bool = False
    is_autoscaled: bool = False
    """Ray's autoscaler has started it, and may add others."""


@dataclass(frozen=True)
class ResourceAssignment:
    """The resources of one replica. `share` and `vram_mib` apply to each of its GPUs."""

    node: str
    gpu_ids: tuple[int, ...] = ()
    share: int = 0
    vram_mib: int = 0
    cpus: int = 0
    ram_mib: int = 0

    def shares_gpu_with(self, other: ResourceAssignment) -> bool:
        return self.node == other.node and not set(self.gpu_ids).isdisjoint(other.gpu_ids)


@dataclass(frozen=True)
class Allocation:
    """Resources that are in use: by a replica of `model`, or with `model=None` by work outside the grid."""

    assignment: ResourceAssignment
    model: str | None = None
    extra: bool = False
    """A replica beyond the model's first."""
    terminating: bool = False
    """About to be released."""
    stalled: bool = False
    """To be released once a long call ends, or its drain timeout passes."""
    holder: str = ""
    """For work outside the grid: a description, such as a process name."""
    holder_pid: int = 0
    is_reservation: bool = False
    job: str = ""
    """The job that its replica runs. Nothing takes it before that ends."""


@dataclass(frozen=True)
class RunningModel:
    """A model that holds resources."""

    last_used: float
    in_flight: int = 0
    pinned: bool = False
    protected: bool = False
    """Loading, updating, or yet to respond to the request that resumed it."""
    missing_replicas: int = 0
    has_long_call: bool = False
    """Preempting it would have to wait for that call."""
    is_between_jobs: bool = False
    """It has had its turn, and counts as idle although more jobs are queued."""
    resume_cost_s: float = 0
    """The expected time to serve it again after a preemption."""


@dataclass(frozen=True)
class PendingModel:
    """A model that needs resources. If it holds some, its new instance replaces the old one."""

    model: str
    requirements: ModelRequirements
    since: float
    replica_count: int = 1
    suspended_at: ResourceAssignment | None = None
    """What its suspended replica needs in order to resume."""
    resume_gain_s: float = 0
    """How much sooner it would respond after a resume than after a new start."""
    node_ids: frozenset[str] | None = None
    """Set for a reservation, which is planned first and on these nodes only."""


@dataclass(frozen=True)
class Policy:
    idle_after_s: float = 2.0
    """A model that has had no request for this long is idle."""
    turn_after_s: float = 30.0
    """A model that has waited this long may preempt busy ones."""
    drain_timeout_s: float = 300.0
    """How long a stopping replica may finish its requests while something waits for it."""
    suspend_ram_gb: float | None = None
    """Host memory for suspended replicas on each machine. None is half of it, and 0 disables suspension."""
    idle_timeout_s: float = 3600.0
    """An unpinned model on a GPU is paused after this long without a call. 0 never pauses one."""
    drained_nodes: tuple[str, ...] = ()


@dataclass(frozen=True)
class CallNode:
    """A model that calls another, or is called by one."""

    requirements: ModelRequirements
    callees: tuple[str, ...] = ()
    is_active: bool = False
    """It is loading or serving a request, so it may be waiting for a callee."""


@dataclass(frozen=True)
class Snapshot:
    nodes: tuple[Node, ...]
    allocations: tuple[Allocation, ...] = ()
    running: dict[str, RunningModel] = field(default_factory=dict)
    pending: tuple[PendingModel, ...] = ()
    policy: Policy = Policy()
    call_graph: dict[str, CallNode] = field(default_factory=dict)


@dataclass(frozen=True)
class Decision:
    """What to do for one pending model. Unless it is `ready`, `reason` says what it waits for."""

    model: str
    assignments: tuple[ResourceAssignment, ...] = ()
    ready: bool = False
    """The assignments are free now."""
    resume: bool = False
    """The assignment is that of the model's suspended replica."""
    pause: tuple[str, ...] = ()
    shrink: tuple[Allocation, ...] = ()
    """Extra replicas to stop."""
    awaited: tuple[Allocation, ...] = ()
    """Stalled allocations that block the assignment."""
    vacate: bool = False
    """Only the model's own old instance still blocks the assignment."""
    reason: str = ""


@dataclass(frozen=True)
class Plan:
    decisions: dict[str, Decision]
    grow: dict[str, tuple[ResourceAssignment, ...]]
