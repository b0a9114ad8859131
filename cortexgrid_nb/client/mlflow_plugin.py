"""The `cortexgrid` target of `mlflow.deployments`."""

import contextlib
import io
import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from mlflow.deployments import BaseDeploymentClient, PredictionsResponse
from mlflow.exceptions import MlflowException
from mlflow.protos.databricks_pb2 import INTERNAL_ERROR, INVALID_PARAMETER_VALUE, RESOURCE_DOES_NOT_EXIST
from pydantic import TypeAdapter, ValidationError

from cortexgrid_nb.bundle.build import Bundle
from cortexgrid_nb.client.connection import get_last_grid
from cortexgrid_nb.client.deployment import Deployment
from cortexgrid_nb.client.rollout import Rollout
from cortexgrid_nb.client.serving_options import ServingOptions, merge_deploy_options
from cortexgrid_nb.errors import Conflict, CortexGridError, InvalidRequest, NotFound
from cortexgrid_nb.presentation import get_presenter
from cortexgrid_nb.records import ModelRef, ServingPhase, ServingStatus
from cortexgrid_nb.registry.sources import is_mlflow_uri
from cortexgrid_nb.servers.pyfunc import PyfuncModel
from cortexgrid_nb.store.versions import fetch_weights

NUMBER_OPTIONS = ("vram_gb", "num_gpus", "ram_gb", "num_cpus", "timeout", "request_timeout")
FLAG_OPTIONS = ("pin", "public", "force")
OPTIONS = (*NUMBER_OPTIONS, "num_replicas", "min_replicas", "idle_timeout", *FLAG_OPTIONS, "pip", "cors")


class GridDeploymentClient(BaseDeploymentClient):
    def create_deployment(
        self, name: str, model_uri: str, flavor: str | None = None, config: Any = None, endpoint: str | None = None
    ) -> dict[str, Any]:
        with _translate_errors():
            options, grid = _parse_options(flavor, config), get_last_grid()
            existing = Deployment(grid, ModelRef.parse(name))
            if existing.phase not in (ServingPhase.NOT_DEPLOYED, ServingPhase.FAILED):
                raise Conflict(f"{existing.ref} is already deployed; use `mlflow deployments update`")
            return _describe_status(grid.deploy(model_uri, name, **options).status())

    def update_deployment(
        self,
        name: str,
        model_uri: str | None = None,
        flavor: str | None = None,
        config: Any = None,
        endpoint: str | None = None,
    ) -> dict[str, Any]:
        """Whatever is not given stays as it is."""
        with _translate_errors():
            options, grid = _parse_options(flavor, config), get_last_grid()
            served = grid.deployment(name)
            _update_model(served, model_uri, options)
            return _describe_status(served.status())

    def delete_deployment(self, name: str, config: Any = None, endpoint: str | None = None) -> None:
        with _translate_errors():
            Deployment(get_last_grid(), ModelRef.parse(name)).undeploy()

    def list_deployments(self, endpoint: str | None = None) -> list[dict[str, Any]]:
        with _translate_errors():
            return [_describe_status(status) for status in get_last_grid().list_deployed_models()]

    def get_deployment(self, name: str, endpoint: str | None = None) -> dict[str, Any]:
        with _translate_errors():
            return _describe_status(get_last_grid().deployment(name).status())

    def predict(self, deployment_name: Any = None, inputs: Any = None, endpoint: str | None = None) -> Any:
        from mlflow.pyfunc.scoring_server import predictions_to_json

        with _translate_errors():
            predictions = get_last_grid().deployment(deployment_name or endpoint or "").client.predict(inputs)
        predictions_to_json(predictions, text := io.StringIO())
        return PredictionsResponse(json.loads(text.getvalue()))


def run_local(target: str, name: str, model_uri: str, flavor: str | None = None, config: Any = None) -> None:
    raise MlflowException("With no cluster configured, `mlflow deployments create -t cortexgrid` uses the local grid.")


def target_help() -> str:
    return (
        "Serves a pyfunc model on the configured cortexgrid-nb cluster, or else on the local grid.\n"
        "--name is FAMILY[/SUFFIX[/RUN_NAME]], and --model-uri is a models:/ or runs:/ URI.\n"
        f"-C KEY=VALUE takes: {', '.join(OPTIONS)}."
    )


def _update_model(served: Deployment, model_uri: str | None, changes: dict[str, Any]) -> None:
    """A class stays, and receives `model_uri` as its weights. Without one, the model is replaced."""
    grid, view = served.grid, served.get_view()
    if view is None or (release := view.newest) is None:
        raise NotFound(f"{served.ref} is not deployed")
    if model_uri is not None and not is_mlflow_uri(model_uri):
        raise InvalidRequest(f"model_uri must be a models:/ or runs:/ URI, not {model_uri!r}")
    keywords, source = merge_deploy_options(view, changes), release.source or view.ref
    numbers = {name: keywords[name] for name in vars(release.requirements) if keywords[name] != "auto"}
    requirements, manifest = replace(release.requirements, **numbers), grid.registry.get_manifest(release.bundle)
    rollout = Rollout(served, ServingOptions.from_keywords(keywords))
    get_presenter().watch_rollout(rollout)
    if model_uri is None and "pip" not in changes and changes.get("vram_gb") != "auto":
        rollout.deploy_saved_model(source, release.version, (requirements, release.config))
        return
    location: Path | str | None = model_uri
    if location is None and release.weights:
        location = fetch_weights(grid.registry.cache, source, release.weights, lambda done, total: None)
    bundle = None
    if model_uri is None or manifest.class_name != PyfuncModel.__name__:
        if model_uri and not release.weights:
            raise InvalidRequest(f"{served.ref} serves {manifest.class_name}, which has no weights to replace")
        bundle = Bundle(
            manifest, {key: memoryview(grid.registry.cache.read_blob(key)) for key in manifest.list_blobs()}
        )
    rollout.deploy_class(bundle, location, requirements, release.config, changes.get("pip", ()))


def _parse_options(flavor: str | None, config: dict[str, Any] | None) -> dict[str, Any]:
    if flavor not in (None, "python_function"):
        raise InvalidRequest(f"flavor must be python_function, not {flavor!r}")
    return {name: _parse_option(name, value) for name, value in (config or {}).items()}


def _parse_option(name: str, value: Any) -> Any:
    """The command line gives every value as text."""
    if name not in OPTIONS:
        raise InvalidRequest(f"unknown config key {name!r}; the keys are {', '.join(OPTIONS)}")
    if name in ("pip", "cors"):
        return value.split() if isinstance(value, str) else value
    if (name, value) == ("vram_gb", "auto") or name == "idle_timeout":
        return value
    kind: Any = float if name in NUMBER_OPTIONS else bool if name in FLAG_OPTIONS else int
    try:
        return TypeAdapter(kind).validate_python(value)
    except ValidationError:
        raise InvalidRequest(f"config key {name} must be of type {kind.__name__}, not {value!r}") from None


def _describe_status(status: ServingStatus) -> dict[str, Any]:
    return {
        "name": f"{status.family}/{status.suffix}/{status.run_name}",
        "flavor": "python_function",
        "phase": status.phase.value,
        "message": status.message,
        "url": status.url,
        "version": status.version,
    }


@contextlib.contextmanager
def _translate_errors() -> Iterator[None]:
    """The plugin interface specifies MlflowException."""
    try:
        yield
    except CortexGridError as error:
        codes = {NotFound: RESOURCE_DOES_NOT_EXIST, InvalidRequest: INVALID_PARAMETER_VALUE}
        raise MlflowException(str(error), codes.get(type(error), INTERNAL_ERROR)) from None
