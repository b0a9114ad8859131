"""The class that serves an MLflow pyfunc model. Stored bundles name this module and `PyfuncModel`."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from fastapi import FastAPI
from starlette.types import Receive, Scope, Send

from cortexgrid_nb import serve
from cortexgrid_nb.bundle.build import Bundle, build_bundle
from cortexgrid_nb.bundle.interface import describe_endpoints
from cortexgrid_nb.errors import InvalidRequest
from cortexgrid_nb.presentation import get_presenter
from cortexgrid_nb.records import redact_credentials
from cortexgrid_nb.replica_context import get_replica_context
from cortexgrid_nb.runtime import asgi
from cortexgrid_nb.runtime.http_error import HTTPError
from cortexgrid_nb.runtime.replica import output
from cortexgrid_nb.runtime.replica.http.endpoints import Endpoints
from cortexgrid_nb.runtime.replica.model.runner import ModelRunner

_app = FastAPI(openapi_url=None)


class Predictor:
    """An MLflow model. It also takes MLflow's scoring protocol at /invocations."""

    def __init__(self, model: Any) -> None:
        self._model = model

    def predict(self, data: Any, params: dict[str, Any] | None = None) -> Any:
        """What `mlflow.pyfunc.load_model(...).predict(data, params)` returns."""
        return self._model.predict(data, params=params)


@serve.ingress(_app)
class PyfuncModel:
    """MLflow's routes take raw bodies, so this is an application of its own, which wraps the usual endpoints."""

    def __init__(self, weights: Path) -> None:
        import mlflow.pyfunc

        runner = get_replica_context()
        assert isinstance(runner, ModelRunner)
        self._model, self._threads = mlflow.pyfunc.load_model(str(weights)), runner.threads
        self._endpoints = Endpoints(Predictor(self._model), Predictor, self._threads, "MLflow model")
        _app.router.default = self._handle_request

    async def _handle_request(self, scope: Scope, receive: Receive, send: Send) -> None:
        route = (scope.get("method"), scope["path"][len(scope["root_path"]) :])
        try:
            if route == ("POST", "/invocations"):
                body = await asgi.read_body(scope, receive)
                await asgi.send_response(send, *await self._threads.submit(lambda: self._invoke_model(scope, body)))
            elif route in (("GET", "/ping"), ("GET", "/health")):
                await asgi.send_response(send, 200, b"\n")
            else:
                await self._endpoints(scope, receive, send)
        except HTTPError as error:
            await asgi.send_error(scope, send, error)

    def _invoke_model(self, scope: Scope, body: bytes) -> tuple[int, bytes, str]:
        from mlflow.exceptions import MlflowException
        from mlflow.pyfunc import scoring_server

        content_type = asgi.get_header(scope, b"content-type").decode("latin-1") or asgi.JSON
        try:
            result = scoring_server.invocations(
                body, content_type, self._model, self._model.metadata.get_input_schema()
            )
        except MlflowException as error:
            scope["failed"] = True
            print(f"/invocations failed\n{output.format_error(error.__context__ or error)}", file=sys.stderr)
            error.json_kwargs.pop("stack_trace", None)
            error.message = output.redact(error.message) if scope["trusted"] else "the model rejected the request"
            return error.get_http_status_code(), error.serialize_as_json().encode(), asgi.JSON
        return result.status, result.response.encode(), result.mimetype


def build_pyfunc_bundle(model_directory: Path, uri: str, pip: Sequence[str]) -> Bundle:
    """The bundle has the model's own requirements. `pip` overrides them."""
    from mlflow.models import Model

    if not (model_directory / "MLmodel").is_file():
        raise InvalidRequest(f"{uri} has no MLmodel file; to serve its files, pass it as the weights of a class")
    if "python_function" not in (flavors := Model.load(model_directory).flavors):
        raise InvalidRequest(f"{uri} has no python_function flavor, only {', '.join(flavors)}")
    requirements = ["mlflow", *_read_requirements(model_directory), *([pip] if isinstance(pip, str) else pip)]
    bundle = build_bundle(PyfuncModel, requirements)
    return replace(bundle, manifest=replace(bundle.manifest, endpoints=describe_endpoints(Predictor)))


def _read_requirements(model_directory: Path) -> list[str]:
    if not (path := model_directory / "requirements.txt").is_file():
        return []
    lines = [line for text in path.read_text().splitlines() if (line := f" {text}".partition(" #")[0].strip())]
    if ignored := [line for line in lines if line.startswith("-")]:
        options = redact_credentials(", ".join(ignored))
        get_presenter().report_progress(f"Ignored in requirements.txt, since nodes use their own index: {options}")
    return [line for line in lines if not line.startswith("-")]
