"""Converts an exception that an endpoint raised into the error that its caller receives."""

from __future__ import annotations

import sys

from starlette.exceptions import HTTPException
from starlette.types import Scope

from cortexgrid_nb.errors import CortexGridError, ModelError
from cortexgrid_nb.protocol.schemas import HANDLED_HEADER
from cortexgrid_nb.runtime.http_error import HTTPError
from cortexgrid_nb.runtime.replica import output

HANDLED = {HANDLED_HEADER: "1"}


def report_exception(error: Exception, path: str, scope: Scope) -> HTTPError:
    """Log `error`, unless it is an HTTPException or an invalid argument, which are responses and not failures."""
    if isinstance(error, HTTPError):
        return error
    if isinstance(error, HTTPException):
        if error.status_code >= 500:
            scope["failed"] = True
        headers = {name.lower(): value for name, value in (error.headers or {}).items()} | HANDLED
        return HTTPError(error.status_code, output.redact(str(error.detail)), headers=headers, detail=error.detail)
    print(f"{path} failed\n{output.format_error(error)}", file=sys.stderr)
    scope["failed"] = True
    if not scope["trusted"]:
        return HTTPError(500, "the model raised an exception; its owner can read it in the logs", headers=HANDLED)
    type_name, message, lines = type(error).__name__, output.format_message(error), [output.format_traceback(error)]
    if isinstance(error, CortexGridError) and error.endpoint:
        lines.append(f"in a call to {error.endpoint}")
    if isinstance(error, ModelError):  # another model's exception keeps its type along the whole call chain
        type_name, message = error.type_name, output.redact(error.message)
        lines.append(output.redact(error.traceback))
    return HTTPError(500, message, headers=HANDLED, type=type_name, traceback="\n".join(filter(None, lines)))
