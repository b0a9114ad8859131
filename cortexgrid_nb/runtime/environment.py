"""On a local grid, a replica has the environment variables of the kernel that deployed it."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Mapping
from typing import Any

PROCESS_VARIABLES = re.compile(
    r"RAY_.*|_?_RAY.*|JPY_.*|PYTHON.*|CORTEXGRID_(RUN|FORK_SOCKET|USER_ENVIRONMENT|SIMULATED_GPUS|NODE_CACHE|WORKER)"
    r"|CUDA_VISIBLE_DEVICES|SPT_NOENV|MPLBACKEND|PYTORCH_NVML_BASED_CUDA_CHECK|LD_.*|PWD|OLDPWD|SHLVL|_|PYTEST_CURRENT_TEST"
)
"""These describe one process or belong to Ray, and are never copied."""


def select_user_variables(environment: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in environment.items() if not PROCESS_VARIABLES.fullmatch(name)}


def set_mlflow_defaults(mlflow_uri: str) -> None:
    """Let a model's own `models:/` URIs resolve in the grid's MLflow, unless its environment names another."""
    present = os.environ.copy()  # `TrackedEnvironment` does not count a copy as a read
    defaults = {"MLFLOW_TRACKING_URI": mlflow_uri, "MLFLOW_DISABLE_TELEMETRY": "true"}
    os.environ.update({name: value for name, value in defaults.items() if value and name not in present})


class TrackedEnvironment:
    """Records which variables this process reads, since only a change to one of those can make its state stale."""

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
