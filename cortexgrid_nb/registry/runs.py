"""The MLflow run that a saved version belongs to, and the run name that it is saved under."""

import contextlib
from dataclasses import replace
from typing import Any

from cortexgrid_nb.errors import ServiceError
from cortexgrid_nb.records import ModelRef, ModelRequirements, SavedModel, add_digest_suffix, sanitize_name
from cortexgrid_nb.registry.versions import Origin, Versions, find_imported_mlflow

IMPLICIT_RUN_TAG = "cortexgrid_implicit_run"


def get_or_create_run(versions: Versions) -> Any:
    """Return the active run. Without one, consecutive saves share a finished run, so none is left active."""
    with versions.open_client():
        import mlflow
        from mlflow.exceptions import MlflowException

        if active_run := mlflow.active_run():
            return active_run
        with contextlib.suppress(MlflowException):  # the last run is in another tracking store
            last_run = mlflow.last_active_run()
            if last_run and IMPLICIT_RUN_TAG in last_run.data.tags and last_run.info.lifecycle_stage == "active":
                return last_run
        with mlflow.start_run(tags={IMPLICIT_RUN_TAG: "true"}) as run:
            return run


def get_active_run_id() -> str | None:
    mlflow = find_imported_mlflow()
    run = mlflow.active_run() if mlflow else None
    return run.info.run_id if run else None


def read_run_metrics(versions: Versions, run_id: str) -> dict[str, float]:
    """Look in the grid's MLflow, then in this process's own. A run that neither shows has no metrics."""
    import mlflow
    from mlflow.exceptions import MlflowException

    own_uri = mlflow.get_tracking_uri() if mlflow.is_tracking_uri_set() else versions.uri
    for source in (versions, *([Versions(own_uri, "", "")] if own_uri != versions.uri else [])):
        with source.open_client() as client, contextlib.suppress(MlflowException):
            return dict(sorted(client.get_run(run_id).data.metrics.items()))
    return {}


def tag_active_run(versions: Versions, key: str, value: object) -> None:
    with versions.open_client():
        import mlflow

        if run := mlflow.active_run():
            mlflow.MlflowClient().set_tag(run.info.run_id, key, value)


def create_run_version(
    versions: Versions, family: str, suffix: str, requirements: ModelRequirements, run: Any
) -> SavedModel:
    """Create a version under the run's sanitized name, with a digest suffix if another run name maps to it too."""
    run_name = run.info.run_name or run.info.run_id
    origin = Origin(run_id=run.info.run_id, run_name=run_name)
    plain_ref = ModelRef(family, suffix, sanitize_name(run_name))
    unique_ref = replace(plain_ref, run_name=add_digest_suffix(plain_ref.run_name, run_name))
    if next(versions.list_for_model(unique_ref), None) is None and _is_available(versions, plain_ref, run_name):
        saved = versions.create(plain_ref, requirements, 0, origin)
        if _is_available(versions, plain_ref, run_name):
            return saved
        versions.delete(saved)  # a concurrent writer's version has the lower number
    return versions.create(unique_ref, requirements, 0, origin)


def _is_available(versions: Versions, ref: ModelRef, run_name: str) -> bool:
    """A name belongs to the run name of its oldest version."""
    oldest = versions.find_oldest(ref)
    if oldest is None:
        return True
    if oldest.mlflow_run_name is not None:
        return oldest.mlflow_run_name == run_name
    if oldest.run_id:
        with contextlib.suppress(ServiceError), versions.open_client() as client:
            return bool(client.get_run(oldest.run_id).info.run_name == run_name)
    return True
