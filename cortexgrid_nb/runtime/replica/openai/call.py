"""One request to an OpenAI route: its fields as the method's arguments, and its response."""

from __future__ import annotations

import inspect
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import pydantic_core
from starlette.types import Scope, Send

from cortexgrid_nb.bundle.hints import get_signature
from cortexgrid_nb.protocol.openai_fields import InvalidField, check_unused_fields
from cortexgrid_nb.runtime import asgi
from cortexgrid_nb.runtime.http_error import HTTPError
from cortexgrid_nb.runtime.replica.http.endpoint import Endpoint
from cortexgrid_nb.runtime.replica.http.results import to_json

EVENT_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # nginx would otherwise hold the events until its buffer is full
]


def encode_event(value: Any) -> bytes:
    return b"data: %b\n\n" % to_json(value)


def drop_nulls(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


@dataclass
class Call:
    endpoint: Endpoint
    model: str
    body: bytes
    scope: Scope
    send: Send

    def parse_body(self) -> dict[str, Any]:
        """A null field is an omitted one."""
        return drop_nulls(asgi.parse_json_object(self.body))

    def accepts_field(self, name: str) -> bool:
        if name in self.endpoint.arguments.hints:
            return True
        parameters = get_signature(self.endpoint.method).parameters.values()
        return any(parameter.kind is inspect.Parameter.VAR_KEYWORD for parameter in parameters)

    def select_fields(self, request: Mapping[str, Any], route_fields: Collection[str]) -> dict[str, Any]:
        """Return the fields for the method, and refuse those that would be dropped.

        The route itself honours `route_fields`, so only a method that names one receives it.
        """
        named_fields = {name: value for name, value in request.items() if name in self.endpoint.arguments.hints}
        other_fields = {n: v for n, v in request.items() if n not in named_fields and n not in (*route_fields, "model")}
        if other_fields and self.accepts_field(next(iter(other_fields))):
            return named_fields | other_fields
        check_unused_fields(other_fields, f", or add a parameter `{{name}}` to `{self.endpoint.method.__name__}`")
        return named_fields

    def validate_fields(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        try:
            return self.endpoint.arguments.from_json(pydantic_core.to_json(fields))
        except HTTPError as error:
            raise to_invalid_field(error) from None

    def record_usage(self, prompt_tokens: int, completion_tokens: int = 0) -> None:
        self.scope["token_count"] = prompt_tokens + completion_tokens
        self.scope["completion_token_count"] = completion_tokens

    async def send_json(self, document: Any) -> None:
        await asgi.send_response(self.send, 200, to_json(document))


def to_invalid_field(error: HTTPError) -> InvalidField:
    """Convert the 422 of an endpoint's argument validation."""
    problems: Any = error.error.get("detail") or [{"loc": ()}]
    return InvalidField(next(iter(problems[0]["loc"]), ""), str(error.error["message"]))
