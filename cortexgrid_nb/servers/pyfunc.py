"""The class that serves an MLflow pyfunc model."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

from starlette.requests import Request
from starlette.responses import Response


class PyfuncModel:
    """An MLflow model. It also takes MLflow's scoring protocol at /invocations."""

    def __init__(self, weights: Path) -> None:
        import mlflow.pyfunc

        self._model = mlflow.pyfunc.load_model(str(weights))

    def predict(self, data: Any, params: dict[str, Any] | None = None) -> Any:
        """What `mlflow.pyfunc.load_model(...).predict(data, params)` returns."""
        return self._model.predict(data, params=params)

    def invocations(self, request: Request, body: bytes) -> Response:
        """MLflow's scoring protocol."""
        from mlflow.exceptions import MlflowException
        from mlflow.pyfunc import scoring_server

        if request.method != "POST":
            return Response(status_code=405, headers={"allow": "POST"})
        content_type = request.headers.get("content-type") or "application/json"
        try:
            result = scoring_server.invocations(
                body, content_type, self._model, self._model.metadata.get_input_schema()
            )
        except MlflowException as error:
            if (status_code := error.get_http_status_code()) >= 500:
                raise
            # The model's own exception is in the stack trace, which a caller without a key must not see.
            print(f"/invocations failed\n{error.json_kwargs.pop('stack_trace', error.message)}", file=sys.stderr)
            return Response(error.serialize_as_json(), status_code, media_type="application/json")
        return Response(result.response, result.status, media_type=result.mimetype)

    async def ping(self, request: Request) -> Response:
        """200 once the model has loaded."""
        return Response(b"\n")

    health = ping
