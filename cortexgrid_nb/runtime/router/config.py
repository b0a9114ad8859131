"""HAProxy's configuration."""

from __future__ import annotations

import json
import resource
from collections.abc import Mapping, Sequence
from pathlib import Path

from cortexgrid_nb.protocol import openai
from cortexgrid_nb.protocol.schemas import ERROR_KEY
from cortexgrid_nb.runtime.http_error import ESCAPED_TOO_EARLY, MAX_REPLAYED_BYTES, TOO_EARLY, ReplicaLost
from cortexgrid_nb.runtime.messages import QUEUED_HEADER, Settings
from cortexgrid_nb.store.keys import LIMITED_KEY_PREFIX

BACKEND_COUNT = 1000
"""HAProxy cannot add a backend while it runs, so this many models can run at once."""
MAX_CONNECTIONS = 20_000
MAX_HEADER_BYTES = 16 * 1024
SERVER_OPTIONS = "pool-max-conn -1"
"""Without it, a server that is added at run time reuses no connection."""
TEMPLATE = """
global
  nbthread 1
  maxconn {total_limit}
  tune.bufsize {buffer_bytes}
  stats socket unix@{admin_socket} level admin mode 600
defaults
  mode http
  option abortonclose
  http-reuse always
  balance leastconn
  option redispatch 1
  retry-on conn-failure {too_early}
  retries 200
  timeout connect 300ms
  timeout http-request 60s
  timeout http-keep-alive 300s
  timeout client 24d
  timeout server 24d
  timeout tunnel 24d
  errorfile 502 {directory}/502.http
  errorfile 503 {directory}/503.http
frontend public
  bind fd@{listener}
  tcp-request connection reject if {{ fe_conn gt {reject_limit} }}
  http-request return status 503 errorfile {directory}/overloaded.http if {{ fe_conn gt {connection_limit} }}
  http-request del-header {queued_header}
  http-response return status 503 errorfile {directory}/not_started.http if {{ status {too_early} }}
  http-response set-status {too_early} if {{ status {escaped_too_early} }}
  use_backend gateway if {{ req.fhdr(prefer) -i -m sub respond-async }}
  use_backend gateway if {{ req.fhdr(authorization) -m sub {limited_key_prefix} }}
  http-request wait-for-body time 60s if {{ req.hdr_val(content-length) -m int 1:{replayed_bytes} }}
  use_backend %[path,word(1,/,4),map_str({directory}/routes.map,gateway)]
frontend internal
  bind unix@{internal_socket}
  http-request wait-for-body time 60s if {{ req.hdr_val(content-length) -m int 1:{replayed_bytes} }}
  use_backend %[path,word(1,/,4),map_str({directory}/routes.map,gateway)]
backend gateway
  server gateway unix@{gateway_socket}
"""


def get_connection_limit() -> int:
    """A connection takes up to two descriptors, and two more while the gateway relays its request."""
    return min(MAX_CONNECTIONS, resource.getrlimit(resource.RLIMIT_NOFILE)[1] * 3 // 10)


def write_config(
    settings: Settings, listener: int, backends: Mapping[str, str], servers: Mapping[str, Sequence[str]]
) -> Path:
    """`backends` has the backend of each route, and `servers` the `server` lines of each backend."""
    directory, limit = Path(settings.directory), get_connection_limit()
    not_run = "the call did not run; send it again"
    responses = {
        "502": _format_response(502, ReplicaLost().error["message"], "x-should-retry: false"),
        "503": _format_response(503, f"neither a replica nor the gateway accepted a connection, and {not_run}"),
        "overloaded": _format_response(503, f"the grid already has {limit} open connections, and {not_run}"),
        "not_started": _format_response(503, f"the replica is being replaced, and {not_run}", "retry-after: 0"),
    }
    for name, response in responses.items():
        (directory / f"{name}.http").write_text(response)
    (directory / "routes.map").write_text("".join(f"{route} {backend}\n" for route, backend in backends.items()))
    lines = [
        TEMPLATE.format(
            directory=directory,
            listener=listener,
            admin_socket=settings.admin_socket,
            internal_socket=settings.internal_socket,
            gateway_socket=settings.gateway_socket,
            buffer_bytes=MAX_REPLAYED_BYTES + MAX_HEADER_BYTES,
            replayed_bytes=MAX_REPLAYED_BYTES,
            connection_limit=limit,
            reject_limit=limit + limit // 10,
            total_limit=limit * 8 // 5,
            limited_key_prefix=LIMITED_KEY_PREFIX,
            queued_header=QUEUED_HEADER.decode(),
            too_early=TOO_EARLY,
            escaped_too_early=ESCAPED_TOO_EARLY,
        )
    ]
    for backend in list_backend_names():
        lines += [f"backend {backend}", f"  server gateway unix@{settings.gateway_socket} backup"]
        lines += servers.get(backend, ())
    (path := directory / "haproxy.cfg").write_text("\n".join([*lines, ""]))
    return path


def list_backend_names() -> list[str]:
    return [f"b{index}" for index in range(BACKEND_COUNT)]


def _format_response(status: int, message: str, header: str = "retry-after: 1") -> str:
    body = json.dumps({ERROR_KEY: {"message": message}, "error": openai.describe_error(status, {"message": message})})
    headers = ["content-type: application/json", f"content-length: {len(body)}", "connection: close", header]
    return "\r\n".join([f"HTTP/1.1 {status} Error", *headers, "", body])
