"""Finds the address and the key of a model that this replica calls."""

from __future__ import annotations

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor

import pydantic_core

from cortexgrid_nb.errors import ServiceError
from cortexgrid_nb.protocol.schemas import decode_error
from cortexgrid_nb.records import ModelRef
from cortexgrid_nb.runtime.messages import ControllerActor
from cortexgrid_nb.runtime.ray_adapter.controller_link import ControllerLink
from cortexgrid_nb.runtime.ray_adapter.proxy_address import get_proxy_url


def locate_callee(ref: ModelRef) -> tuple[str, str]:
    """Return the URL and the key. This blocks, and uses a thread of its own since the caller's may run a loop."""

    async def locate() -> tuple[str, str]:
        arguments = pydantic_core.to_json({"ref": ref})
        status, body = await ControllerLink().call(ControllerActor.call_operation, "get_key", arguments)
        if status != 200:
            raise decode_error(body) or ServiceError(f"the controller returned {status} for the key of {ref}")
        return await asyncio.to_thread(get_proxy_url) + ref.route, json.loads(body)

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(asyncio.run, locate()).result()
