"""Deletes versions, except those that are being served."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator

from cortexgrid_nb.errors import Conflict, ServiceError, StoreError
from cortexgrid_nb.presentation import get_presenter
from cortexgrid_nb.records import ModelRef, RegistryPhase, SavedModel
from cortexgrid_nb.registry.versions import PERMISSION_DENIED, Versions
from cortexgrid_nb.store.documents import DEPLOYMENTS, DeploymentRecord, VersionId, get_record_key
from cortexgrid_nb.store.store import FORMAT, Store, check_format
from cortexgrid_nb.store.versions import VERSIONS, get_contents_key

type ForgetVersions = Callable[[list[VersionId]], None]
"""Asks the controller to remove versions from every deployment's rollback history."""


class VersionRemover:
    def __init__(self, versions: Versions, store: Store, forget_versions: ForgetVersions | None) -> None:
        """`forget_versions` is None if no controller runs, so that the records may be written from here."""
        self._versions, self._store, self._forget_versions = versions, store, forget_versions

    def delete_versions(self, saved_models: list[SavedModel]) -> None:
        """Delete none of them if one is uploading or being served."""
        served = self._find_served_versions(saved.ref for saved in saved_models)
        for saved in saved_models:
            check_format(saved.format, str(saved.ref))
            if saved.phase is RegistryPhase.UPLOADING:
                raise Conflict(f"version {saved.version} of {saved.ref} is still uploading; wait for it")
            if name := served.get((saved.ref, saved.version)):
                alias = "" if name == saved.ref else f" as {name}"
                raise Conflict(f"version {saved.version} of {saved.ref} is deployed{alias}; undeploy it first")
        with self._track_deletions() as deleted:
            for saved in saved_models:
                self._delete_version(saved, deleted)

    def delete_old_versions(self, keep_last: int) -> None:
        """Keep each model's newest `keep_last` ready versions. Versions in another store are ignored."""
        stored_keys = {info.key for info in self._store.backend.list_objects(VERSIONS)}
        newest_first = sorted(self._versions.list_all(), key=lambda saved: -saved.version)
        served = self._find_served_versions(saved.ref for saved in newest_first)
        counts: Counter[ModelRef] = Counter()
        old_versions: defaultdict[ModelRef, list[SavedModel]] = defaultdict(list)
        for saved in newest_first:
            if saved.phase is RegistryPhase.READY and get_contents_key(saved.ref, saved.upload_id) in stored_keys:
                counts[saved.ref] += 1
                if (
                    counts[saved.ref] > keep_last
                    and (saved.ref, saved.version) not in served
                    and saved.format <= FORMAT
                ):
                    old_versions[saved.ref].append(saved)
        with self._track_deletions() as deleted:
            for ref, saved_models in old_versions.items():
                try:
                    for saved in saved_models:
                        self._delete_version(saved, deleted)
                except ServiceError as error:
                    if PERMISSION_DENIED not in str(error) and "Permission denied" not in str(error):
                        raise
                    get_presenter().report_progress(f"Kept the versions of {ref}: this user may not delete them.")

    def _find_served_versions(self, refs: Iterable[ModelRef]) -> dict[VersionId, ModelRef]:
        """Raise StoreError if the deployment record under one of `refs` cannot be read."""
        records, errors = self._store.read_all_tolerant(DEPLOYMENTS, DeploymentRecord)
        if unreadable_keys := errors.keys() & set(map(get_record_key, refs)):
            raise StoreError(f"No version was deleted: {errors[min(unreadable_keys)]}")
        return {r.get_version_id(release): r.ref for r in records.values() for release in r.active_releases}

    def _delete_version(self, saved: SavedModel, deleted: list[VersionId]) -> None:
        self._versions.delete(saved)
        deleted.append((saved.ref, saved.version))
        self._store.backend.delete(get_contents_key(saved.ref, saved.upload_id))

    @contextlib.contextmanager
    def _track_deletions(self) -> Iterator[list[VersionId]]:
        """A rollback history keeps a version's blobs, so it is updated even if the block fails part-way."""
        deleted: list[VersionId] = []
        try:
            yield deleted
        finally:
            self._remove_from_rollback_histories(deleted)

    def _remove_from_rollback_histories(self, version_ids: list[VersionId]) -> None:
        deleted = set(version_ids)
        for key, record in self._store.read_all_tolerant(DEPLOYMENTS, DeploymentRecord)[0].items():
            if (edited := record.forget_versions(deleted)) != record:
                if self._forget_versions:
                    return self._forget_versions(version_ids)
                self._store.write(key, edited)
        return None
