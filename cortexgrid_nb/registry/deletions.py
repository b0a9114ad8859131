"""Applies deletions that were made directly in MLflow to the store, which replicas and `gc` read."""

import contextlib

from cortexgrid_nb.bundle.build import Bundle
from cortexgrid_nb.errors import NotFound, StoreError
from cortexgrid_nb.records import ModelRef
from cortexgrid_nb.registry.versions import Versions
from cortexgrid_nb.store.store import Store
from cortexgrid_nb.store.versions import VERSIONS, Contents, get_contents_key

REGISTRY_READ_FUNCTIONS = ("load_model", "model_config")


def sync_deletions(versions: Versions, store: Store, ref: ModelRef | None = None) -> None:
    """Delete the store's documents for versions of `ref`, or of every model, that MLflow has deleted.

    Absence from a listing is no proof: this user may lack access, or the store may be shared with another MLflow.
    """
    prefix = f"{VERSIONS}{ref.app_name}/" if ref else VERSIONS
    stored_keys = {info.key for info in store.backend.list_objects(prefix) if info.key.endswith(".json")}
    listed = versions.list_for_model(ref) if ref else versions.list_all()
    listed_keys = {get_contents_key(saved.ref, saved.upload_id) for saved in listed}
    if not (unlisted_keys := stored_keys - listed_keys):
        return
    registry_id = versions.read_registry_id()
    shared_directories = {key.rpartition("/")[0] for key in stored_keys & listed_keys}
    for key in unlisted_keys:
        directory = key.rpartition("/")[0]
        with contextlib.suppress(NotFound, StoreError):
            contents = store.read(key, Contents)
            if contents.registry_id:
                is_from_this_registry = contents.registry_id == registry_id
            else:
                is_from_this_registry = directory in shared_directories
            model_name = directory.removeprefix(VERSIONS).rpartition("__")[0]
            upload_id = key.rpartition("/")[2].removesuffix(".json")
            if (
                is_from_this_registry
                and not contents.uploading
                and versions.is_deleted(model_name, contents.version, upload_id if contents.registry_id else None)
            ):
                store.backend.delete(key)


def may_read_registry(bundle: Bundle) -> bool:
    """Return whether the bundle's source mentions a function that reads other versions from the store."""
    sources = [snippet.text.encode() for snippet in bundle.manifest.snippets.values()]
    sources += [bytes(bundle.blobs[file.digest]) for file in bundle.manifest.modules.files if file.path.endswith(".py")]
    return any(name.encode() in source for source in sources for name in REGISTRY_READ_FUNCTIONS)
