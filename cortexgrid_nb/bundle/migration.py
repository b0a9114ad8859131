"""Maps the names of this package in stored bundles to the current module layout.

A pickle names a class or function by its defining module, and format 1 bundles name modules that have since moved.
"""

from __future__ import annotations

import sys

PACKAGE = "cortexgrid_nb"
MOVED_MODULES = {f"{PACKAGE}.pyfunc": f"{PACKAGE}.servers.pyfunc"}


def migrate_module_name(module: str, name: str) -> str:
    """Return the module to import `name` from. A public name is always an attribute of the package itself."""
    if module.startswith(f"{PACKAGE}.") and name in sys.modules[PACKAGE].__all__:
        return PACKAGE
    return MOVED_MODULES.get(module, module)


def is_stale_import(module: str) -> bool:
    """Return whether an entry of `Unit.imports` must be skipped.

    Format 1 listed every module of this package whose name matched an attribute in the code, as in `self.store`.
    The unpickler imports the modules that a unit really needs.
    """
    return module.startswith(f"{PACKAGE}.") and module != f"{PACKAGE}.api"
