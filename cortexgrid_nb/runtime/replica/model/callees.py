"""Finds the address and the key of a model that this replica calls."""

from __future__ import annotations

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor

import pydantic_core

from cortexgrid_nb.errors import ServiceError
from cortexgrid_nb.protocol.schemas import decode_error
from cortexgrid_nb.records import ModelRef
from cortexgrid_nb.runtime.access import append_caller
from cortexgrid_nb.runtime.messages import ControllerActor, Settings
from cortexgrid_nb.runtime.ports import format_address
from cortexgrid_nb.runtime.ray_adapter.controller_link import ActorLink
from cortexgrid_nb.runtime.ray_adapter.nodes import get_node_ip
from cortexgrid_nb.runtime.replica import output


def _get_router_address(settings: Settings) -> str:
    """Where the router listens only on the head's loopback, another node has Serve's own proxy."""
    if get_node_ip() == settings.head_ip:
        return format_address("127.0.0.1", settings.port)
    if settings.host == "127.0.0.1":
        return format_address("127.0.0.1", settings.proxy_port)
    return format_address(settings.head_ip, settings.port)


def locate_callee(ref: ModelRef, caller: ModelRef, settings: Settings) -> tuple[str, str]:
    """Return the URL and the key. This blocks, and uses a thread of its own since the caller's may run a loop."""

    async def locate() -> tuple[str, str]:
        arguments = pydantic_core.to_json({"ref": ref})
        status, body = await ActorLink().call(ControllerActor.call_operation, "get_key", arguments)
        if status != 200:
            raise decode_error(body) or ServiceError(f"the controller returned {status} for the key of {ref}")
        output.secrets.add(key := json.loads(body))
        return f"http://{_get_router_address(settings)}{ref.route}", append_caller(key, caller)

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(asyncio.run, locate()).result()
