"""A model that is known only by its URL. Its OpenAPI document lists its endpoints."""

from __future__ import annotations

import re
from types import SimpleNamespace
from typing import Any

import requests

from cortexgrid_nb.calling.exchange import CONNECT_TIMEOUT_S, Address, Exchange, Target
from cortexgrid_nb.errors import InvalidRequest, ServiceError, WaitTimeout
from cortexgrid_nb.protocol.schemas import ERROR_KEY
from cortexgrid_nb.protocol.sessions import create_session, translate_connection_errors
from cortexgrid_nb.records import redact_credentials

URL_PATTERN = r"https?://([^\s/?#]*@)?(\[[^\s/?#]+\]|[^\s/?#:@]+)(:\d+)?/[^\s?#]+"


def create_url_target(url: str, key: str | None, timeout: float | None) -> Target:
    if not isinstance(url, str) or not re.fullmatch(URL_PATTERN, url):
        raise InvalidRequest(
            redact_credentials(f"url must be a model's URL, http://HOST:PORT/r/FAMILY/SUFFIX/RUN_NAME, not {url!r}")
        )
    if key is not None and not (isinstance(key, str) and re.fullmatch(r"(Bearer )?[!-~]+", key.strip())):
        raise InvalidRequest("key must be a non-empty string of printable ASCII characters, or None")
    address = Address(url.rstrip("/"), key and key.strip().removeprefix("Bearer "))
    target = Target(redact_credentials(address.url), lambda: address, None, timeout, False, address)
    target.list_endpoints = lambda: _read_endpoints(target)
    return target


def _read_endpoints(target: Target) -> tuple[Any, ...]:
    exchange = Exchange(target, "openapi.json", b"")
    url, headers = exchange.create_request()
    with create_session(url) as session, translate_connection_errors("the model", url):
        try:
            response = session.get(url, headers=headers, timeout=(CONNECT_TIMEOUT_S, target.timeout))
        except requests.ReadTimeout:
            raise WaitTimeout(f"{target.name} did not list its endpoints within timeout={target.timeout:g} s") from None
    if response.status_code >= 500 and ERROR_KEY not in response.text:
        raise ServiceError(f"{target.name} did not list its endpoints: status {response.status_code}")
    if response.status_code != 200:
        exchange.decode_response(response.status_code, response.headers, response.content)
    try:
        operations = {path[1:]: item.get("post", {}) for path, item in response.json()["paths"].items()}
    except (ValueError, LookupError, TypeError):
        raise ServiceError(f"{target.name} is not a model's URL: it has no OpenAPI document") from None
    return tuple(
        SimpleNamespace(name=name, parameters=operation["x-parameters"], doc=operation["description"])
        for name, operation in operations.items()
        if "x-parameters" in operation
    )
