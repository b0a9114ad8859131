"""The controller as a Ray actor."""

from __future__ import annotations

from cortexgrid_nb.runtime.actors.replica import ModelReplica
from cortexgrid_nb.runtime.backend import SystemClock, ThreadedStore
from cortexgrid_nb.runtime.controller.controller import Controller
from cortexgrid_nb.runtime.controller.service import ControllerService
from cortexgrid_nb.runtime.messages import Settings
from cortexgrid_nb.runtime.node.monitor import NodeMonitor
from cortexgrid_nb.runtime.ray_adapter.backend import RayBackend
from cortexgrid_nb.store.store import Store


class GridController(ControllerService):
    def __init__(self, settings: Settings) -> None:
        self._settings = settings  # `launch` reads this attribute from the controller of any release
        backend = RayBackend(settings, ModelReplica, NodeMonitor)
        store = Store(settings.store)
        controller = Controller(backend, ThreadedStore(store), SystemClock())
        controller.events.start_saving(store)
        super().__init__(controller)
