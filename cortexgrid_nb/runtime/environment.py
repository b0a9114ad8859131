"""On a local grid, a release has the environment variables of the kernel that deployed it."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import re
from collections.abc import Mapping
from typing import Any

PROCESS_VARIABLES = re.compile(
    r"RAY_.*|_?_RAY.*|JPY_.*|PYTHON.*|CORTEXGRID_(RUN|FORK_SOCKET|USER_ENVIRONMENT|SIMULATED_GPUS|NODE_CACHE|WORKER|REPLICA)"
    r"|CUDA_VISIBLE_DEVICES|SPT_NOENV|MPLBACKEND|PYTORCH_NVML_BASED_CUDA_CHECK|LD_.*|PWD|OLDPWD|SHLVL|_|PYTEST_CURRENT_TEST"
)
"""These describe one process or belong to Ray, and are never copied."""
IMPORT_VARIABLES = re.compile(
    "KMP_DUPLICATE_LIB_OK|KMP_INIT_AT_FORK|TORCHINDUCTOR_CACHE_DIR|ARROW_DEFAULT_MEMORY_POOL|_RJEM_MALLOC_CONF"
)
"""Libraries set these when they are imported, which is no reason for a new instance."""


def select_user_variables(environment: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in environment.items() if not PROCESS_VARIABLES.fullmatch(name)}


def replace_user_variables(variables: Mapping[str, str]) -> None:
    for name in select_user_variables(os.environ).keys() - variables.keys():
        del os.environ[name]
    os.environ.update(variables)


def hash_variables(variables: Mapping[str, str]) -> str:
    entries = sorted((name, value) for name, value in variables.items() if not IMPORT_VARIABLES.fullmatch(name))
    return hashlib.sha256(json.dumps(entries).encode()).hexdigest()[:32]


def set_mlflow_defaults(mlflow_uri: str) -> None:
    """Let a model's own `models:/` URIs resolve in the grid's MLflow, unless its environment names another."""
    defaults = {"MLFLOW_TRACKING_URI": mlflow_uri, "MLFLOW_DISABLE_TELEMETRY": "true"}
    os.environ.update({name: value for name, value in defaults.items() if value and name not in os.environ})


class TrackedEnvironment:
    """Records which variables the fork server's imports read, since a change to one of those makes it stale."""

    def __init__(self) -> None:
        self._read_names = read_names = set[str]()
        self._applied = select_user_variables(os.environ)
        base: Any = type(os.environ)

        class Environ(base):  # type: ignore[misc]
            def __getitem__(self, name: str) -> Any:
                read_names.add(name)
                return base.__getitem__(self, name)

            def items(self) -> Any:
                """A copy, as for a subprocess, does not count as a read of every variable."""
                return {name: base.__getitem__(self, name) for name in self}.items()

            def copy(self) -> dict[str, str]:
                return dict(self.items())

        os.environ.__class__ = Environ

    def apply_variables(self, environment: Mapping[str, str]) -> list[str]:
        """Apply what differs from the last call. Return the changed names that had been read."""
        changed = [
            name for name in {**self._applied, **environment} if self._applied.get(name) != environment.get(name)
        ]
        for name in changed:
            if name in environment:
                os.environ[name] = environment[name]
            else:
                with contextlib.suppress(KeyError):  # `pop` would count as a read
                    del os.environ[name]
        self._applied = dict(environment)
        return sorted(self._read_names.intersection(changed))
