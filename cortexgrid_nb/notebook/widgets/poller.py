"""One thread for each grid updates a kernel's panels. It queries only the controller, so no model resumes."""

import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from cortexgrid_nb.client.grid import Grid
from cortexgrid_nb.errors import CortexGridError
from cortexgrid_nb.protocol.schemas import GridView

RENDER_INTERVAL_S = 0.25
LONG_POLL_TIMEOUT_S = 2.0


@dataclass(frozen=True)
class Outage:
    age_s: float
    error: str


Listener = Callable[[GridView | None, Outage | None], None]

_lock = threading.Lock()
_listeners: dict[Grid, list[Listener]] = {}


def add_listener(grid: Grid, listener: Listener) -> None:
    with _lock:
        if grid not in _listeners:
            _listeners[grid] = []
            threading.Thread(target=_poll_grid, args=(grid,), name="cortexgrid-poller", daemon=True).start()
        if listener not in _listeners[grid]:
            _listeners[grid].append(listener)


def remove_listener(grid: Grid, listener: Listener) -> None:
    with _lock:
        if listener in _listeners.get(grid, ()):
            _listeners[grid].remove(listener)


def _poll_grid(grid: Grid) -> None:
    view, responded_at = None, time.monotonic()
    while True:
        try:
            view = grid.controller.get_view(
                after=view.revision if view else "", wait_s=LONG_POLL_TIMEOUT_S, timeout_s=LONG_POLL_TIMEOUT_S + 3
            )
            outage, responded_at = None, time.monotonic()
        except CortexGridError as error:
            grid.follow_restart()
            outage = Outage(time.monotonic() - responded_at, str(error))
        with _lock:
            listeners = _listeners[grid].copy()
            if not listeners:
                del _listeners[grid]
                return
        for listener in listeners:
            try:
                listener(view, outage)
            except Exception:
                logging.getLogger(__name__).exception("a panel could not be rendered")
        time.sleep(1 if outage else RENDER_INTERVAL_S)
