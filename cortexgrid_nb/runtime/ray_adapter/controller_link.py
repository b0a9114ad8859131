"""Calls the controller's actor, and waits for it while it restarts or is replaced."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Coroutine
from typing import Any, Concatenate

import ray
from ray.exceptions import RayActorError, RayTaskError

from cortexgrid_nb.errors import ServiceError
from cortexgrid_nb.runtime.messages import CONTROLLER_NAME, NAMESPACE, ControllerActor

CONTROLLER_TIMEOUT_S = 60
RETRY_INTERVAL_S = 0.1


class ActorLink:
    """Implements `ControllerLink`. Every method of the controller may safely be repeated."""

    def __init__(self) -> None:
        self._actor: Any = None

    async def call[**P, R](
        self,
        method: Callable[Concatenate[ControllerActor, P], Coroutine[Any, Any, R]],
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> R:
        deadline = None
        while deadline is None or time.monotonic() < deadline:
            try:
                actor = self._actor = self._actor or await self._find_actor()
                result: R = await getattr(actor, method.__name__).remote(*args, **kwargs)
                return result
            except RayTaskError as error:
                raise error.cause from None
            except (ConnectionError, RayActorError):
                self._actor, deadline = None, deadline or time.monotonic() + CONTROLLER_TIMEOUT_S
                await asyncio.sleep(RETRY_INTERVAL_S)
        raise ServiceError(
            f"the grid's controller has been down for {CONTROLLER_TIMEOUT_S} s; connect again to start it"
        )

    @staticmethod
    async def _find_actor() -> Any:
        try:
            return await asyncio.to_thread(ray.get_actor, CONTROLLER_NAME, NAMESPACE)
        except ValueError as error:
            raise ConnectionError from error
