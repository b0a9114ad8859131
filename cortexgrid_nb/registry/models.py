"""The registry calls of the public API."""

import contextlib
import hashlib
import itertools
import os
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from cortexgrid_nb.bundle.build import Bundle, build_bundle
from cortexgrid_nb.bundle.manifest import Manifest
from cortexgrid_nb.errors import InvalidRequest, NotFound, ServiceError, StoreError
from cortexgrid_nb.presentation import get_presenter
from cortexgrid_nb.records import (
    IMPORTED,
    ModelRef,
    ModelRequirements,
    Records,
    RegistryPhase,
    SavedModel,
    validate_positive_integer,
)
from cortexgrid_nb.registry.deletions import may_read_registry, sync_deletions
from cortexgrid_nb.registry.differences import VersionData, VersionDiff, compare_versions
from cortexgrid_nb.registry.garbage import collect_garbage
from cortexgrid_nb.registry.retention import ForgetVersions, VersionRemover
from cortexgrid_nb.registry.runs import create_run_version, get_or_create_run, read_run_metrics, tag_active_run
from cortexgrid_nb.registry.upload import Upload, Weights, get_blob_sizes
from cortexgrid_nb.registry.versions import Origin, Versions, format_requirement_tags
from cortexgrid_nb.store.cache import Cache, create_private_directory
from cortexgrid_nb.store.documents import read_deployment_records
from cortexgrid_nb.store.history import delete_expired_history
from cortexgrid_nb.store.jobs import delete_expired_jobs
from cortexgrid_nb.store.store import ProgressCallback, Store, TransferCallback, check_format
from cortexgrid_nb.store.tree import Tree, resolve_weights_path, scan_tree
from cortexgrid_nb.store.versions import Contents, fetch_weights, get_contents_key

PathLike = str | os.PathLike[str]
Config = Mapping[str, Any]


def validate_config(config: Config | None) -> dict[str, str]:
    if config is not None and not isinstance(config, Mapping):
        raise InvalidRequest(f"config must be a dict of strings, not a {type(config).__name__}")
    return {str(key): str(value) for key, value in (config or {}).items()}


def validate_requirements(requirements: ModelRequirements | None) -> ModelRequirements:
    if requirements is not None and not isinstance(requirements, ModelRequirements):
        raise InvalidRequest(f"requirements must be a cg.ModelRequirements, not a {type(requirements).__name__}")
    return requirements or ModelRequirements()


class Registry:
    def __init__(
        self,
        mlflow_uri: str,
        store: Store,
        cache: Path,
        serve_url: str = "",
        forget_versions: ForgetVersions | None = None,
    ) -> None:
        self.store = store
        self.grid_id = hashlib.sha256(repr((serve_url, store.uri)).encode()).hexdigest()[:16]
        self.versions = Versions(mlflow_uri, store.uri, self.grid_id)
        self.get_manifest = lru_cache(maxsize=32)(lambda digest: store.get_document(digest, Manifest))
        self._cache_path = cache
        self._remover = VersionRemover(self.versions, store, forget_versions)

    def save_model(
        self,
        weights_dir: PathLike,
        serve_app: type,
        family: str,
        suffix: str,
        requirements: ModelRequirements | None = None,
        config: Config | None = None,
    ) -> SavedModel:
        """Store a new version under the active MLflow run's name. Without one, use a run that is not left active."""
        ModelRef(family, suffix, IMPORTED)
        requirements, config = validate_requirements(requirements), validate_config(config)
        path = resolve_weights_path(weights_dir)
        bundle = build_bundle(serve_app)
        saved = create_run_version(self.versions, family, suffix, requirements, get_or_create_run(self.versions))
        with Upload(self.versions, self.store, saved) as upload:
            report = get_presenter().create_transfer_reporter(str(saved.ref))
            upload.finish(bundle, self.scan_weights(path), config, report)
        return upload.saved

    def import_model(
        self,
        source: PathLike | Callable[[], PathLike],
        serve_app: type,
        family: str,
        suffix: str,
        requirements: ModelRequirements | None = None,
        config: Config | None = None,
    ) -> SavedModel:
        """Store a model made elsewhere, once, under `cg.IMPORTED`. Later calls store only changed code."""
        ref = ModelRef(family, suffix, IMPORTED)
        requirements, config = validate_requirements(requirements), validate_config(config)
        bundle = build_bundle(serve_app)

        def scan_source() -> Weights:
            return self.scan_weights(resolve_weights_path(source() if callable(source) else source))

        while not (saved := self.find_ready_version(ref)):
            if not callable(source):
                resolve_weights_path(source)
            if saved := self._import_first_version(ref, scan_source, bundle, requirements, config):
                break
            while any(other.phase is RegistryPhase.UPLOADING for other in self.versions.list_for_model(ref)):
                time.sleep(0.25)
        else:
            saved = self._update_imported_version(saved, scan_source, bundle, requirements, config)
        tag_active_run(self.versions, f"imported_model/{family}/{suffix}", saved.version)
        return saved

    def load_model(self, family: str, suffix: str, run_name: str) -> Path:
        """The weights of the newest ready version, as a read-only local directory."""
        ref = ModelRef(family, suffix, run_name)
        weights = self.read_contents(self.get_ready_version(ref)).weights
        return fetch_weights(self.cache, ref, weights, get_presenter().create_transfer_reporter(str(ref)))

    def model_registry_status(self, family: str, suffix: str, run_name: str) -> SavedModel | None:
        """The newest version in whatever phase, or None."""
        return next(self.versions.list_for_model(ModelRef(family, suffix, run_name)), None)

    def model_versions(self, family: str, suffix: str, run_name: str) -> Records[SavedModel]:
        """Every version, newest first."""
        return Records(self.versions.list_for_model(ModelRef(family, suffix, run_name)))

    def list_models(self) -> Records[SavedModel]:
        """The newest version of every model."""
        newest = {saved.ref: saved for saved in sorted(self.versions.list_all(), key=lambda saved: saved.version)}
        return Records(newest[ref] for ref in sorted(newest))

    def model_config(self, family: str, suffix: str, run_name: str) -> dict[str, str]:
        """The config of the newest ready version."""
        return self.read_contents(self.get_ready_version(ModelRef(family, suffix, run_name))).config

    def set_model_config(self, family: str, suffix: str, run_name: str, config: Config) -> None:
        """Replace the config. It applies from the next deploy."""
        saved = self.get_ready_version(ModelRef(family, suffix, run_name))
        contents = replace(self.read_contents(saved), config=validate_config(config))
        self.store.write(get_contents_key(saved.ref, saved.upload_id), contents)

    def set_model_requirements(self, family: str, suffix: str, run_name: str, requirements: ModelRequirements) -> None:
        """Replace the requirements. They apply from the next deploy."""
        saved = self.get_ready_version(ModelRef(family, suffix, run_name))
        check_format(saved.format, str(saved.ref))
        self.versions.set_tags(saved, format_requirement_tags(validate_requirements(requirements)))

    def delete_model(self, family: str, suffix: str, run_name: str, *, version: int | None = None) -> None:
        """Remove one version, or every version, unless it is being served. `gc` then frees its bytes."""
        ref = ModelRef(family, suffix, run_name)
        if version is not None:
            return self._remover.delete_versions([self.get_version(ref, version)])
        if not (saved_models := list(self.versions.list_for_model(ref))):
            raise NotFound(f"{ref} is not in the registry")
        return self._remover.delete_versions(saved_models)

    def delete_models_for_run(self, run_id: str) -> None:
        """Remove the versions that one MLflow run saved."""
        self._remover.delete_versions(self.versions.list_for_run(run_id))

    def set_secret(self, name: str, value: str) -> None:
        """Keep a value in the store, where `cg.get_secret` finds it in a replica."""
        self.store.set_secret(name, value)

    def get_secret(self, name: str) -> str:
        """The value of a secret."""
        return self.store.get_secret(name)

    def gc(self, keep_last: int | None = None) -> tuple[int, int]:
        """Free the store's unreferenced blobs, and its expired history and jobs. Returns files and bytes."""
        if keep_last is not None:
            self._remover.delete_old_versions(validate_positive_integer("keep_last", keep_last))
        sync_deletions(self.versions, self.store)
        blob_count, blob_bytes = collect_garbage(self.store)
        deployed = [record.ref for record in read_deployment_records(self.store)]
        segment_count, segment_bytes = delete_expired_history(self.store, deployed, time.time())
        job_count, job_bytes = delete_expired_jobs(self.store, time.time())
        return blob_count + segment_count + job_count, blob_bytes + segment_bytes + job_bytes

    def diff_versions(self, family: str, suffix: str, run_name: str, old: int, new: int | None = None) -> VersionDiff:
        """What differs between version `old` and version `new`, by default the newest ready one."""
        ref = ModelRef(family, suffix, run_name)

        def read_version(version: int | None) -> VersionData:
            contents = self.read_contents(saved := self.get_ready_version(ref, version))
            return VersionData(contents, self.get_manifest(contents.bundle), saved.requirements)

        return compare_versions(self.store, read_version(old), read_version(new))

    def get_run_metrics(self, saved: SavedModel) -> dict[str, float]:
        """The latest value of each metric of the version's MLflow run. Empty if it has no run."""
        return read_run_metrics(self.versions, saved.run_id) if saved.run_id else {}

    @cached_property
    def cache(self) -> Cache:
        create_private_directory(self._cache_path.parent)
        return Cache(self._cache_path, self.store)

    def scan_weights(self, path: Path, progress: ProgressCallback = lambda _: None, uri: str | None = None) -> Weights:
        return Weights(*scan_tree(path, self.cache.root / "hashes", progress, uri))

    def find_ready_version(self, ref: ModelRef) -> SavedModel | None:
        versions = self.versions.list_for_model(ref, page_size=1)  # the newest is nearly always ready
        return next((saved for saved in versions if saved.phase is RegistryPhase.READY), None)

    def sync_deletions(self, ref: ModelRef | None = None) -> None:
        """Hide from replicas the versions of `ref`, or of every model, that were deleted directly in MLflow."""
        with contextlib.suppress(ServiceError):  # a reader may lack write access to the store
            sync_deletions(self.versions, self.store, ref)

    def get_version(self, ref: ModelRef, version: int) -> SavedModel:
        if saved := self.versions.find_version(ref, validate_positive_integer("version", version)):
            return saved
        if newest := [str(saved.version) for saved in itertools.islice(self.versions.list_for_model(ref), 5)]:
            raise NotFound(f"{ref} has no version {version}; its newest are {', '.join(newest)}")
        raise NotFound(f"{ref} is not in the registry; cg.list_models() shows what is")

    def get_ready_version(self, ref: ModelRef, version: int | None = None) -> SavedModel:
        """By default, the newest."""
        if version is not None:
            if (chosen := self.get_version(ref, version)).phase is not RegistryPhase.READY:
                raise NotFound(f"version {version} of {ref} is {chosen.phase}, not ready")
            return chosen
        self.sync_deletions(ref)
        if saved := self.find_ready_version(ref):
            return saved
        if newest := next(self.versions.list_for_model(ref), None):
            raise NotFound(f"{ref} has no ready version; version {newest.version} is {newest.phase}")
        raise NotFound(f"{ref} is not in the registry; cg.list_models() shows what is")

    def read_contents(self, saved: SavedModel) -> Contents:
        check_format(saved.format, str(saved.ref))
        return self.store.read(get_contents_key(saved.ref, saved.upload_id), Contents)

    def ensure_version(
        self,
        ref: ModelRef,
        bundle: Bundle,
        weights: Weights | None,
        requirements: ModelRequirements,
        config: dict[str, str],
        report: TransferCallback,
        origin: Origin | None = None,
    ) -> tuple[SavedModel, Contents]:
        """Return the newest version if it has this content and its blobs are intact. Otherwise store a new one."""
        if may_read_registry(bundle):
            self.sync_deletions()
        expected = (bundle.manifest.content_digest, weights and weights.tree.digest, config)
        sizes = get_blob_sizes(bundle, weights)
        if (saved := self.find_ready_version(ref)) and saved.requirements == requirements:
            with contextlib.suppress(NotFound):
                contents = self.read_contents(saved)
                if (contents.content, contents.weights, contents.config) == expected:
                    documents = dict.fromkeys(filter(None, (contents.bundle, contents.weights)))
                    if not self.store.find_blobs_to_upload(documents | sizes):
                        return saved, contents
        created = self.versions.create(ref, requirements, sum(sizes.values()), origin)
        with Upload(self.versions, self.store, created) as upload:
            contents = upload.finish(bundle, weights, config, report)
        return upload.saved, contents

    def _import_first_version(
        self,
        ref: ModelRef,
        scan_source: Callable[[], Weights],
        bundle: Bundle,
        requirements: ModelRequirements,
        config: dict[str, str],
    ) -> SavedModel | None:
        """Return None if another process is storing the weights."""
        with Upload(self.versions, self.store, self.versions.create(ref, requirements, 0)) as upload:
            # MLflow numbers the versions, so all writers agree on which is first.
            if any(
                other.version < upload.saved.version and other.phase in (RegistryPhase.UPLOADING, RegistryPhase.READY)
                for other in self.versions.list_for_model(ref)
            ):
                self.versions.delete(upload.saved)
                return None
            upload.finish(bundle, scan_source(), config, get_presenter().create_transfer_reporter(str(ref)))
        return upload.saved

    def _update_imported_version(
        self,
        saved: SavedModel,
        scan_source: Callable[[], Weights],
        bundle: Bundle,
        requirements: ModelRequirements,
        config: dict[str, str],
    ) -> SavedModel:
        """Store changed code. Keep the stored weights, requirements and config, and report the ignored arguments."""
        ref, contents, presenter = saved.ref, self.read_contents(saved), get_presenter()
        ignored: list[str] = []
        weights = self._find_intact_weights(contents.weights) if contents.weights else None
        if contents.weights and weights is None:
            presenter.report_progress(f"The stored weights of {ref} are damaged; importing `source` again.")
            weights = scan_source()
        else:
            ignored.append("`source` (delete_model lets you import other weights)")
        if requirements not in (saved.requirements, ModelRequirements()):
            if saved.requirements == ModelRequirements():
                self.set_model_requirements(ref.family, ref.suffix, ref.run_name, requirements)
                saved = replace(saved, requirements=requirements)
            else:
                ignored.append(f"`requirements` (it keeps {saved.requirements}; set_model_requirements changes them)")
        if config and config != contents.config:
            if contents.config:
                ignored.append("`config` (set_model_config changes it)")
            else:
                self.set_model_config(ref.family, ref.suffix, ref.run_name, config)
        if ignored:
            presenter.report_progress(f"{ref} is already imported. Ignored: {', '.join(ignored)}.")
        report = presenter.create_transfer_reporter(str(ref))
        return self.ensure_version(ref, bundle, weights, saved.requirements, contents.config or config, report)[0]

    def _find_intact_weights(self, digest: str) -> Weights | None:
        with contextlib.suppress(NotFound, StoreError):
            tree = self.store.get_document(digest, Tree)
            if not self.store.find_blobs_to_upload({file.digest: file.size for file in tree.files}):
                return Weights(tree)
        return None
