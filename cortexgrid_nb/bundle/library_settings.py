"""Process-wide settings of libraries that change results: captured in the notebook, applied in a replica."""

from __future__ import annotations

import contextlib
import importlib.util
import logging
import sys
from collections.abc import Collection
from typing import Any

LibrarySettings = dict[str, dict[str, Any]]
"""By library, the settings that differ from its defaults. Values are JSON scalars."""

SCALAR_TYPES = (type(None), bool, int, float, str)
TORCH_DEFAULTS: dict[str, Any] = {
    "default_dtype": "float32",
    "grad_enabled": True,
    "float32_matmul_precision": "highest",
}
NUMPY_ERROR_DEFAULTS = {"divide": "warn", "over": "warn", "under": "ignore", "invalid": "warn"}


def capture_settings(modules: Collection[str] = ()) -> LibrarySettings:
    """Return the current thread's settings for each library that is already imported.

    A model may use a library that it never names, for example through a pickle among its weights. So `modules`,
    the top-level modules that it imports, only decides whether pandas' display options are included.
    """
    settings: LibrarySettings = {}
    if sklearn := sys.modules.get("sklearn"):
        settings["sklearn"] = _subtract_defaults(sklearn.get_config(), sklearn._config._global_config)
    if torch := sys.modules.get("torch"):
        values = {
            "default_dtype": str(torch.get_default_dtype()).removeprefix("torch."),
            "grad_enabled": torch.is_grad_enabled(),
            "float32_matmul_precision": "highest",
        }
        with contextlib.suppress(RuntimeError):  # raised once the precision is set per backend
            values["float32_matmul_precision"] = torch.get_float32_matmul_precision()
        settings["torch"] = _subtract_defaults(values, TORCH_DEFAULTS)
    if numpy := sys.modules.get("numpy"):
        settings["numpy"] = _subtract_defaults(numpy.geterr(), NUMPY_ERROR_DEFAULTS)
    if pandas := sys.modules.get("pandas"):
        config = pandas._config.config
        defaults = {
            name: option.defval
            for name, option in config._registered_options.items()
            if name not in config._deprecated_options
            and not name.startswith(("plotting.", "styler."))
            and ("pandas" in modules or not name.startswith("display."))
        }
        settings["pandas"] = _subtract_defaults({name: pandas.get_option(name) for name in defaults}, defaults)
    return {library: values for library, values in settings.items() if values}


def capture_log_levels(names: Collection[str]) -> LibrarySettings:
    """Return the level of the root logger, and of each logger whose top-level or full name is in `names`."""
    levels = {"": logging.root.level} if logging.root.level != logging.WARNING else {}
    for name, logger in sorted(logging.root.manager.loggerDict.copy().items()):
        if isinstance(logger, logging.Logger) and logger.level and (name in names or name.partition(".")[0] in names):
            levels[name] = logger.level
    return {"logging": levels} if levels else {}


def apply_settings(settings: LibrarySettings) -> None:
    """Apply `settings` to the process and the current thread. Those of a library that is not installed are skipped."""
    for library, values in settings.items():
        if importlib.util.find_spec(library) is None:
            continue
        module = importlib.import_module(library)
        match library:
            case "logging":
                for name, level in values.items():
                    logging.getLogger(name).setLevel(level)
            case "sklearn":
                module.set_config(**{name: value for name, value in values.items() if name in module.get_config()})
            case "torch":
                values = TORCH_DEFAULTS | values
                module.set_default_dtype(getattr(module, values["default_dtype"]))
                module.set_grad_enabled(values["grad_enabled"])
                module.set_float32_matmul_precision(values["float32_matmul_precision"])
            case "numpy":
                module.seterr(**values)
            case "pandas":
                for name, value in values.items():
                    with contextlib.suppress(module.errors.OptionError):  # the node has another version
                        module.set_option(name, value)


def select_thread_settings(settings: LibrarySettings) -> LibrarySettings:
    """Return the part of `settings` that libraries keep per thread, and that each thread must therefore apply."""
    return {library: values for library, values in settings.items() if library in ("sklearn", "torch", "numpy")}


def _subtract_defaults(values: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if type(value) in SCALAR_TYPES and value != defaults[name]}
