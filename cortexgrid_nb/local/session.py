"""One lifetime of Ray on this machine: starts the nodes and the grid's services, and returns when Ray has died."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from cortexgrid_nb.errors import CortexGridError
from cortexgrid_nb.local.cluster import find_connection_error
from cortexgrid_nb.local.home import Home, Run
from cortexgrid_nb.local.mlflow_server import start_mlflow_server
from cortexgrid_nb.local.ray_nodes import start_nodes
from cortexgrid_nb.placement.selectors import ON_HEAD
from cortexgrid_nb.runtime.messages import Settings
from cortexgrid_nb.runtime.node import fork_server
from cortexgrid_nb.store.backend import open_atomic_file
from cortexgrid_nb.store.documents import CREDENTIAL_KEY
from cortexgrid_nb.store.store import Store

type StartProcess = Callable[[], subprocess.Popen[bytes]]


def run_session(home: Home, run: Run, create_registry: StartProcess) -> None:
    listener = socket.create_server(os.environ[fork_server.SOCKET_VARIABLE], family=socket.AF_UNIX)
    services: dict[StartProcess, subprocess.Popen[bytes]] = {}

    def start_service(start: StartProcess) -> subprocess.Popen[bytes]:
        services[start] = start()
        return services[start]

    start_service(lambda: fork_server.start_server(listener))
    # Creating the database takes seconds, and two kernels that did it at once would both fail.
    registry_creation = None if run.member or home.registry.exists() else create_registry()

    import ray

    try:
        address, nodes = start_nodes(run)
    except ray.exceptions.AuthenticationError:
        sys.exit("The head refused the token. Set RAY_AUTH_TOKEN as `cortexgrid-nb head` prints it.")
    ray.init(address=address, log_to_driver=False, _node_ip_address=run.ip, _temp_dir=run.ray_directory)
    if run.member:
        settings = _check_membership()
        serve_url, node_ids = f"http://{settings.head_ip}:{settings.port}", tuple(node.node_id for node in nodes)
        run = replace(run, member=replace(run.member, store=settings.store, serve_url=serve_url, node_ids=node_ids))
        ray.shutdown()
    else:
        _launch_control_plane(home, run)
    if role := run.head or run.member:
        _copy_credential(home, role.store)
    if registry_creation and registry_creation.wait():
        raise SystemExit("MLflow's database could not be created")
    if head := run.head:
        mlflow_server = start_service(lambda: start_mlflow_server(home, head))
        _wait_until_listening(mlflow_server, f"{head.ip}:{head.mlflow_port}")
    home.write(replace(run, ray_address=address))
    # The local grid outlives any node but its head. A cluster's machine restarts, so that it offers every GPU.
    essential_nodes = nodes[:1] if run.is_local else nodes
    while all(node.remaining_processes_alive() for node in essential_nodes) and Path(run.scratch).exists():
        time.sleep(1)
        for start, process in services.items():
            if process.poll() is not None:
                start_service(start)


def _launch_control_plane(home: Home, run: Run) -> None:
    """A task does it, since a worker is forked with Ray Serve already imported."""
    import ray

    store, host = (run.head.store, run.head.listen_ip) if run.head else (str(home.store), run.ip)
    settings = Settings(store, str(home.cache), run.scratch, host, run.port, run.ip, local=run.is_local)

    def launch() -> None:
        from cortexgrid_nb.runtime.actors.launch import launch_control_plane

        launch_control_plane(settings)

    ray.get(ray.remote(max_calls=1, **ON_HEAD)(launch).remote())


def _check_membership() -> Settings:
    from cortexgrid_nb.protocol.schemas import PROTOCOL
    from cortexgrid_nb.runtime.actors.launch import describe_controller, read_settings, wait_for_controller

    _, protocol, _ = describe_controller(wait_for_controller())
    if protocol != PROTOCOL or (settings := read_settings()) is None:
        sys.exit("The head runs another release of cortexgrid-nb. Install the same one on every machine.")
    return settings


def _copy_credential(home: Home, store: str) -> None:
    """With the copy, `down` drains without the store's credentials. A machine that lacks them could load no model."""
    ray_environment = dict(os.environ)
    fork_server.restore_user_environment()  # the store's credentials may be under the user's HOME
    try:
        credential = Store(store).read(CREDENTIAL_KEY, str)
    except CortexGridError as error:
        sys.exit(f"This machine cannot read store={store}: {error}. Set its credentials, or mount its directory.")
    os.environ.update(ray_environment)
    with open_atomic_file(home.credential, 0o600) as file:
        file.write(credential.encode())


def _wait_until_listening(process: subprocess.Popen[bytes], address: str) -> None:
    while find_connection_error(address):
        if process.poll() is not None:
            sys.exit("MLflow's server did not start")
        time.sleep(0.05)
