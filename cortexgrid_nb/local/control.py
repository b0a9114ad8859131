"""Starts, finds and stops a run: the local grid, or this machine's part of a cluster."""

import contextlib
import os
import secrets
import shutil
import site
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import psutil
from filelock import FileLock

from cortexgrid_nb.errors import Conflict, CortexGridError, ServiceError
from cortexgrid_nb.local.environment import create_ray_environment
from cortexgrid_nb.local.home import Home, Run
from cortexgrid_nb.local.layout import Simulate, describe_nodes, detect_nodes, parse_simulated_nodes
from cortexgrid_nb.local.mlflow_server import create_mlflow_credentials
from cortexgrid_nb.runtime.node.fork_server import NODE_CACHE_VARIABLE, SOCKET_VARIABLE
from cortexgrid_nb.runtime.ports import find_free_port
from cortexgrid_nb.store.cache import create_private_directory
from cortexgrid_nb.store.store import Store

if TYPE_CHECKING:
    from cortexgrid_nb.client.controller_client import ControllerClient

RUN_VARIABLE = "CORTEXGRID_RUN"
START_TIMEOUT_S = 180
RESPONSE_TIMEOUT_S = 60
SERVE_VARIABLES = {"RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "60000", "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.05"}
"""Serve sees no request, so it has no metrics to export. A replica's start waits for its control loop."""
EXPORT_HINT = "To use the cluster, export the variables that `cortexgrid-nb head` prints on its head"


def find_active_run(home: Home) -> Run | None:
    run = home.read()
    return run if run and run.ray_address and find_supervisor(run) else None


def find_cluster_home(home: Home) -> Home:
    """Return the directory of this machine's present or last part in a cluster."""
    head_home, member_home = home.get_head_home(), home.get_member_home()
    if _is_supervised(head_home):
        return head_home
    return member_home if member_home.read() or head_home.find_remote_owner() else head_home


def find_head_run(home: Home) -> Run | None:
    """Return the ready head's run: on this machine, or on one that shares `home` unless a local grid runs here."""
    head_home = home.get_head_home()
    if head_home.find_remote_owner() and not _is_supervised(home):
        return run if (run := head_home.read()) and run.ray_address else None
    return find_active_run(head_home)


def check_no_other_run(home: Home, own_home: Home) -> None:
    """Two runs on one machine would each plan with all of its GPUs."""
    for other in (home, home.get_head_home(), home.get_member_home()):
        if other.path != own_home.path and (run := other.read()) and find_supervisor(run):
            message, command = f"This machine is already {run.describe_role()}", home.format_command("down")
            if own_home.path != home.path:
                raise Conflict(f"{message}; first run `{command}`.")
            hint = EXPORT_HINT if run.member else "Once it is ready, `cg.connect()` without `simulate` uses it"
            raise Conflict(f"{message}. {hint}. A local grid can start only after `{command}`.")


def start_grid(
    home: Home,
    simulate: Simulate | None,
    report_progress: Callable[[str], None],
    while_starting: Callable[[], None] = lambda: None,
) -> Run:
    """Return the local grid's active run, starting one if there is none."""

    def prepare_run(run: Run) -> Run:
        check_no_other_run(home, home)
        home.write_token(secrets.token_hex(32))
        return run

    _wait_until_ready_or_stopped(home, report_progress)
    return start_run(home, simulate, "a local grid", report_progress, prepare_run, while_starting)


def start_run(
    home: Home,
    simulate: Simulate | None,
    title: str,
    report_progress: Callable[[str], None],
    prepare_run: Callable[[Run], Run],
    while_starting: Callable[[], None] = lambda: None,
) -> Run:
    """Return the active run, starting one if there is none. Without `simulate`, reuse the previous run's nodes."""
    nodes = None if simulate is None else parse_simulated_nodes(simulate) or detect_nodes()
    with FileLock(create_private_directory(home.path) / "lock", mode=0o600), contextlib.ExitStack() as stack:
        if run := find_active_run(home):
            if nodes is not None and nodes != run.nodes:
                raise Conflict(
                    f"{run.describe_role()} is running with {describe_nodes(run.nodes)}, not {describe_nodes(nodes)}; "
                    f"stop it first with `{home.format_command('down')}`, or leave out `simulate`"
                )
            return run
        previous_run = home.read()
        if previous_run and not home.find_remote_owner():
            _clean_up_run(previous_run)
        ownership_lock = stack.enter_context(home.acquire_ownership())
        if nodes is None:
            nodes = (
                previous_run.nodes
                if previous_run and previous_run.nodes and not previous_run.nodes[0].devices
                else detect_nodes()
            )
        run = prepare_run(Run(uuid.uuid4().hex, nodes, find_free_port(previous_run.port if previous_run else 0), ""))
        report_progress(f"Starting {title} with {describe_nodes(nodes)} ...")
        started_at = time.monotonic()
        run = replace(run, scratch=tempfile.mkdtemp(prefix="cg", dir="/tmp"))
        try:
            run = _start_supervisor(home, run, ownership_lock.fileno(), while_starting)
        except BaseException:
            home.write(previous_run)  # the next start repeats the last arguments that worked
            raise
        report_progress(
            f"{'The local grid' if run.is_local else 'It'} is up after {time.monotonic() - started_at:.0f} s. "
            f"It outlives this process; stop it with `{home.format_command('down')}`."
        )
        return run


def stop_grid(home: Home, run_id: str | None = None) -> bool:
    """Return whether any process was running. Stored and deployed models are kept for the next start."""
    if not home.read():
        return False
    with FileLock(home.path / "lock", mode=0o600):
        run = home.read()
        if run and run_id not in (None, run.id):  # another process has replaced it
            return False
        was_running = run is not None and not home.find_remote_owner() and _clean_up_run(run)
        with home.acquire_ownership():  # raises if the grid runs on another host
            return was_running


def find_processes(run: Run) -> list[psutil.Process]:
    """Return every process of `run`. Each has the run's id in its environment, so orphans are included."""
    supervisor = find_supervisor(run)
    processes = {supervisor, *supervisor.children(recursive=True)} if supervisor else set()
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get(RUN_VARIABLE) == run.id:
                processes.add(process)
    return [process for process in processes if process.pid != os.getpid() and _is_alive(process)]


def kill_processes(run: Run) -> bool:
    """Return whether any process was running. Ray holds no durable state, so no graceful shutdown is needed."""
    was_running = False
    while remaining := find_processes(run):
        was_running = True
        for process in remaining:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        time.sleep(0.02)
    return was_running


def create_controller_client(home: Home, run: Run) -> "ControllerClient":
    from cortexgrid_nb.client.controller_client import ControllerClient

    role = run.head or run.member
    store = Store(role.store if role else str(home.store))
    credential = home.credential.read_text() if role and home.credential.exists() else ""
    hint = f"run `{home.format_command('down')}`, then connect"
    return ControllerClient(run.serve_url, store, hint, credential=credential)


def _wait_until_ready_or_stopped(home: Home, report_progress: Callable[[str], None]) -> None:
    """An unresponsive grid is restarting a component, or has crashed and its supervisor is about to exit."""
    from cortexgrid_nb.client.bootstrap import read_protocol
    from cortexgrid_nb.protocol.schemas import PROTOCOL

    hint = f"run `{home.format_command('down')}`, then connect"
    deadline = time.monotonic() + RESPONSE_TIMEOUT_S
    while run := find_active_run(home):
        protocol = read_protocol(create_controller_client(home, run))
        if protocol == PROTOCOL:
            return
        if protocol:
            report_progress("The local grid runs an older release. Restarting it; its models, URLs and keys stay.")
            with contextlib.suppress(CortexGridError):
                create_controller_client(home, run).save_history()
            stop_grid(home, run.id)
        if time.monotonic() > deadline:
            raise ServiceError(f"the local grid is running but does not respond at {run.serve_url}; {hint}")
        time.sleep(0.1)


def _is_supervised(home: Home) -> bool:
    return bool((run := home.read()) and find_supervisor(run))


def _is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def find_supervisor(run: Run) -> psutil.Process | None:
    """Process ids are reused, after a reboot above all."""
    with contextlib.suppress(psutil.Error, ValueError):
        process = psutil.Process(run.pid)
        if _is_alive(process) and process.environ().get(RUN_VARIABLE) == run.id:
            return process
    return None


def _start_supervisor(home: Home, run: Run, ownership_fd: int, while_starting: Callable[[], None]) -> Run:
    scratch = Path(run.scratch)
    environment = create_ray_environment(home.path / "ray-home", home.token)
    environment |= SERVE_VARIABLES
    if not run.is_local:
        environment |= create_mlflow_credentials(home)
        environment["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), environment.get("PATH", "")])
    environment |= {
        RUN_VARIABLE: run.id,
        "SPT_NOENV": "1",  # or Ray's process titles would overwrite the variable above
        SOCKET_VARIABLE: str(scratch / "fork"),
        NODE_CACHE_VARIABLE: str(home.cache),
        "PYTHON_COLORS": "0",  # a kernel sets FORCE_COLOR, and the log is quoted in errors
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_TMPDIR": run.scratch,
        "RAY_ROTATION_MAX_BYTES": str(16 * 2**20),
        "RAY_ROTATION_BACKUP_COUNT": "2",
    }
    with open(os.open(home.log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as log:
        command = [sys.executable, "-P", "-m", "cortexgrid_nb.local.supervisor", str(home.path)]
        process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            env=environment,
            cwd=scratch,
            start_new_session=True,
            pass_fds=[ownership_fd],
        )
    try:
        with process.stdin or contextlib.nullcontext():
            home.write(run := replace(run, pid=process.pid, started=time.time()))
        while_starting()
        while not (ready := find_active_run(home)):
            if process.poll() is not None or time.time() > run.started + START_TIMEOUT_S:
                tail = "\n".join(home.log.read_text(errors="replace").splitlines()[-10:])
                raise ServiceError(f"Starting {run.describe_role()} failed. The end of {home.log}:\n{tail}")
            time.sleep(0.02)
    except BaseException:
        _clean_up_run(run)
        raise
    process.returncode = 0  # it is meant to outlive this object
    return ready


def _clean_up_run(run: Run) -> bool:
    was_running = kill_processes(run)
    shutil.rmtree(run.scratch, ignore_errors=True)
    return was_running
