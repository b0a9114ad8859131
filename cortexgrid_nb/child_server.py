"""An HTTP server that a served class runs as a child process."""

from __future__ import annotations

import atexit
import contextlib
import http.client
import ipaddress
import os
import shlex
import signal
import socket
import subprocess
import threading
import time
from collections import deque
from collections.abc import Mapping, Sequence
from urllib.parse import quote

import psutil
from starlette.responses import JSONResponse
from starlette.types import Receive, Scope, Send

from cortexgrid_nb.errors import InvalidRequest
from cortexgrid_nb.relay import Relay, RelayFailed
from cortexgrid_nb.replica_context import get_replica_context

DEFAULT_HEALTH_PATH = "/health"
HEALTH_POLL_INTERVAL_S = 0.02
WRONG_PATH_TIMEOUT_S = 5
"""A server that says for this long that it has no such route is not still loading."""
STOP_TIMEOUT_S = 10
QUOTED_LINE_COUNT = 8
NO_RESPONSE = 999
"""Worse than any status."""


def split_command(command: str | Sequence[object]) -> list[str]:
    """No shell runs it, so a value that replaces a placeholder stays one argument."""
    try:
        words = shlex.split(command) if isinstance(command, str) else list(map(str, command))
    except ValueError as error:
        raise InvalidRequest(f"cannot split command={command!r}: {error}") from None
    if not any("{port}" in word for word in words):
        raise InvalidRequest(f"command={command!r} must contain {{port}}, which the grid replaces by a free port")
    return words


class ChildServer:
    """It is also an ASGI application that relays each request to the server, without the caller's key."""

    def __init__(self, command: str | Sequence[object], variables: Mapping[str, str]) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port: int = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        arguments = [word.replace("{port}", str(self.port)) for word in split_command(command)]
        self._name, self._is_stopping = os.path.basename(arguments[0]), False
        self._relay, self._last_lines = Relay(f"127.0.0.1:{self.port}"), deque[str](maxlen=QUOTED_LINE_COUNT)
        try:
            self.process = subprocess.Popen(
                arguments,
                env={"PYTHONUNBUFFERED": "1", **os.environ, **variables},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                errors="replace",
            )
        except FileNotFoundError:
            message = f"{arguments[0]!r} is not on PATH on {socket.gethostname()}; install it there, or add --pip"
            raise FileNotFoundError(message) from None
        self._printer = threading.Thread(target=self._print_output, name=f"{self._name} output", daemon=True)
        self._printer.start()

    def wait_until_healthy(self, health_path: str | None, timeout: float) -> None:
        """Stop the server if it fails. Otherwise, from now on, the replica and the server end together."""
        deadline, wrong_path_deadline = time.monotonic() + timeout, time.monotonic() + WRONG_PATH_TIMEOUT_S
        try:
            while (status := self._get_status(health_path or DEFAULT_HEALTH_PATH)) >= (400 if health_path else 500):
                if self.process.poll() is not None:
                    self._printer.join(1)
                    raise RuntimeError("\n".join([*self._last_lines, f"{self._describe_exit()} before it was ready"]))
                if health_path and status in (404, 405) and time.monotonic() > wrong_path_deadline:
                    raise RuntimeError(f"{self._name} responds to health_path={health_path!r} with {status}")
                if status not in (404, 405):
                    wrong_path_deadline = time.monotonic() + WRONG_PATH_TIMEOUT_S
                if time.monotonic() > deadline:
                    cause = "accepts no connection" if status == NO_RESPONSE else f"responds with {status}"
                    raise TimeoutError(f"after timeout={timeout:g} s, {self._name} {cause} on port {self.port}")
                time.sleep(HEALTH_POLL_INTERVAL_S)
            self._check_loopback()
        except BaseException:
            self.stop()
            raise
        if context := get_replica_context():
            context.add_hook("on_stop", self.stop)
            threading.Thread(target=self._report_exit, name=f"{self._name} exit", daemon=True).start()
        else:
            atexit.register(self.stop)

    def stop(self) -> None:
        """Send SIGTERM, and SIGKILL if the server has not exited in time."""
        self._is_stopping = True
        self.process.terminate()
        try:
            self.process.wait(STOP_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            self.process.kill()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"].removeprefix(scope.get("root_path", "")) or "/"
        headers = [header for header in scope["headers"] if header[0] not in (b"authorization", b"host")]
        try:
            await self._relay.relay_request(dict(scope, raw_path=quote(path).encode(), headers=headers), receive, send)
        except RelayFailed as error:
            document = {"error": {"message": f"{self._name} did not respond, and the call may have run: {error}"}}
            await JSONResponse(document, 502, {"x-should-retry": "false"})(scope, receive, send)

    def _get_status(self, path: str) -> int:
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=5)
        with contextlib.suppress(OSError, http.client.HTTPException), contextlib.closing(connection):
            connection.request("GET", f"/{path.lstrip('/')}")
            return connection.getresponse().status
        return NO_RESPONSE

    def _check_loopback(self) -> None:
        for connection in psutil.net_connections("tcp"):
            address = connection.laddr if connection.status == psutil.CONN_LISTEN else None
            if address and address.port == self.port and not ipaddress.ip_address(address.ip).is_loopback:
                raise RuntimeError(
                    f"{self._name} listens on {address.ip}, where it could be called without a key; "
                    "make it listen on 127.0.0.1, as with `--host 127.0.0.1`"
                )

    def _print_output(self) -> None:
        for line in self.process.stdout or ():
            self._last_lines.append(line.rstrip())
            print(line, end="")

    def _describe_exit(self) -> str:
        code = self.process.returncode
        return f"{self._name} " + (f"was ended by {signal.Signals(-code).name}" if code < 0 else f"exited with {code}")

    def _report_exit(self) -> None:
        self.process.wait()
        if not self._is_stopping and (context := get_replica_context()):
            context.report_fault(f"its child process {self._describe_exit()}")
