"""What uses the store's space."""

import contextlib
from collections import Counter

from cortexgrid_nb.errors import NotFound, StoreError
from cortexgrid_nb.records import DiskUsage
from cortexgrid_nb.registry.garbage import Root, get_roots, read_child_digests
from cortexgrid_nb.store.history import HISTORY
from cortexgrid_nb.store.jobs import JOBS
from cortexgrid_nb.store.store import BLOBS, Store, map_in_parallel
from cortexgrid_nb.store.versions import VERSIONS, Contents

SHARED = "shared by several models"
UNREFERENCED = "in no version"


def measure_store_usage(store: Store) -> list[DiskUsage]:
    """Each blob is counted once: under the one model whose versions reference it, or as shared."""
    version_counts: Counter[str] = Counter()
    model_names: dict[Root, set[str]] = {}
    for key, contents in store.read_all_tolerant(VERSIONS, Contents)[0].items():
        name = key.split("/")[1].replace("__", "/")
        version_counts[name] += 1
        for root in get_roots(contents.bundle, contents.weights):
            model_names.setdefault(root, set()).add(name)

    def read_digests(root: Root) -> set[str]:
        with contextlib.suppress(NotFound, StoreError):
            return {root[0], *read_child_digests(store, root)}
        return {root[0]}

    owners: dict[str, str] = {}
    for names, digests in zip(model_names.values(), map_in_parallel(read_digests, model_names), strict=True):
        name = next(iter(names)) if len(names) == 1 else SHARED
        owners |= {digest: name if owners.get(digest, name) == name else SHARED for digest in digests}
    sizes = Counter(dict.fromkeys(version_counts, 0))
    for info in store.backend.list_objects(BLOBS):
        sizes[owners.get(info.key.removeprefix(BLOBS), UNREFERENCED)] += info.size
    if history_bytes := sum(info.size for info in store.backend.list_objects(HISTORY)):
        sizes["requests, logs and events"] = history_bytes
    if job_bytes := sum(info.size for info in store.backend.list_objects(JOBS)):
        sizes["jobs"] = job_bytes
    return [DiskUsage("store", name, size, version_counts.get(name)) for name, size in sizes.most_common()]
