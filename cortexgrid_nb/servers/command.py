"""The class that serves the HTTP routes of a program."""

import json
import urllib.request
from contextlib import suppress
from pathlib import Path

from fastapi import FastAPI, Request, Response, WebSocket
from starlette.types import Message, Receive, Scope, Send

from cortexgrid_nb import serve
from cortexgrid_nb.child_server import ChildServer, split_command

START_TIMEOUT_S = 3600
METHODS = ["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"]

app = FastAPI(openapi_url=None)


class RelayedResponse(Response):
    """`body` replaces that of a request whose own has been read."""

    def __init__(self, server: ChildServer, body: bytes | None = None) -> None:
        super().__init__()
        self._server, self._request_body = server, body

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._request_body is None:
            return await self._server(scope, receive, send)
        messages: list[Message] = [{"type": "http.request", "body": self._request_body}]

        async def receive_body_first() -> Message:
            return messages.pop() if messages else await receive()

        headers = [header for header in scope["headers"] if header[0] != b"content-length"]
        return await self._server({**scope, "headers": headers}, receive_body_first, send)


@serve.ingress(app)
class Command:
    """A program that serves HTTP."""

    def __init__(self, config: dict[str, str], weights: Path | None = None) -> None:
        self._server = serve.start_server(
            [word.replace("{weights}", str(weights)) for word in split_command(config["command"])],
            health_path=config.get("health_path"),
            timeout=START_TIMEOUT_S,
            pip=json.loads(config.get("pip", "[]")),
        )
        self._model_ids = _list_model_ids(self._server.url)

    @app.post("/v1/{path:path}")
    async def relay_openai_request(self, request: Request) -> Response:
        """vLLM refuses a `model` that is not its own name for it, and callers know only the grid's name."""
        if not self._model_ids or not request.headers.get("content-type", "").startswith("application/json"):
            return RelayedResponse(self._server)
        body = await request.body()
        with suppress(ValueError, KeyError, TypeError):
            if (document := json.loads(body))["model"] not in self._model_ids:
                body = json.dumps(document | {"model": self._model_ids[0]}).encode()
        return RelayedResponse(self._server, body)

    @app.api_route("/{path:path}", methods=METHODS)
    async def relay_request(self) -> Response:
        return RelayedResponse(self._server)

    @app.websocket("/{path:path}")
    async def relay_websocket(self, websocket: WebSocket) -> None:
        await self._server(websocket.scope, websocket.receive, websocket.send)


def _list_model_ids(url: str) -> list[str]:
    """Return an empty list for a program that does not speak OpenAI's protocol."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with suppress(OSError, ValueError, KeyError, TypeError), opener.open(f"{url}/v1/models", timeout=10) as response:
        return [model["id"] for model in json.load(response)["data"]]
    return []
