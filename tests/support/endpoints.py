"""A class's endpoints behind a real HTTP server in this process, with no grid."""

import asyncio
import contextlib
import socket
import threading

import uvicorn

from cortexgrid_nb.runtime import asgi
from cortexgrid_nb.runtime.http_error import HTTPError
from cortexgrid_nb.runtime.replica.http.endpoints import Endpoints
from cortexgrid_nb.runtime.replica.model.threads import ModelThreads

ROUTE = "/r/test/default/tester"


@contextlib.contextmanager
def serve_endpoints(cls):
    """Gives the URL."""
    endpoints = None

    async def app(scope, receive, send):
        nonlocal endpoints
        endpoints = endpoints or Endpoints(cls(), cls, ModelThreads(), "test")
        try:
            await endpoints(scope | {"trusted": True, "root_path": ROUTE}, receive, send)
        except HTTPError as error:
            await asgi.send_error(scope, send, error)

    server = uvicorn.Server(uvicorn.Config(app, lifespan="off", log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=lambda: asyncio.run(server.serve([listener])))
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}{ROUTE}"
        finally:
            server.should_exit = True
            thread.join()
