"""Model versions in MLflow. Only entries that carry this product's format tag are read or changed."""

import contextlib
import importlib
import os
import sys
import threading
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from typing import Any

from cortexgrid_nb.errors import ServiceError
from cortexgrid_nb.protocol.sessions import create_session, translate_connection_errors
from cortexgrid_nb.records import (
    ModelRef,
    ModelRequirements,
    RegistryPhase,
    SavedModel,
    check_name,
    get_current_user,
    redact_credentials,
)
from cortexgrid_nb.store.store import FORMAT
from cortexgrid_nb.store.versions import get_contents_key

FORMAT_TAG = "cortexgrid_format"
HEARTBEAT_S = 10
BROKEN_AFTER_S = 120
PAGE_SIZE = 1000
FIRST_PAGE_SIZE = 10
MAX_CREATE_ATTEMPTS = 4
NOT_FOUND = "RESOURCE_DOES_NOT_EXIST"
PERMISSION_DENIED = "PERMISSION_DENIED"

_client_lock = threading.Lock()
"""Creating a client imports modules of MLflow that import each other, which is not safe from two threads."""


def find_imported_mlflow() -> Any:
    """Return MLflow if this process uses it. `sys.modules` has it already while another thread still imports it."""
    return importlib.import_module("mlflow") if "mlflow" in sys.modules else None


def format_requirement_tags(requirements: ModelRequirements) -> dict[str, str]:
    return {name: repr(value) for name, value in vars(requirements).items()}


@dataclass(frozen=True, kw_only=True)
class Origin:
    """Where a version comes from."""

    run_id: str | None = None
    run_name: str | None = None
    """The text that the version's `run_name` was derived from, if any."""
    source: str | None = None


class Versions:
    def __init__(self, uri: str, store_uri: str, grid_id: str) -> None:
        self.uri = uri
        self._store_uri = store_uri
        self._grid_id = grid_id
        self._client: Any = None

    @contextlib.contextmanager
    def open_client(self) -> Iterator[Any]:
        """Yield MLflow's client, and translate its exceptions into ServiceError."""
        if self.uri.startswith("http"):
            # MLflow's own client would retry a server that is down for minutes.
            with translate_connection_errors("MLflow", self.uri), create_session(self.uri) as session:
                session.verify = os.environ.get("MLFLOW_TRACKING_INSECURE_TLS", "").lower() not in ("1", "true") and (
                    os.environ.get("MLFLOW_TRACKING_SERVER_CERT_PATH") or session.verify
                )
                session.get(f"{self.uri.rstrip('/')}/health", timeout=(3, 5))
        with _client_lock:
            from mlflow import MlflowClient
            from mlflow.exceptions import MlflowException

            try:
                self._client = self._client or MlflowClient(self.uri, self.uri)
            except Exception as error:  # also those of SQLAlchemy and of database drivers
                raise self._create_error(error) from None
        try:
            yield self._client
        except MlflowException as error:
            raise self._create_error(error) from None

    @cached_property
    def registry_id(self) -> str:
        return self.read_registry_id()

    def read_registry_id(self) -> str:
        """Identify the database by the creation time of its default experiment. Return "" if that is not readable."""
        with self.open_client() as client:
            from mlflow.exceptions import MlflowException

            with contextlib.suppress(MlflowException):
                return str(client.get_experiment("0").creation_time or "")
        return ""

    def create(
        self, ref: ModelRef, requirements: ModelRequirements, size_bytes: int, origin: Origin | None = None
    ) -> SavedModel:
        """Create a version in the `uploading` phase."""
        name, upload_id = _get_model_name(ref), uuid.uuid4().hex
        tags = vars(ref) | format_requirement_tags(requirements)
        tags |= {FORMAT_TAG: str(FORMAT), "lifecycle": RegistryPhase.UPLOADING.value, "upload_id": upload_id}
        tags |= {"size_bytes": str(size_bytes), "owner": get_current_user(), "heartbeat": str(time.time())}
        # A server refuses a local path as a source, so the store is left out of it.
        source = f"cortexgrid:/{get_contents_key(ref, upload_id)}"
        with self.open_client() as client:
            from mlflow.exceptions import MlflowException

            run_id = None
            if origin and origin.source:
                tags["weights_source"] = origin.source
            if origin and origin.run_id:
                tags |= {"mlflow_run_id": origin.run_id, "mlflow_run_name": origin.run_name or ref.run_name}
                # A server with authentication refuses a link to a run in another tracking store.
                with contextlib.suppress(MlflowException):
                    run_id = client.get_run(origin.run_id).info.run_id
            for attempt in range(1, MAX_CREATE_ATTEMPTS + 1):
                try:
                    version = client.create_model_version(name, source, run_id, tags, await_creation_for=0)
                    return self._parse_version(version)
                except MlflowException as error:
                    # An unregistered name is PERMISSION_DENIED for a non-admin. Concurrent writers can collide.
                    retryable = error.error_code in (NOT_FOUND, PERMISSION_DENIED) or "creation error" in error.message
                    if attempt == MAX_CREATE_ATTEMPTS and error.error_code == PERMISSION_DENIED:
                        raise self._create_error(
                            f"this user may not add a version to the registered model {name!r}; "
                            "ask its owner for the EDIT permission, or choose another family or suffix"
                        ) from None
                    if attempt == MAX_CREATE_ATTEMPTS or not retryable:
                        raise
                    with contextlib.suppress(MlflowException):
                        client.create_registered_model(name)
        raise AssertionError("unreachable")

    def set_tags(self, saved: SavedModel, tags: dict[str, str]) -> None:
        with self.open_client() as client:
            for key, value in tags.items():
                _get_registry_client(client).set_model_version_tag(
                    _get_model_name(saved.ref), str(saved.version), key, value
                )

    def delete(self, saved: SavedModel) -> None:
        """Keep the registered model: deleting it would also delete a version that is being added concurrently."""
        with self.open_client() as client:
            _get_registry_client(client).delete_model_version(_get_model_name(saved.ref), str(saved.version))

    def is_deleted(self, model_name: str, version: int, upload_id: str | None) -> bool:
        """Return whether MLflow confirms that the version is absent, or has reused its number for another upload."""
        with self.open_client() as client:
            from mlflow.exceptions import MlflowException

            try:
                tags = client.get_model_version(model_name, str(version)).tags
            except MlflowException as error:
                if error.error_code not in (NOT_FOUND, PERMISSION_DENIED):
                    raise
                return bool(error.error_code == NOT_FOUND)
        return upload_id is not None and tags.get("upload_id", upload_id) != upload_id

    def list_for_model(
        self, ref: ModelRef, order: str = "DESC", page_size: int = FIRST_PAGE_SIZE
    ) -> Iterator[SavedModel]:
        """Yield the versions of `ref`, by default newest first."""
        condition = f"name = '{_get_model_name(ref)}' AND tags.run_name = '{ref.run_name}'"
        return (saved for saved in self._search(condition, page_size, order) if saved.ref == ref)

    def find_version(self, ref: ModelRef, version: int) -> SavedModel | None:
        condition = f"name = '{_get_model_name(ref)}' AND version_number = {version:d}"
        return next((saved for saved in self._search(condition, 1) if saved.ref == ref), None)

    def find_oldest(self, ref: ModelRef) -> SavedModel | None:
        return next(self.list_for_model(ref, "ASC"), None)

    def list_for_run(self, run_id: str) -> list[SavedModel]:
        check_name("run id", run_id)
        conditions = (f"run_id = '{run_id}'", f"tags.mlflow_run_id = '{run_id}'")
        return list({saved.upload_id: saved for c in conditions for saved in self._search(c, PAGE_SIZE)}.values())

    def list_all(self) -> Iterator[SavedModel]:
        return self._search(f"tags.{FORMAT_TAG} LIKE '%'", PAGE_SIZE)

    def _search(self, condition: str, page_size: int, order: str = "DESC") -> Iterator[SavedModel]:
        token = None
        while True:
            with self.open_client() as client:
                page = client.search_model_versions(condition, page_size, ["name", f"version_number {order}"], token)
            for version in page:
                try:
                    saved = self._parse_version(version)
                except (KeyError, ValueError):  # another product's version, or its tags were edited
                    continue
                yield saved
            if not page.token:
                return
            token, page_size = page.token, PAGE_SIZE

    def _parse_version(self, version: Any) -> SavedModel:
        tags = version.tags
        ref, phase = ModelRef(tags["family"], tags["suffix"], tags["run_name"]), RegistryPhase(tags["lifecycle"])
        if version.name != _get_model_name(ref):
            raise ValueError("a copy under another name")
        if phase is RegistryPhase.UPLOADING and time.time() > float(tags["heartbeat"]) + BROKEN_AFTER_S:
            phase = RegistryPhase.BROKEN
        upload_id = check_name("upload id", tags["upload_id"])
        return SavedModel(
            **vars(ref),
            created_at=datetime.fromtimestamp(version.creation_timestamp // 1000, UTC),
            data_blob_path=f"{self._store_uri}/{get_contents_key(ref, upload_id)}",
            size_bytes=int(tags["size_bytes"]),
            phase=phase,
            requirements=ModelRequirements(**{name: float(tags[name]) for name in vars(ModelRequirements())}),
            version=int(version.version),
            owner=tags["owner"],
            run_id=version.run_id or tags.get("mlflow_run_id"),
            upload_id=upload_id,
            format=int(tags[FORMAT_TAG]),
            mlflow_run_name=tags.get("mlflow_run_name"),
            source=tags.get("weights_source"),
            grid_id=self._grid_id,
        )

    def _create_error(self, cause: object) -> ServiceError:
        """Raise it `from None`: MLflow's own exception can show the password in `uri`."""
        return ServiceError(redact_credentials(f"MLflow at {self.uri} failed: {cause}")[:700])


def _get_registry_client(client: Any) -> Any:
    """Before each write, `MlflowClient` loads all of the model's versions to rule out a prompt. This does not."""
    return client._get_registry_client()


def _get_model_name(ref: ModelRef) -> str:
    return f"{ref.family}__{ref.suffix}"
