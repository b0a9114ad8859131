"""The OpenAPI document of a class's endpoints."""

from __future__ import annotations

import inspect
import json
from collections.abc import Mapping
from typing import Any

from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema

from cortexgrid_nb.bundle.interface import describe_endpoint, is_stream
from cortexgrid_nb.runtime import asgi
from cortexgrid_nb.runtime.replica.http.arguments import create_result_adapter
from cortexgrid_nb.runtime.replica.http.endpoint import Endpoint
from cortexgrid_nb.runtime.replica.http.uploads import find_file_kind, find_item_hint


class _LenientSchemas(GenerateJsonSchema):
    def handle_invalid_for_json_schema(self, schema: Any, error_info: str) -> dict[str, Any]:
        """One type that JSON cannot describe must not fail the whole schema."""
        return {}


def _list_hints(endpoint: Endpoint) -> list[Any]:
    return [find_item_hint(hint) or hint for hint in endpoint.arguments.hints.values()]


def _add_form_schema(endpoint: Endpoint, json_schema: dict[str, Any], definitions: dict[str, Any]) -> dict[str, Any]:
    """Describe the body also as a multipart form, for which the documentation page shows file inputs."""
    form = definitions["$defs"][json_schema["$ref"].rpartition("/")[2]]
    properties, file_schema = dict(form["properties"]), {"type": "string", "format": "binary"}
    for name, hint in endpoint.arguments.hints.items():
        if find_file_kind(hint):
            properties[name] = file_schema
        elif find_file_kind(find_item_hint(hint)):
            properties[name] = {"type": "array", "items": file_schema}
    return {asgi.JSON: {"schema": json_schema}, "multipart/form-data": {"schema": form | {"properties": properties}}}


def create_openapi_document(endpoints: Mapping[str, Endpoint], title: str, cls: type) -> bytes:
    adapters: list[Any] = []
    for path, endpoint in endpoints.items():
        adapters.append((path, "validation", TypeAdapter(endpoint.arguments.model)))
        adapters.append((path, "serialization", create_result_adapter(endpoint.arguments.result)))
    schemas, definitions = TypeAdapter.json_schemas(
        adapters, ref_template="#/components/schemas/{model}", schema_generator=_LenientSchemas
    )
    paths = {}
    for path, endpoint in endpoints.items():
        media_type = asgi.NDJSON if is_stream(endpoint.method) else asgi.JSON
        result = {"description": "The result", "content": {media_type: {"schema": schemas[path, "serialization"]}}}
        operation = {
            "operationId": path[1:],
            "description": inspect.getdoc(endpoint.method) or "",
            "requestBody": {"content": {asgi.JSON: {"schema": schemas[path, "validation"]}}},
            "x-parameters": describe_endpoint(cls, path[1:]).parameters,
            "responses": {"200": result, "422": {"description": "An argument is wrong"}},
        }
        if any(map(find_file_kind, _list_hints(endpoint))):
            operation["requestBody"] = {"content": _add_form_schema(endpoint, schemas[path, "validation"], definitions)}
        paths[path] = {"post": operation}
    document = {
        "openapi": "3.1.0",
        "info": {"title": title, "version": "1", "description": inspect.getdoc(cls) or ""},
        "servers": [{"url": "."}],
        "paths": paths,
        "security": [{"key": []}],
        "components": {
            "schemas": definitions.get("$defs", {}),
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
    }
    return json.dumps(document).encode()
