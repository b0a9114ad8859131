"""`grid.openai_url`: lists the models that a key may call, and finds the one that a request names."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence

from starlette.types import Scope

from cortexgrid_nb.placement.plan import list_names
from cortexgrid_nb.protocol import openai
from cortexgrid_nb.records import DEFAULT_SUFFIX
from cortexgrid_nb.runtime import asgi
from cortexgrid_nb.runtime.access import authorize_caller
from cortexgrid_nb.runtime.bodies import SpooledBody
from cortexgrid_nb.runtime.http_error import HTTPError
from cortexgrid_nb.runtime.messages import CatalogEntry
from cortexgrid_nb.store.keys import hash_key

MODEL_FIELD = re.compile(rb'(?i)content-disposition: *form-data; *name="?model"?\r\n(?:.+\r\n)*?\r\n(.{1,400})\r\n--')
MAX_MODEL_FIELD_BYTES = 1024


def find_key_owner(key: bytes, entries: Sequence[CatalogEntry]) -> str | None:
    """Return the creator of a named key, the owner of a model whose own key it is, or None for any other key."""
    digest = hash_key(key)
    for entry in entries:
        if named_key := entry.access.keys_by_digest.get(digest):
            return named_key.owner
        if authorize_caller(key, entry.access, is_public=False):
            return entry.owner
    return None


def describe_models(name: str, entries: Sequence[CatalogEntry], owner: str | None) -> bytes:
    """Return the body for `/v1/models/{name}`, or with an empty `name` for `/v1/models`."""
    if name:
        return json.dumps(openai.describe_model(resolve_model(name, None, entries, owner).ref)).encode()
    return openai.encode_model_list(entry.ref for entry in entries)


def check_path(path: str, entries: Sequence[CatalogEntry]) -> None:
    if path not in (paths := {path for entry in entries for path in entry.release.openai_paths}):
        raise HTTPError(404, f"no model of this key serves {path}; they serve {', '.join(sorted(paths))}")


async def read_model(scope: Scope, body: SpooledBody) -> object:
    """Return the field `model` of a JSON object or of a multipart form."""
    if not asgi.get_header(scope, b"content-type").lower().startswith(b"multipart/form-data"):
        return asgi.parse_json_object(await asgi.decompress_body(scope, b"".join(body.iterate_chunks()))).get("model")
    window = b""
    for chunk in body.iterate_chunks():
        if match := MODEL_FIELD.search(window := window[-MAX_MODEL_FIELD_BYTES:] + chunk):
            return match[1].decode(errors="replace")
    return None


def resolve_model(name: object, path: str | None, entries: Sequence[CatalogEntry], owner: str | None) -> CatalogEntry:
    """`name` is a full name, or the first parts of that of one of `owner`'s models that serves `path`."""
    by_ref = {entry.ref: entry for entry in entries if path is None or path in entry.release.openai_paths}
    available = f"the key may call {list_names(map(str, sorted(by_ref)))}"
    if not isinstance(name, str):
        raise HTTPError(400, f"`model` must name a model; {available}", param="model")
    matches = [
        ref
        for ref, entry in sorted(by_ref.items())
        if str(ref) == name or (entry.owner == owner and str(ref).startswith(f"{name}/"))
    ]
    if "/" not in name:
        matches = [ref for ref in matches if ref.suffix == DEFAULT_SUFFIX] or matches
    if not matches:
        raise HTTPError(404, f"model {name[:200]!r} was not found; {available}", param="model", code="model_not_found")
    if len(matches) > 1:
        raise HTTPError(400, f"model {name!r} is ambiguous; use one of {list_names(map(str, matches))}", param="model")
    return by_ref[matches[0]]
