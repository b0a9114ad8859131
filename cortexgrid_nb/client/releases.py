"""A release for a version that is already in the registry."""

from __future__ import annotations

import uuid

from cortexgrid_nb.bundle.manifest import Manifest
from cortexgrid_nb.records import ModelRef
from cortexgrid_nb.registry.models import Registry
from cortexgrid_nb.store.documents import Release


def load_release(registry: Registry, name: ModelRef, source: ModelRef, version: int | None) -> tuple[Release, Manifest]:
    """Return a private release that serves `version` of `source`, by default its newest, under `name`."""
    saved = registry.get_ready_version(source, version)
    contents = registry.read_contents(saved)
    manifest = registry.get_manifest(contents.bundle)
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
        mlflow_uri=registry.versions.uri,
        callees=manifest.callees,
        openai_paths=manifest.openai_paths,
        app_cors=manifest.app_cors,
    )
    return release, manifest
