"""A release for a version that is already in the registry."""

from __future__ import annotations

import uuid
from typing import TYPE_CHECKING

from cortexgrid_nb.bundle.manifest import Manifest
from cortexgrid_nb.records import ModelRef
from cortexgrid_nb.store.documents import Release

if TYPE_CHECKING:
    from cortexgrid_nb.client.grid import Grid


def load_release(grid: Grid, name: ModelRef, source: ModelRef, version: int | None) -> tuple[Release, Manifest]:
    """Return a private release that serves `version` of `source`, by default its newest, under `name`."""
    saved = grid.registry.get_ready_version(source, version)
    contents = grid.registry.read_contents(saved)
    manifest = grid.get_manifest(contents.bundle)
    release = Release(
        id=uuid.uuid4().hex,
        version=saved.version,
        bundle=contents.bundle,
        content=manifest.content_digest,
        setup=manifest.setup_digest,
        weights=contents.weights,
        config=contents.config,
        requirements=saved.requirements,
        public=False,
        source=None if source == name else source,
        mlflow_uri=grid.mlflow_uri,
        callees=manifest.callees,
        openai_paths=manifest.openai_paths,
        app_cors=manifest.app_cors,
    )
    return release, manifest
