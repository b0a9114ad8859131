"""The paths, the error shape and the model list of OpenAI's API."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from typing import Any

from cortexgrid_nb.records import ROUTE_ROOT, ModelRef

GRID_ROUTE = f"{ROUTE_ROOT}/_openai"
"""No model has this route, since a family cannot start with an underscore."""
CHAT_PATH = "/v1/chat/completions"
COMPLETIONS_PATH = "/v1/completions"
RESPONSES_PATH = "/v1/responses"
EMBEDDINGS_PATH = "/v1/embeddings"
RERANK_PATH = "/v1/rerank"
TRANSCRIPTIONS_PATH = "/v1/audio/transcriptions"
MODELS_PATH = "/v1/models"
PATHS_BY_DECORATOR = {
    "chat": (CHAT_PATH, COMPLETIONS_PATH, RESPONSES_PATH),
    "embeddings": (EMBEDDINGS_PATH,),
    "rerank": (RERANK_PATH,),
    "transcription": (TRANSCRIPTIONS_PATH,),
}
POST_PATHS = tuple(path for paths in PATHS_BY_DECORATOR.values() for path in paths)
ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


def is_openai_path(path: str) -> bool:
    return path.startswith(f"{GRID_ROUTE}/") or path.rstrip("/").endswith(POST_PATHS) or f"{MODELS_PATH}/" in f"{path}/"


def describe_error(status: int, error: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "message": f"{error['type']}: {error['message']}" if "type" in error else error["message"],
        "type": ERROR_TYPES.get(status, "server_error" if status >= 500 else "invalid_request_error"),
        "param": error.get("param"),
        "code": error.get("code"),
    }


def describe_model(ref: ModelRef) -> dict[str, Any]:
    return {"id": str(ref), "object": "model", "created": 0, "owned_by": ref.run_name}


def encode_model_list(refs: Iterable[ModelRef]) -> bytes:
    return json.dumps({"object": "list", "data": list(map(describe_model, sorted(refs)))}).encode()
