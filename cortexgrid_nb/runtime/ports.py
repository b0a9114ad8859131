"""Listening sockets."""

from __future__ import annotations

import random
import resource
import socket

BACKLOG = 4096


def is_port_free(port: int) -> bool:
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind(("", port))
        except OSError:
            return False
    return True


def find_free_port(preferred: int = 0) -> int:
    """Return `preferred` if it is free. Any other is below the ephemeral range, so no connection takes it."""
    port = preferred
    while not (port and is_port_free(port)):
        port = random.SystemRandom().randrange(10_000, 20_000)
    return port


def create_listener(address: tuple[str, int] | str) -> socket.socket:
    """`address` is a host and a port, or the path of a Unix socket. Also raise the process's limit of open files."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    family = socket.AF_UNIX if isinstance(address, str) else socket.AF_INET6 if ":" in address[0] else socket.AF_INET
    return socket.create_server(address, family=family, backlog=BACKLOG)


def format_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
