"""The names, requirements, phases and records that every layer shares."""

from __future__ import annotations

import dataclasses
import getpass
import hashlib
import math
import os
import re
import unicodedata
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from enum import StrEnum
from typing import Any

from cortexgrid_nb.errors import InvalidRequest
from cortexgrid_nb.presentation import get_presenter

IMPORTED = "imported"
DEFAULT_SUFFIX = "default"
UNIT_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}
DURATION_PART = r"(\d+(?:\.\d+)?)(?!\d) *(s(?:ec(?:ond)?s?)?|m(?:in(?:ute)?s?)?|h(?:(?:ou)?rs?)?|d(?:ays?)?|$) *"
type Duration = float | timedelta | str
ROUTE_ROOT = "/r"
MIB = 2**20
MAX_NAME_LENGTH = 64
MAX_DISPLAYED_ROWS = 60


def sanitize_name(text: str) -> str:
    """Return the nearest valid name to `text`. Different texts can give the same name."""
    ascii_text = unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode()
    ascii_text = re.sub(r"([._-])\1+", r"\1", re.sub(r"[^A-Za-z0-9._-]+", "-", ascii_text))
    return ascii_text[:MAX_NAME_LENGTH].strip("._-") or "x" + text.encode().hex()[: MAX_NAME_LENGTH - 1]


def add_digest_suffix(name: str, text: str) -> str:
    """Return a valid name that starts like `name` and is unique to `text`."""
    digest = hashlib.sha256(text.encode()).hexdigest()[:10]
    return f"{name[: MAX_NAME_LENGTH - len(digest) - 1].rstrip('._-')}-{digest}"


def redact_credentials(text: str) -> str:
    """Mask the passwords and tokens of every URL in `text`."""
    text = re.sub(r"(://[^\s/:]*):(?!\d+/)\S*@", r"\1:***@", text)
    text = re.sub(r"(https?://)[^\s/:]+@", r"\1***@", text)
    return re.sub(r"(?i)([?&;][\w-]*(?:password|pwd|secret|token|signature)=)[^\s&;'\"]+", r"\1***", text)


def check_name(role: str, name: str) -> str:
    """Names go into URLs, paths and MLflow filters, none of which can escape them."""
    if not isinstance(name, str) or not name:
        raise InvalidRequest(f"the {role} must be a non-empty string, not {name!r}")
    if len(name) > MAX_NAME_LENGTH:
        violation = f"is longer than {MAX_NAME_LENGTH} characters"
    elif match := re.search(r"__|\.\.|[^A-Za-z0-9._-]", name):
        violation = "cannot contain " + ("a space" if match[0] == " " else repr(match[0]))
    elif not name[0].isalnum():
        violation = "must start with a letter or a digit"
    else:
        return name
    raise InvalidRequest(f"the {role} {name!r} {violation}; try {sanitize_name(name)!r}")


def validate_positive_integer(name: str, value: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < 1:
        raise InvalidRequest(f"{name} must be a whole number, 1 or more, not {value!r}")
    return int(value)


def get_current_user() -> str:
    return sanitize_name(os.environ.get("JUPYTERHUB_USER") or getpass.getuser())


def format_size(size_bytes: float) -> str:
    power = min(int(math.log2(max(size_bytes, 1)) // 10), 4)
    return f"{round(size_bytes / 1024**power, 1):g} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def format_gib(mib: float) -> str:
    return f"{round(mib / 1024, 2):g} GiB"


def parse_duration(name: str, value: Duration) -> float:
    """Return seconds, more than 0. Text is like `90s`, `30m`, `4h`, `7d` or `1h30m`."""
    seconds: object = value.total_seconds() if isinstance(value, timedelta) else value
    if isinstance(value, str) and re.fullmatch(f"(?:{DURATION_PART})+", text := value.strip().lower()):
        seconds = sum(float(number) * UNIT_SECONDS[unit[:1]] for number, unit in re.findall(DURATION_PART, text))
    if isinstance(seconds, bool) or not (isinstance(seconds, int | float) and 0 < seconds < 1e10):
        raise InvalidRequest(f"{name} must be seconds, a timedelta or text such as 90s, 30m, 4h or 7d, not {value!r}")
    return float(seconds)


def to_datetime(unix_time: float) -> datetime:
    return datetime.fromtimestamp(unix_time, UTC)


def format_duration(seconds: float) -> str:
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= length:
            return f"{seconds // length:.0f} {unit}"
    return f"{max(seconds, 0):.0f} s"


@dataclass(frozen=True, order=True)
class ModelRef:
    """Which model: `family/suffix/run_name`."""

    family: str
    suffix: str
    run_name: str

    def __post_init__(self) -> None:
        check_name("family", self.family)
        check_name("suffix", self.suffix)
        check_name("run name", self.run_name)

    @classmethod
    def parse(cls, name: str) -> ModelRef:
        parts = name.split("/") if isinstance(name, str) else []
        if not 1 <= len(parts) <= 3:
            raise InvalidRequest(f"{name!r} is not a model name; write FAMILY[/SUFFIX[/RUN_NAME]]")
        return cls(*parts, *(DEFAULT_SUFFIX, get_current_user())[len(parts) - 1 :])

    def __str__(self) -> str:
        return f"{self.family}/{self.suffix}/{self.run_name}"

    @property
    def app_name(self) -> str:
        return f"{self.family}__{self.suffix}__{self.run_name}"

    @property
    def route(self) -> str:
        return f"{ROUTE_ROOT}/{self}"


class Displayed:
    """Gives a record its notebook form."""

    def _repr_html_(self) -> str | None:
        return get_presenter().render_html(self)


@dataclass(frozen=True)
class ModelRequirements(Displayed):
    """The resources of one replica. Sizes are GiB, and 0 is no requirement."""

    num_gpus: float = 0
    ram_gb: float = 0
    vram_gb: float = 0
    num_cpus: float = 0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if isinstance(value, bool | str) or not hasattr(value, "__float__") or not 0 <= value < math.inf:
                raise InvalidRequest(f"{name} must be a number, 0 or more, not {value!r}")
            object.__setattr__(self, name, float(value))
        if self.num_gpus > 1 and self.num_gpus % 1:
            raise InvalidRequest(f"num_gpus above 1 must be a whole number, not {self.num_gpus:g}")

    def __str__(self) -> str:
        units = {"vram_gb": "GiB VRAM", "num_gpus": "GPU", "ram_gb": "GiB RAM", "num_cpus": "CPU"}
        parts = [f"{getattr(self, name):g} {unit}" for name, unit in units.items() if getattr(self, name)]
        return ", ".join(parts) or "no requirements"


class JobPhase(StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"

    @property
    def is_final(self) -> bool:
        return self not in (JobPhase.QUEUED, JobPhase.RUNNING)

    def __repr__(self) -> str:
        return repr(self.value)


class RegistryPhase(StrEnum):
    UPLOADING = "uploading"
    READY = "ready"
    UPLOAD_FAILED = "upload_failed"
    BROKEN = "broken"

    def __repr__(self) -> str:
        return repr(self.value)


class ServingPhase(StrEnum):
    NOT_DEPLOYED = "not_deployed"
    NOT_STARTED = "not_started"
    WAITING = "waiting"
    DEPLOYING = "deploying"
    RUNNING = "running"
    PAUSED = "paused"
    UNHEALTHY = "unhealthy"
    FAILED = "failed"
    DELETING = "deleting"

    def __repr__(self) -> str:
        return repr(self.value)


@dataclass(frozen=True)
class SavedModel(Displayed):
    """One version in the registry."""

    family: str
    suffix: str
    run_name: str
    created_at: datetime
    data_blob_path: str
    size_bytes: int
    phase: RegistryPhase
    requirements: ModelRequirements
    version: int
    owner: str
    run_id: str | None = field(default=None, repr=False)
    upload_id: str = field(default="", repr=False)
    format: int = field(default=1, repr=False)
    mlflow_run_name: str | None = field(default=None, repr=False)
    """The run's name before it was sanitized, if that was recorded."""
    source: str | None = field(default=None, repr=False)
    """The MLflow or Hugging Face URI of its weights, with the alias or revision resolved."""
    grid_id: str = field(default="", repr=False, compare=False)
    """Identifies the grid that returned this record."""

    @property
    def ref(self) -> ModelRef:
        return ModelRef(self.family, self.suffix, self.run_name)

    def _ipython_display_(self) -> None:
        get_presenter().show_object(self)


@dataclass(frozen=True)
class ServingStatus(Displayed):
    family: str
    suffix: str
    run_name: str
    phase: ServingPhase
    message: str
    url: str
    version: int | None = None


@dataclass(frozen=True)
class ReplicaPlacement(Displayed):
    """Where one replica runs. `vram_mib` is the size of its GPU, and 0 without one."""

    replica_id: str
    state: str
    node_id: str
    node_ip: str
    vram_mib: int
    gpu_ids: tuple[int, ...]
    node_name: str = ""


@dataclass(frozen=True, slots=True)
class RequestRecord:
    """One request. `latency_ms` includes `queue_ms`, its wait for a resume, a thread or a batch."""

    time: datetime
    caller: str
    endpoint: str
    version: int | None
    status_code: int
    latency_ms: float
    queue_ms: float


@dataclass(frozen=True)
class EventRecord:
    time: datetime
    model: str
    kind: str
    text: str
    user: str = ""
    """Who caused it: a user, a key's name, or `(grid)`."""


@dataclass(frozen=True, kw_only=True)
class JobStatus(Displayed):
    """`completed` and `total` are what a running job last gave `cg.report_progress`."""

    id: str
    model: str
    endpoint: str
    version: int
    caller: str
    phase: JobPhase
    completed: float | None
    total: float | None
    submitted_at: datetime
    started_at: datetime | None
    finished_at: datetime | None
    error: str

    def __str__(self) -> str:
        progress = (
            "" if self.completed is None else f", {self.completed:g}" + (f" of {self.total:g}" if self.total else "")
        )
        error = f": {self.error}" if self.phase is JobPhase.FAILED else ""
        return f"job {self.id} ({self.model}{self.endpoint}): {self.phase}{progress}{error}"


@dataclass(frozen=True)
class UsageRecord:
    model: str
    owner: str
    gpu_gib_hours: float
    request_count: int
    token_count: int


@dataclass(frozen=True)
class DiskUsage:
    location: str
    """`store`, or a node's name."""
    name: str
    size_bytes: int
    version_count: int | None = None


class Records[T](list[T], Displayed):
    """A list of records that displays as a table."""

    def to_rows(self) -> list[dict[str, Any]]:
        records: list[Any] = self
        return [{f.name: getattr(r, f.name) for f in dataclasses.fields(r) if f.repr} for r in records]

    def to_frame(self) -> Any:
        """The records as a pandas frame, one row each."""
        import pandas

        return pandas.DataFrame(self.to_rows())

    def __repr__(self) -> str:
        """A notebook computes this beside the HTML, so it must not wait for pandas to import."""
        rows = self.to_rows()
        names = [name for name in (rows[0] if rows else ()) if name != "data_blob_path"]
        lines = [names, *(["" if row[name] is None else str(row[name]) for name in names] for row in rows)]
        lines = [[cell.replace("\n", r"\n") for cell in line] for line in lines]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return "\n".join(" ".join(map(str.rjust, line, widths)) for line in lines) or "[]"

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """A notebook saves this text beside the table, so it is as short."""
        printer.text(repr(self) if len(self) <= MAX_DISPLAYED_ROWS else f"{self.get_displayed()!r}\n[{len(self)} rows]")

    def get_displayed(self) -> Records[T]:
        """The first and the last records of a long list."""
        half = MAX_DISPLAYED_ROWS // 2
        return self if len(self) <= MAX_DISPLAYED_ROWS else Records([*self[:half], *self[-half:]])
