"""A class on a real ModelRunner in this process, behind a loopback HTTP server, with no grid."""

import asyncio
import contextlib
import logging
import socket
import threading

import openai
import uvicorn

from cortexgrid_nb.bundle.build import build_bundle
from cortexgrid_nb.runtime import asgi
from cortexgrid_nb.runtime.http_error import HTTPError
from support import Notebook, wait_until
from support.loader import start_runner, store_bundle


class InProcessModel:
    def __init__(self, url):
        self.url, self.scopes = url, []
        self.openai = openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0)


@contextlib.contextmanager
def serve_in_process(directory, cell):
    """Yield an InProcessModel for the last class of `cell`."""
    log_level = logging.lastResort.level
    with Notebook(directory / "notebook") as notebook, socket.create_server(("127.0.0.1", 0)) as listener:
        digests = store_bundle(directory, build_bundle(notebook.define_class(cell)))
        model, runners = InProcessModel(f"http://127.0.0.1:{listener.getsockname()[1]}"), []

        async def respond(scope, receive, send):
            model.scopes.append(scope := scope | {"trusted": True})
            try:
                await runners[0].app(scope, receive, send)
            except HTTPError as error:
                await asgi.send_error(scope, send, error)

        async def run_server():
            runners.append(await start_runner(directory, digests))
            await server.serve([listener])

        server = uvicorn.Server(uvicorn.Config(respond, lifespan="off", log_config=None, timeout_graceful_shutdown=1))
        (thread := threading.Thread(target=asyncio.run, args=(run_server(),), daemon=True)).start()
        wait_until(lambda: server.started or not thread.is_alive())
        assert server.started
        try:
            yield model
        finally:
            server.should_exit = True
            thread.join()
            logging.lastResort.setLevel(log_level)
