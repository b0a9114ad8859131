"""Garbage collection: frees the blobs that no version and no deployment references.

A collection publishes a lease that names its candidates, then reads the references again. An upload publishes its
references, then reads the leases. Whichever is second sees the other, so no lock is needed.
"""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field

from cortexgrid_nb.bundle.manifest import Manifest
from cortexgrid_nb.errors import NotFound, StoreError
from cortexgrid_nb.registry.lease import CollectionLease, delete_expired_leases, get_store_time
from cortexgrid_nb.store.documents import read_deployment_records
from cortexgrid_nb.store.store import BLOBS, Store, map_in_parallel
from cortexgrid_nb.store.tree import Tree
from cortexgrid_nb.store.versions import VERSIONS, Contents

ABANDONED_AFTER_S = 3600

Root = tuple[str, type[Manifest] | type[Tree]]
"""The digest and type of a document that references other blobs."""


@dataclass
class _References:
    digests: set[str] = field(default_factory=set)
    uploading_digests: set[str] = field(default_factory=set)
    abandoned_uploads: dict[str, Contents] = field(default_factory=dict)


def collect_garbage(store: Store) -> tuple[int, int]:
    """Return the number of freed blobs and their size. Nothing is deleted until every read has succeeded."""

    children: dict[Root, set[str]] = {}

    def read_children(root: Root) -> set[str]:
        if root not in children:
            children[root] = read_child_digests(store, root)
        return children[root]

    sizes = {info.key.removeprefix(BLOBS): info.size for info in store.backend.list_objects(BLOBS)}
    now = get_store_time(store)
    candidates = sizes.keys() - _find_references(store, now, read_children).digests
    with CollectionLease(store, candidates) as lease:
        references = _find_references(store, now, read_children)
        abandoned_keys = {BLOBS + d for contents in references.abandoned_uploads.values() for d in contents.uploading}
        abandoned_writes = [
            upload
            for upload in store.backend.list_partial_uploads(BLOBS, abandoned_keys)
            if now > upload.modified_at + ABANDONED_AFTER_S
            and upload.key.removeprefix(BLOBS) not in references.uploading_digests
        ]
        unused = candidates - references.digests

        def delete_blob(digest: str) -> None:
            lease.check_valid()
            store.backend.delete(BLOBS + digest)

        map_in_parallel(delete_blob, unused, wait_on_error=True)
        store.clear_damage_markers(unused)
    map_in_parallel(store.backend.abort_upload, abandoned_writes)
    map_in_parallel(store.backend.delete, references.abandoned_uploads)
    delete_expired_leases(store, now)
    return len(unused), sum(sizes[digest] for digest in unused)


def _find_references(store: Store, now: float, read_children: Callable[[Root], set[str]]) -> _References:
    references = _References()
    version_keys: dict[Root, list[str]] = {}
    for key, contents in store.read_all(VERSIONS, Contents).items():
        if not contents.uploading:
            for root in get_roots(contents.bundle, contents.weights):
                version_keys.setdefault(root, []).append(key)
        elif (info := store.backend.get_info(key)) and now < info.modified_at + ABANDONED_AFTER_S:
            references.uploading_digests.update(contents.uploading)
        else:
            references.abandoned_uploads[key] = contents
    for record in read_deployment_records(store):
        failed_release = record.failure.release if record.failure else None
        releases = (record.release, record.candidate, failed_release, *record.history)
        for release in filter(None, releases):
            for root in get_roots(release.bundle, release.weights):
                version_keys.setdefault(root, [])

    def read_referenced_digests(root: Root) -> set[str]:
        with contextlib.suppress(NotFound):
            return {root[0], *read_children(root)}
        for key in version_keys[root]:
            if store.backend.get_info(key):
                raise StoreError(
                    f"Nothing was freed: {key} references {BLOBS}{root[0]}, which is not in {store.uri}. "
                    "Restore that blob, or delete the version"
                )
        # The version was deleted and collected while it was being deployed. It cannot load, and references nothing.
        return {root[0]}

    references.digests.update(references.uploading_digests, *map_in_parallel(read_referenced_digests, version_keys))
    return references


def read_child_digests(store: Store, root: Root) -> set[str]:
    digest, kind = root
    if kind is Manifest:
        return store.get_document(digest, Manifest).list_blobs()
    return {file.digest for file in store.get_document(digest, Tree).files}


def get_roots(bundle: str, weights: str | None) -> list[Root]:
    return [(bundle, Manifest), (weights, Tree)] if weights else [(bundle, Manifest)]
