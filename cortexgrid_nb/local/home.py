"""The local grid's private directory, and the record in it of the current run."""

import fcntl
import os
import shlex
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from pydantic import TypeAdapter

from cortexgrid_nb.errors import Conflict
from cortexgrid_nb.local.layout import NodeSpec
from cortexgrid_nb.store.backend import open_atomic_file

LOOPBACK_IP = "127.0.0.1"
LOCK_RELEASE_TIMEOUT_S = 2
"""A killed supervisor can hold its lock for a moment."""


@dataclass(frozen=True)
class Head:
    """A cluster's head. Its nodes and clients rely on these ports."""

    host: str
    """The name or address that other machines use."""
    ip: str
    store: str
    ray_port: int
    dashboard_port: int
    mlflow_port: int

    @property
    def address(self) -> str:
        return f"{self.host}:{self.ray_port}"

    @property
    def listen_ip(self) -> str:
        return LOOPBACK_IP if self.ip == LOOPBACK_IP else "0.0.0.0"

    @property
    def mlflow_url(self) -> str:
        return f"http://{self.host}:{self.mlflow_port}"


@dataclass(frozen=True)
class Member:
    """A machine that has joined a cluster."""

    head_address: str
    ip: str
    store: str = field(default="", compare=False)
    serve_url: str = field(default="", compare=False)
    node_ids: tuple[str, ...] = field(default=(), compare=False)
    """With the two fields above, what `down` needs to drain the machine. They are set once it has joined."""


@dataclass(frozen=True)
class Run:
    """One run of the grid. It stays after `down`, so that the next has the same address and GPUs."""

    id: str
    nodes: tuple[NodeSpec, ...]
    port: int
    scratch: str
    """A short path, as Unix sockets need, for Ray's session and logs."""
    pid: int = 0
    started: float = 0
    ray_address: str = ""
    """Set once the grid is ready."""
    head: Head | None = None
    member: Member | None = None

    @property
    def is_local(self) -> bool:
        return not (self.head or self.member)

    @property
    def ip(self) -> str:
        role = self.head or self.member
        return role.ip if role else LOOPBACK_IP

    @property
    def ray_directory(self) -> str:
        return os.path.join(self.scratch, "ray")

    def describe_role(self) -> str:
        if self.head:
            return f"the head of the cluster at {self.head.address}"
        return f"a node of the cluster at {self.member.head_address}" if self.member else "a local grid"

    @property
    def serve_url(self) -> str:
        return self.member.serve_url if self.member else f"http://127.0.0.1:{self.port}"


_RUN = TypeAdapter(Run)


class Home:
    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        self.path = Path(path or os.environ.get("CORTEXGRID_HOME") or "~/.cortexgrid").expanduser().absolute()
        self.store = self.path / "store"
        self.cache = self.path / "cache"
        self.log = self.path / "grid.log"
        self.token = self.path / "ray-token"
        self.credential = self.path / "controller-credential"
        self.registry = self.path / "mlflow.db"
        self.mlflow_uri = f"sqlite:///{self.registry}"
        self._run = self.path / "run.json"
        self._owner = self.path / "owner"

    def get_head_home(self) -> "Home":
        """A cluster has its own registry and cache."""
        return Home(self.path / "head")

    def get_member_home(self) -> "Home":
        """The host's name separates machines that share a home directory."""
        return Home(self.path / "nodes" / socket.gethostname())

    def write_token(self, token: str) -> None:
        with open_atomic_file(self.token) as file:
            file.write(token.encode())

    def format_command(self, name: str) -> str:
        """The shell command that acts on this grid."""
        chosen = os.environ.get("CORTEXGRID_HOME")
        return (f"CORTEXGRID_HOME={shlex.quote(chosen)} " if chosen else "") + f"cortexgrid-nb {name}"

    @contextmanager
    def acquire_ownership(self) -> Iterator[IO[str]]:
        """Yield a locked file. The supervisor inherits it, so the lock is held until the grid stops.

        Process ids show only this host's grid. A file lock is also visible to other hosts that mount the directory.
        """
        with open(os.open(self._owner, os.O_RDWR | os.O_CREAT, 0o600), "r+") as file:
            deadline = time.monotonic() + LOCK_RELEASE_TIMEOUT_S
            while True:
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                except BlockingIOError:
                    if time.monotonic() > deadline:
                        raise Conflict(
                            f"The grid in {self.path} is running on host {file.read()!r}. Run "
                            f"`{self.format_command('down')}` there, or set CORTEXGRID_HOME to another directory."
                        ) from None
                    time.sleep(0.02)
            file.write(socket.gethostname())
            file.truncate()
            file.flush()
            yield file

    def find_remote_owner(self) -> str:
        """Return the name of the other host that runs this directory's grid now, or an empty string."""
        with suppress(OSError), self._owner.open() as file:
            if (hostname := file.read()) != socket.gethostname():
                try:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                except BlockingIOError:
                    return hostname
        return ""

    def read(self) -> Run | None:
        return _RUN.validate_json(self._run.read_bytes()) if self._run.exists() else None

    def write(self, run: Run | None) -> None:
        if run is None:
            self._run.unlink(missing_ok=True)
            return
        with open_atomic_file(self._run) as file:
            file.write(_RUN.dump_json(run, by_alias=True))
