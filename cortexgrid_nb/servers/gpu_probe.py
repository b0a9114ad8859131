"""The model that `cortexgrid-nb doctor --gpu` deploys. It needs no framework."""

from __future__ import annotations

import os
import subprocess
import sys

from cortexgrid_nb.runtime.gpu_driver import create_driver

PROBE_MIB = 256


class GPUProbe:
    """Holds random bytes on its GPU: in its own process, or with `child=true` in a child."""

    def __init__(self, config: dict[str, str]) -> None:
        self._child = None
        if config.get("child") == "true":
            command = [sys.executable, "-P", "-m", __name__]
            environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
            self._child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)
            self.compare_memory()
        else:
            self._is_intact = create_driver().allocate_test_memory(PROBE_MIB)

    def get_pid(self) -> int:
        return os.getpid()

    def compare_memory(self) -> bool:
        """Return whether the GPU still holds the bytes."""
        if not (self._child and self._child.stdin and self._child.stdout):
            return self._is_intact()
        self._child.stdin.write(b"\n")
        self._child.stdin.flush()
        if not (response := self._child.stdout.readline()):
            raise RuntimeError(f"the child process exited with {self._child.wait()}")
        return response == b"True\n"


if __name__ == "__main__":
    is_intact = create_driver().allocate_test_memory(PROBE_MIB)
    for _ in sys.stdin:
        print(is_intact(), flush=True)
