"""Imports, on the grid and in the kernel, that the first deploy would otherwise wait for."""

import contextlib
import os
import re
import sys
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


class ClientPreloader:
    """Once a grid is connected, imports MLflow while the kernel is idle. Its methods are IPython event callbacks."""

    def __init__(self) -> None:
        self._thread: threading.Thread | None = None

    def start_imports(self, _result: object = None) -> None:
        connection = sys.modules.get("cortexgrid_nb.client.connection")
        if self._thread is None and connection and (grid := connection.find_last_grid()):
            self._thread = threading.Thread(target=connection.prepare_first_deploy, args=(grid.mlflow_uri,))
            self._thread.start()

    def wait_for_imports(self, _info: object = None) -> None:
        """A cell's own imports could otherwise see a partly initialized module."""
        if self._thread:
            self._thread.join()


def _request_preload(grid: Any, modules: list[str], environment: dict[str, str] | None) -> None:
    with contextlib.suppress(CortexGridError):  # a deploy imports them anyway, and reports what is wrong
        grid.controller.preload_modules(modules, environment)
