"""The store's document for each version, which names its blobs. Replicas read these, never MLflow."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from cortexgrid_nb.errors import NotFound
from cortexgrid_nb.records import ModelRef
from cortexgrid_nb.store.cache import Cache
from cortexgrid_nb.store.store import Store, TransferCallback
from cortexgrid_nb.store.tree import Tree

VERSIONS = "versions/"


@dataclass(frozen=True)
class Contents:
    version: int
    bundle: str
    """The blob that holds the bundle's manifest."""
    content: str
    """The hash of code, values and requirements."""
    weights: str | None
    """The blob that holds the tree of weights."""
    config: dict[str, str] = field(default_factory=dict)
    uploading: tuple[str, ...] = ()
    """Until the upload completes, every blob that the version will need."""
    registry_id: str = ""
    """Identifies the MLflow database that lists the version. Empty if unknown."""


def get_contents_key(ref: ModelRef, upload_id: str) -> str:
    return f"{VERSIONS}{ref.app_name}/{upload_id}.json"


def read_newest_contents(store: Store, ref: ModelRef) -> Contents:
    complete = [c for c in store.read_all(f"{VERSIONS}{ref.app_name}/", Contents).values() if not c.uploading]
    if not complete:
        raise NotFound(f"{ref} has no ready version in the store")
    return max(complete, key=lambda contents: contents.version)


def fetch_weights(cache: Cache, ref: ModelRef, weights: str | None, report: TransferCallback) -> Path:
    if weights is None:
        raise NotFound(f"{ref} was stored without weights")
    return cache.fetch_tree(weights, cache.read_document(weights, Tree), report)
