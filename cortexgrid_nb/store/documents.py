"""The stored documents of the grid, and their keys. Field names are part of the stored format."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any

from cortexgrid_nb.errors import Conflict
from cortexgrid_nb.records import ModelRef, ModelRequirements
from cortexgrid_nb.store.store import DamagedDocument, Store

CREDENTIAL_KEY = "grid/credential.json"
POLICY_KEY = "grid/policy.json"
ROUTER_PORT_KEY = "grid/router-port.json"
DEPLOYMENTS = "grid/deployments/"

SERVING_OPTIONS = ("public", "cors", "request_timeout", "idle_timeout", "min_replicas")
"""The fields of `Release` that belong to the deployment and not to a version. `ServingOptions` has each of them too."""

type VersionId = tuple[ModelRef, int]


def get_record_key(ref: ModelRef) -> str:
    return f"{DEPLOYMENTS}{ref.app_name}.json"


def read_deployment_records(store: Store) -> list[DeploymentRecord]:
    """Skip a damaged record, whose model cannot start. One in a newer format raises StoreError."""
    return list(store.read_all_tolerant(DEPLOYMENTS, DeploymentRecord, DamagedDocument)[0].values())


class Update(StrEnum):
    NONE = "nothing changed"
    IN_PLACE = "in-place switch"
    NEW_INSTANCE = "new instance"


type ModelIdentity = tuple[str, str | None, dict[str, str], str | None, ModelRef | None]
"""Releases with the same identity give the same responses, whatever their version numbers."""


@dataclass(frozen=True)
class Release:
    """One request to serve one version."""

    id: str
    version: int
    bundle: str
    """The blob that holds the manifest."""
    content: str
    setup: str
    weights: str | None
    config: dict[str, str] = field(repr=False)
    requirements: ModelRequirements
    public: bool
    rolls_back: bool = False
    request_timeout: float | None = None
    auto_vram: bool = False
    """`requirements.vram_gb` is an estimate, which the measured peak replaces."""
    source: ModelRef | None = None
    """The model that `version` belongs to, if it is served under another name."""
    mlflow_uri: str = field(default="", repr=False)
    """Where the model's own calls to MLflow go."""
    cors: tuple[str, ...] = ()
    """The origins whose web pages may call it."""
    callees: tuple[str, ...] = ()
    """This field and the next two repeat the manifest's, which the controller does not read."""
    openai_paths: tuple[str, ...] = ()
    app_cors: dict[str, Any] | None = None
    idle_timeout: float | None = None
    """None leaves it to the grid's `idle_timeout_s`."""
    min_replicas: int | None = None
    """With it, the number of replicas follows the load."""
    environment: str | None = None
    """On a local grid, the key of its environment variables in `DeploymentRecord.environments`."""

    @property
    def model_identity(self) -> ModelIdentity:
        return self.content, self.weights, self.config, self.environment, self.source

    def list_instance_changes(self, old: Release) -> list[str]:
        """Return the names of the changed fields that a running instance cannot adopt."""
        if self.auto_vram and old.auto_vram:
            old = replace(old, requirements=replace(old.requirements, vram_gb=self.requirements.vram_gb))
        names = ("setup", "weights", "config", "requirements", "source", "environment")
        return [name for name in names if getattr(self, name) != getattr(old, name)]

    def classify_update(self, old: Release) -> Update:
        if self.list_instance_changes(old):
            return Update.NEW_INSTANCE
        names = ("content", "version", "auto_vram", *SERVING_OPTIONS)
        return Update.NONE if all(getattr(self, name) == getattr(old, name) for name in names) else Update.IN_PLACE

    def copy_serving_options(self, source: object) -> Release:
        """Return this release with the `SERVING_OPTIONS` of `source`: another release, or a deploy's options."""
        return replace(self, **get_serving_options(source))


def get_serving_options(source: object) -> dict[str, Any]:
    return {name: getattr(source, name) for name in SERVING_OPTIONS}


@dataclass(frozen=True)
class Failure:
    release: Release
    message: str


@dataclass(frozen=True)
class ScalingOptions:
    """The options of a deploy that take effect only once its release has loaded. None keeps the present value."""

    num_replicas: int | None = None
    pinned: bool | None = None


@dataclass(frozen=True)
class DeploymentRecord:
    """What should be deployed under one name. It is kept in the store, so it outlives the cluster."""

    ref: ModelRef
    owner: str
    key: str = field(repr=False)
    release: Release | None = None
    """The last one that loaded."""
    candidate: Release | None = None
    history: tuple[Release, ...] = ()
    failure: Failure | None = None
    num_replicas: int = 1
    pinned: bool = False
    candidate_options: ScalingOptions = ScalingOptions()
    deployed_num_replicas: int | None = None
    """`num_replicas` of the last deploy. A deploy with the same number keeps what `scale` has set since."""
    peak_vram_mib: int | None = None
    """The most memory that one replica of `release` has held, summed over its GPUs."""
    pinned_until: float | None = None
    is_disabled: bool = False
    cannot_suspend: bool = False
    """A checkpoint of `release` has failed, so a pause unloads it."""
    environments: dict[str, dict[str, str]] = field(default_factory=dict, repr=False)
    """The environment variables of its releases. Like `key`, they never leave the store and the grid's processes."""

    @property
    def active_releases(self) -> list[Release]:
        """Those that serve, or that a request or a resume would start."""
        retried = self.failure.release if self.failure and not self.release else None
        return [release for release in (self.release, self.candidate, retried) if release]

    def get_version_id(self, release: Release) -> VersionId:
        return release.source or self.ref, release.version

    def forget_versions(self, version_ids: Collection[VersionId]) -> DeploymentRecord:
        """Return the record without the inactive releases of deleted versions."""
        history = tuple(release for release in self.history if self.get_version_id(release) not in version_ids)
        failure = self.failure
        if failure and failure.release not in self.active_releases:
            failure = None if self.get_version_id(failure.release) in version_ids else failure
        return replace(self, history=history, failure=failure)


def check_owner(ref: ModelRef, owner: str, user: str, force: bool) -> None:
    if owner != user and not force:
        raise Conflict(f"{ref} was deployed by {owner}; choose another name, or replace it with --force")
