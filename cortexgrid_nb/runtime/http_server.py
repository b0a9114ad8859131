"""Runs an ASGI application on uvicorn, on an event loop that Ray does not share."""

from __future__ import annotations

import asyncio
import os
import socket
import threading
import traceback
from collections.abc import Callable, Coroutine
from typing import Any

import uvicorn
import uvloop
from starlette.types import ASGIApp

from cortexgrid_nb.runtime.ports import BACKLOG

KEEP_ALIVE_TIMEOUT_S = 30 * 86400
"""The router closes idle connections. A server that closed one could do so just as a request is sent on it."""


class _Server(uvicorn.Server):
    async def main_loop(self) -> None:
        """The default wakes ten times a second, to update the Date header and to look for a signal."""
        await asyncio.Future()


async def serve_http(app: ASGIApp, listener: socket.socket) -> None:
    config = uvicorn.Config(
        app,
        interface="asgi3",
        lifespan="off",
        log_config=None,
        log_level="critical",
        access_log=False,
        proxy_headers=False,
        backlog=BACKLOG,
        timeout_keep_alive=KEEP_ALIVE_TIMEOUT_S,
    )
    await _Server(config).serve([listener])


def start_event_loop(name: str, run: Callable[[], Coroutine[Any, Any, object]]) -> None:
    """Call `run` on a new thread. If it ends, the process exits, so that it is replaced."""

    def run_and_exit() -> None:
        try:
            uvloop.run(run())
        except BaseException:
            traceback.print_exc()
        os._exit(1)

    threading.Thread(target=run_and_exit, name=name, daemon=True).start()
