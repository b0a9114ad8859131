"""A model's `/docs` and `/v1/models`, which the gateway can serve without resuming it."""

from __future__ import annotations

import html
import json

from starlette.types import Scope, Send

from cortexgrid_nb.protocol import openai
from cortexgrid_nb.records import ModelRef
from cortexgrid_nb.runtime import asgi
from cortexgrid_nb.store.documents import Release

SWAGGER_UI_URL = "https://cdn.jsdelivr.net/npm/swagger-ui-dist@5.36.0"
# The page is given the model's key, so the browser must refuse any other content than these files.
SCRIPT_HASH = "sha384-fUpRgC19yPykTqzdrUbdAg8NTiu16NEKf9U12J+IJWCg8/1mEI8f2+PEIz60Wyd+"
STYLE_HASH = "sha384-z/AtSaOHGn5MJ5auAHXUypohywlIWLBZo1jeGmhdpVIbCnFhxAH92cwdV41oyINc"
PAGE = """<!DOCTYPE html>
<title>{title}</title>
<link rel="stylesheet" href="{url}/swagger-ui.css" integrity="{style_hash}" crossorigin="anonymous">
<div id="page"></div>
<script src="{url}/swagger-ui-bundle.js" integrity="{script_hash}" crossorigin="anonymous"></script>
<script>SwaggerUIBundle({{url: "openapi.json", dom_id: "#page", validatorUrl: null}})</script>
"""


async def serve_docs_page(scope: Scope, send: Send, ref: ModelRef) -> bool:
    """Return False, having sent nothing, if the request is not for the page. The page needs no key."""
    if scope.get("method") != "GET" or scope["path"] != f"{ref.route}/docs":
        return False
    page = PAGE.format(title=html.escape(str(ref)), url=SWAGGER_UI_URL, style_hash=STYLE_HASH, script_hash=SCRIPT_HASH)
    await asgi.send_response(send, 200, page.encode(), "text/html")
    return True


async def serve_model_list(scope: Scope, send: Send, ref: ModelRef, release: Release) -> bool:
    """Return False, having sent nothing, if the request is not for `/v1/models` or `/v1/models/{id}`."""
    prefix = f"{ref.route}{openai.MODELS_PATH}/"
    if not (release.openai_paths and scope.get("method") == "GET" and f"{scope['path']}/".startswith(prefix)):
        return False
    is_list = len(scope["path"]) <= len(prefix)
    body = openai.encode_model_list([ref]) if is_list else json.dumps(openai.describe_model(ref)).encode()
    await asgi.send_response(send, 200, body)
    return True
