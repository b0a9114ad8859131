"""The options of a deploy that belong to no version, and how an edit keeps those of the deployed model.

To add one that a release carries, give `Release` and `ServingOptions` a field of that name, and list it in
`SERVING_OPTIONS`. Deploys, rollbacks, the panels and the MLflow plugin then all keep it.
"""

from dataclasses import dataclass, fields
from typing import Any, Self

from cortexgrid_nb.client.deployment import DEFAULT_TIMEOUT_S, validate_replica_count
from cortexgrid_nb.errors import InvalidRequest
from cortexgrid_nb.protocol.origins import normalize_origins
from cortexgrid_nb.protocol.schemas import ModelView
from cortexgrid_nb.records import ServingPhase, parse_duration, validate_positive_integer
from cortexgrid_nb.store.documents import get_serving_options


@dataclass(frozen=True, kw_only=True)
class ServingOptions:
    num_replicas: int | None = 1
    """None keeps that of the deployed model."""
    public: bool = False
    pin: bool | None = None
    force: bool = False
    wait: bool = True
    timeout: float | None = DEFAULT_TIMEOUT_S
    request_timeout: float | None = None
    idle_timeout: Any = None
    """Any duration; it becomes seconds."""
    min_replicas: int | None = None
    auto_vram: bool = False
    cors: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        seconds = self.request_timeout
        if seconds is not None and not (isinstance(seconds, int | float) and 0 < seconds < float("inf")):
            raise InvalidRequest(f"request_timeout must be more than 0 seconds, or None, not {seconds!r}")
        if self.num_replicas is not None:
            object.__setattr__(self, "num_replicas", validate_replica_count(self.num_replicas))
        if self.idle_timeout is not None:
            object.__setattr__(self, "idle_timeout", parse_duration("idle_timeout", self.idle_timeout))
        if self.min_replicas is not None:
            object.__setattr__(
                self, "min_replicas", count := validate_positive_integer("min_replicas", self.min_replicas)
            )
            if count > (self.num_replicas or count):
                raise InvalidRequest(
                    f"min_replicas={count} exceeds num_replicas={self.num_replicas}, which is the maximum"
                )
        object.__setattr__(self, "cors", normalize_origins(self.cors))

    @classmethod
    def from_keywords(cls, keywords: dict[str, Any]) -> Self:
        """Take the serving options from keywords of `Grid.deploy`."""
        names = {field.name for field in fields(cls)}
        auto_vram = keywords.get("vram_gb") == "auto"
        return cls(**{name: value for name, value in keywords.items() if name in names}, auto_vram=auto_vram)


def merge_deploy_options(deployed: ModelView | None, changes: dict[str, Any]) -> dict[str, Any]:
    """Return the keywords of `Grid.deploy` that apply `changes`, and keep every other option of `deployed`."""
    if deployed is None or deployed.newest is None or deployed.phase is ServingPhase.DELETING:
        return dict(changes)
    release = deployed.newest
    present = vars(release.requirements) | get_serving_options(release)
    present |= {"num_replicas": deployed.num_replicas, "config": dict(release.config)}
    return present | ({"vram_gb": "auto"} if release.auto_vram else {}) | changes
