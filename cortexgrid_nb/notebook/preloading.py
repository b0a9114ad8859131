"""Makes the grid import a large library while the notebook does, so that the first deploy does not wait for it."""

import contextlib
import os
import re
import threading
from typing import Any

from cortexgrid_nb.errors import CortexGridError
from cortexgrid_nb.runtime.node.fork_server import LARGE_LIBRARIES

IMPORT_STATEMENT = re.compile(r"(?:^|;)[ \t]*(?:from[ \t]+(\w+)[\w.]*[ \t]+import|import[ \t]+([\w., \t]+))", re.M)


def find_large_libraries(cell: str) -> set[str]:
    """Return top-level packages only: a submodule, such as `torch.utils.tensorboard`, may not be fork-safe."""
    statements = (package or modules for package, modules in IMPORT_STATEMENT.findall(cell))
    packages = {re.split(r"\W", module.strip())[0] for statement in statements for module in statement.split(",")}
    return packages.intersection(LARGE_LIBRARIES)


class ImportPreloader:
    """Its methods are IPython event callbacks. It starts no grid, and never waits for one."""

    def __init__(self, earlier_cells: list[str]) -> None:
        self._libraries = find_large_libraries("\n".join(earlier_cells))
        self._sent: set[str] = set()

    def read_cell(self, info: Any) -> None:
        self._libraries |= find_large_libraries(cell := info.raw_cell or "")
        if "env" not in cell:  # a variable that the cell sets, with `os.environ` or `%env`, must apply to the import
            self.send_libraries()

    def send_libraries(self, _result: object = None) -> None:
        if self._libraries == self._sent:
            return
        from cortexgrid_nb.client.connection import find_last_grid, find_local_grid
        from cortexgrid_nb.runtime.environment import select_user_variables

        with contextlib.suppress(CortexGridError, OSError):
            if grid := find_last_grid() or find_local_grid():
                self._sent = set(self._libraries)
                environment = select_user_variables(os.environ) if grid.is_local else None
                threading.Thread(
                    target=_request_preload, args=(grid, sorted(self._sent), environment), daemon=True
                ).start()


def _request_preload(grid: Any, modules: list[str], environment: dict[str, str] | None) -> None:
    with contextlib.suppress(CortexGridError):  # a deploy imports them anyway, and reports what is wrong
        grid.controller.preload_modules(modules, environment)
