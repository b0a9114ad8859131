"""The background process that owns a run. On a cluster's machine it starts Ray again whenever Ray has died."""

import os
import shutil
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

from cortexgrid_nb.local import control
from cortexgrid_nb.local.cluster import find_connection_error
from cortexgrid_nb.local.home import Home, Run
from cortexgrid_nb.local.session import run_session

MIN_RESTART_DELAY_S, MAX_RESTART_DELAY_S = 1, 60


def _start_step(home: Home, step: str) -> subprocess.Popen[bytes]:
    return subprocess.Popen([sys.executable, "-P", "-m", __spec__.name, str(home.path), step])


def _read_run(home: Home) -> Run:
    run = home.read()
    assert run is not None
    return run


def create_registry(home: Home) -> None:
    """Under another name first, so that a start that is cut short leaves no half-migrated database."""
    from mlflow import MlflowClient
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

    draft = home.path / f"mlflow-{os.getpid()}.db"
    uri = f"sqlite:///{draft}"
    os.chdir(home.path)  # where a local grid's default experiment keeps its artifacts
    if _read_run(home).head:  # kernels cannot write to the head's disk, so they upload through its server
        SqlAlchemyStore(uri, default_artifact_root="mlflow-artifacts:/")
    MlflowClient(uri, uri).search_registered_models(max_results=1)
    draft.rename(home.registry)


def start_session(home: Home) -> None:
    run_session(home, _read_run(home), lambda: _start_step(home, "registry"))


def restart_sessions(home: Home, run: Run) -> None:
    """Return if the first session does not become ready, so that the command that started it can say why."""
    delay_s, has_been_ready = MIN_RESTART_DELAY_S, False
    while True:
        _start_step(home, "session").wait()
        if _read_run(home).ray_address:
            delay_s, has_been_ready = MIN_RESTART_DELAY_S, True
        if not has_been_ready:
            return
        home.write(replace(run, ray_address=""))
        control.kill_processes(run)
        shutil.rmtree(run.scratch, ignore_errors=True)
        Path(run.scratch).mkdir(mode=0o700)
        os.chdir(run.scratch)
        print(f"{time.ctime()}: Ray has stopped on this machine; starting it again in {delay_s} s", flush=True)
        time.sleep(delay_s)
        delay_s = min(2 * delay_s, MAX_RESTART_DELAY_S)
        while run.member and find_connection_error(run.member.head_address):
            time.sleep(MIN_RESTART_DELAY_S)


def supervise_run(home: Home) -> None:
    os.umask(0o077)
    sys.stdin.read()  # the starter closes it once the run, with this process's id, is on disk
    run = _read_run(home)
    if run.is_local:
        start_session(home)
    else:
        restart_sessions(home, run)
    control.kill_processes(run)  # or the other nodes would hold their GPUs, with nothing left to reach them by


if __name__ == "__main__":
    steps = {"registry": create_registry, "session": start_session}
    (steps[sys.argv[2]] if sys.argv[2:] else supervise_run)(Home(sys.argv[1]))
