"""Which of HAProxy's backends and servers each model and replica has, and the commands that change them."""

from __future__ import annotations

from dataclasses import dataclass

from cortexgrid_nb.runtime.messages import Routes
from cortexgrid_nb.runtime.router.config import SERVER_OPTIONS, list_backend_names


@dataclass
class Server:
    """A server is never deleted, since a request that is being retried refers to it. An unused one is reused."""

    backend: str
    name: str
    replica_id: str
    address: str
    is_enabled: bool = True
    has_requests: bool = True
    """False once it is disabled, and its last request has ended."""

    @property
    def full_name(self) -> str:
        return f"{self.backend}/{self.name}"


class RouteTable:
    def __init__(self) -> None:
        self.backends: dict[str, str] = {}
        """By a route without its leading slash."""
        self._servers: dict[str, list[Server]] = {}
        self._free_backends = list_backend_names()[::-1]

    def list_servers(self) -> list[Server]:
        return [server for servers in self._servers.values() for server in servers]

    def format_server_lines(self) -> dict[str, list[str]]:
        return {
            backend: [f"  server {s.name} {s.address} {'enabled' if s.is_enabled else 'disabled'}" for s in servers]
            for backend, servers in self._servers.items()
        }

    def update_routes(self, routes: Routes, map_path: str) -> list[str]:
        """Return the commands. A replica is enabled before its predecessor is disabled."""
        commands: list[str] = []
        for route, addresses in routes.items():
            if backend := self.backends.get(key := route[1:]) or self._assign_backend(key, map_path, commands):
                for replica_id, address in addresses.items():
                    commands += self._enable_server(backend, replica_id, address)
        routed_ids = {replica_id for addresses in routes.values() for replica_id in addresses}
        for server in self.list_servers():
            if server.is_enabled and server.replica_id not in routed_ids:
                server.is_enabled = False
                commands.append(f"disable server {server.full_name}")
        return commands

    def _assign_backend(self, key: str, map_path: str, commands: list[str]) -> str | None:
        """Once every backend is assigned, take that of a model which is not running."""
        if self._free_backends:
            backend = self._free_backends.pop()
        elif unused := [k for k, b in self.backends.items() if not any(s.has_requests for s in self._servers[b])]:
            backend = self.backends.pop(unused[0])
            commands.append(f"del map {map_path} {unused[0]}")
        else:
            return None
        self.backends[key] = backend
        commands.append(f"add map {map_path} {key} {backend}")
        return backend

    def _enable_server(self, backend: str, replica_id: str, address: str) -> list[str]:
        servers, commands = self._servers.setdefault(backend, []), []
        server = next((server for server in servers if server.replica_id == replica_id), None)
        if server and server.is_enabled:
            return []
        if server is None and (server := next((server for server in servers if not server.has_requests), None)):
            host, _, port = address.rpartition(":")
            server.replica_id, server.address = replica_id, address
            commands.append(f"set server {server.full_name} addr {host.strip('[]')} port {port}")
        elif server is None:
            servers.append(server := Server(backend, f"s{len(servers)}", replica_id, address))
            commands.append(f"add server {server.full_name} {address} {SERVER_OPTIONS}")
        server.is_enabled = server.has_requests = True
        return [*commands, f"enable server {server.full_name}"]
