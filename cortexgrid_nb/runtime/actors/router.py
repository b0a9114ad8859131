"""The router as a Ray actor. It is apart from the controller, so that models keep serving while that restarts."""

from __future__ import annotations

from cortexgrid_nb.runtime.messages import Settings
from cortexgrid_nb.runtime.router.supervisor import Router


class GridRouter(Router):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
