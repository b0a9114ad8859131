"""Makes this machine the head of a lab's cluster, or one of its nodes."""

import contextlib
import ipaddress
import os
import secrets
import socket
from collections.abc import Callable
from dataclasses import replace
from urllib.parse import urlsplit

from cortexgrid_nb.errors import Conflict, InvalidRequest, ServiceError
from cortexgrid_nb.local import control
from cortexgrid_nb.local.home import Head, Home, Member, Run
from cortexgrid_nb.local.layout import Simulate
from cortexgrid_nb.local.mlflow_server import create_mlflow_credentials
from cortexgrid_nb.runtime.ports import find_free_port, is_port_free
from cortexgrid_nb.store.store import Store

TOKEN_VARIABLE = "RAY_AUTH_TOKEN"
RAY_PORT, DASHBOARD_PORT, SERVE_PORT, MLFLOW_PORT = 6379, 8265, 8000, 5000
CONNECT_TIMEOUT_S = 5
DOCUMENTATION_IP = "192.0.2.1"
"""No network uses it, so the route to it is the default route. Nothing is sent there."""


def start_head(
    store: str | None, host: str | None, simulate: Simulate | None, report_progress: Callable[[str], None]
) -> Run:
    """Without `store` or `host`, those of the previous run apply."""
    control.check_no_other_run(Home(), home := Home().get_head_home())
    if owner := home.find_remote_owner():
        raise Conflict(
            f"The head in {home.path} is running on host {owner!r}. Run `cortexgrid-nb head` there to print the "
            "`join` command, or set CORTEXGRID_HOME to another directory for a second cluster."
        )
    previous_run = home.read()
    previous = previous_run.head if previous_run else None
    if not (store := store or (previous.store if previous else None)):
        raise InvalidRequest("a new cluster needs --store: s3://BUCKET/PREFIX, or a directory that all machines share")
    store = Store(store).uri
    if os.path.isabs(store):  # other machines may lack a directory that precedes `..`
        store = os.path.normpath(store)
    if previous and store != previous.store:
        raise Conflict(
            f"The registry in {home.path} belongs to store={previous.store}, not {store}. "
            "Leave out --store, or set CORTEXGRID_HOME to another directory."
        )
    Store(store).check_access()
    host = host or (previous.host if previous else _find_source_ip(DOCUMENTATION_IP))
    if previous_run and previous:
        head, serve_port = replace(previous, host=host, ip=_resolve_own_ip(host)), previous_run.port
    else:
        ray_port, dashboard_port, mlflow_port, serve_port = map(
            find_free_port, (RAY_PORT, DASHBOARD_PORT, MLFLOW_PORT, SERVE_PORT)
        )
        head = Head(host, _resolve_own_ip(host), store, ray_port, dashboard_port, mlflow_port)

    def prepare_run(run: Run) -> Run:
        for port in (serve_port, head.ray_port, head.dashboard_port, head.mlflow_port):
            if not is_port_free(port):
                raise Conflict(f"another program uses port {port}, which this cluster's nodes and clients expect")
        if not home.token.exists():  # MLflow's password derives from it
            home.write_token(secrets.token_hex(32))
        return replace(run, port=serve_port, head=head)

    run = control.start_run(home, simulate, "a cluster's head", report_progress, prepare_run)
    return _check_role(home, run, is_expected=run.head == head)


def join_cluster(address: str | None, simulate: Simulate | None, report_progress: Callable[[str], None]) -> Run:
    """Without `address` or a token, those of the previous run apply."""
    control.check_no_other_run(Home(), home := Home().get_member_home())
    previous_run = home.read()
    previous = previous_run.member if previous_run else None
    if not (address := address or (previous.head_address if previous else None)):
        raise InvalidRequest("give the ADDRESS that `cortexgrid-nb head` prints, such as 10.0.0.5:6379")
    host, port = _parse_address(address)
    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    if not token and not home.token.exists():
        raise InvalidRequest(f"set {TOKEN_VARIABLE}, as in the command that `cortexgrid-nb head` prints")
    if error := find_connection_error(f"{host}:{port}"):
        raise ServiceError(f"the head at {host}:{port} did not respond: {error}")
    if _is_http_server(host, port):
        raise InvalidRequest(
            f"{host}:{port} is an HTTP server, not Ray's head. "
            f"Give the ADDRESS that `cortexgrid-nb head` prints; its port is {RAY_PORT} by default."
        )
    member = Member(f"{host}:{port}", _find_source_ip(host))

    def prepare_run(run: Run) -> Run:
        if token:
            home.write_token(token)
        return replace(run, member=member)

    previous_token = home.token.read_text() if previous else ""
    try:
        run = control.start_run(home, simulate, f"a node of {member.head_address}", report_progress, prepare_run)
    except BaseException:
        if previous_token:
            home.write_token(previous_token)
        raise
    return _check_role(home, run, is_expected=run.member == member)


def create_client_variables(home: Home, run: Run, head: Head) -> dict[str, str]:
    """What a kernel needs, besides the store's credentials."""
    return {
        "CORTEXGRID_RAY_URL": f"http://{head.host}:{head.dashboard_port}",
        "CORTEXGRID_SERVE_URL": f"http://{head.host}:{run.port}",
        "CORTEXGRID_MLFLOW_URI": head.mlflow_url,
        "CORTEXGRID_STORE": head.store,
        TOKEN_VARIABLE: home.token.read_text(),
    } | create_mlflow_credentials(home)


def find_connection_error(address: str) -> str:
    try:
        socket.create_connection(_parse_address(address), CONNECT_TIMEOUT_S).close()
    except OSError as error:
        return error.strerror or str(error)
    return ""


def _is_http_server(host: str, port: int) -> bool:
    """Ray's head speaks only HTTP/2. Its client would retry the dashboard's, Serve's or MLflow's port for minutes."""
    with contextlib.suppress(OSError), socket.create_connection((host, port), CONNECT_TIMEOUT_S) as connection:
        connection.sendall(b"HEAD / HTTP/1.0\r\n\r\n")
        return connection.recv(64).startswith(b"HTTP/1")
    return False


def _check_role(home: Home, run: Run, *, is_expected: bool) -> Run:
    if not is_expected:
        raise Conflict(f"This machine is already {run.describe_role()}; first run `{home.format_command('down')}`.")
    return run


def _parse_address(address: str) -> tuple[str, int]:
    try:
        parts = urlsplit(address.strip() if "//" in address else f"//{address.strip()}")
        if parts.hostname:
            return parts.hostname, parts.port or RAY_PORT
    except ValueError:
        pass
    raise InvalidRequest(f"ADDRESS must be HOST or HOST:PORT, not {address!r}")


def _find_source_ip(destination: str) -> str:
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        try:
            probe.connect((destination, RAY_PORT))
        except OSError:
            raise InvalidRequest("this machine has no default route; give its address with --host") from None
        return str(probe.getsockname()[0])


def _resolve_own_ip(host: str) -> str:
    try:
        ip = socket.gethostbyname(host)
        with socket.socket() as probe:
            probe.bind((ip, 0))
    except (OSError, UnicodeError):
        raise InvalidRequest(f"{host!r} is not an IPv4 address or name of this machine; give one with --host") from None
    address = ipaddress.ip_address(ip)
    if address.is_unspecified or (address.is_loopback and host not in ("localhost", "127.0.0.1")):
        raise InvalidRequest(f"--host {host} means {ip}, which other machines cannot reach; give this machine's IP")
    return ip
