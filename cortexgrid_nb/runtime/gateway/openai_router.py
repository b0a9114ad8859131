"""`grid.openai_url`: lists the models that a key may call, and finds the one that a request names."""

from __future__ import annotations

import json
from collections.abc import Sequence

from cortexgrid_nb.placement.plan import list_names
from cortexgrid_nb.protocol import openai
from cortexgrid_nb.records import DEFAULT_SUFFIX, ModelRef
from cortexgrid_nb.runtime.http_error import HTTPError
from cortexgrid_nb.runtime.messages import CatalogEntry


def describe_models(name: str, models: Sequence[CatalogEntry]) -> bytes:
    """Return the body for `/v1/models/{name}`, or with an empty `name` for `/v1/models`."""
    if name:
        return json.dumps(openai.describe_model(resolve_model(name, None, models))).encode()
    return openai.encode_model_list(model.ref for model in models)


def resolve_model(name: object, path: str | None, models: Sequence[CatalogEntry]) -> ModelRef:
    """`name` is a full name, or its first parts if only one of `models` that serves `path` has them."""
    refs = sorted(model.ref for model in models if path is None or path in model.release.openai_paths)
    available = f"the key may call {list_names(map(str, refs))}" if refs else f"no model of this key serves {path}"
    if not isinstance(name, str):
        raise HTTPError(400, f"`model` must name a model; {available}", param="model")
    matches = [ref for ref in refs if f"{ref}/".startswith(f"{name}/")]
    if "/" not in name:
        matches = [ref for ref in matches if ref.suffix == DEFAULT_SUFFIX] or matches
    if not matches:
        raise HTTPError(404, f"model {name[:200]!r} was not found; {available}", param="model", code="model_not_found")
    if len(matches) > 1:
        raise HTTPError(400, f"model {name!r} is ambiguous; use one of {list_names(map(str, matches))}", param="model")
    return matches[0]
