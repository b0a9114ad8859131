"""Calls that the grid stores, and runs whether or not their caller is still there."""

import asyncio
import json
import time

import numpy as np
import psutil
import pytest
import requests
from support import find_grid_processes, wait_until

import cortexgrid_nb as cg
from cortexgrid_nb.cli.main import main
from cortexgrid_nb.local import control
from cortexgrid_nb.store.jobs import JOB_RETENTION_S, JOBS, delete_expired_jobs

CELL = """
    import os, time, numpy as np
    class Worker:
        def wait_for(self, path: str):
            with open(f"{{path}}.runs", "a") as runs:
                print(os.getpid(), file=runs)
            while not os.path.exists(path):
                cg.report_progress(1, 4)
                time.sleep(0.01)
            return {version}
        def double(self, array: np.ndarray):
            return 2 * array
        def count(self, limit: int):
            yield from range(limit)
        def divide(self, number: int):
            return 1 / number
        def refuse(self):
            raise __import__("fastapi").HTTPException(410, "row deleted")
        def hang(self):
            cg.report_progress(0)
            time.sleep(1e6)
"""
WHOLE_NODE = "--vram-gb 40 --num-gpus 2"


@pytest.fixture
def serve(grid, nb):
    return lambda line, version=1: nb.serve(line, CELL.format(version=version))


@pytest.fixture
def start_job(tmp_path):
    def start(served):
        job = served.client.wait_for.submit(str(tmp_path / "go"))
        wait_until(lambda: job.status().completed, what=job.status)
        return job

    return start


def test_job_gives_what_the_call_would(grid, serve):
    served = serve("results")
    served.pause(unload=True)
    assert grid.get_job(served.client.double.submit(np.arange(3)).id).result(60).tolist() == [0, 2, 4]
    assert served.client.count.submit(3).result(60) == [0, 1, 2]
    with pytest.raises(ZeroDivisionError):
        served.client.divide.submit(0).result(60)
    with pytest.raises(cg.InvalidRequest, match="number"):
        served.client.divide.submit("a").result(60)
    assert [job.phase for job in served.list_jobs()] == ["succeeded", "succeeded", "failed", "failed"]


def test_job_over_http_needs_the_same_key(grid, serve):
    served = serve("http")
    own, other = ({"Authorization": f"Bearer {grid.create_key(name)}"} for name in ("own", "other"))
    response = requests.post(f"{served.url}/divide", json={"number": 4}, headers=own | {"Prefer": "respond-async"})
    url = grid.serve_url + response.headers["Location"]
    assert (response.status_code, requests.get(f"{url}/result?wait=10", headers=own).json()) == (202, 0.25)
    assert [requests.get(url, headers=headers).status_code for headers in (other, {})] == [401, 401]
    for name in ("own", "other"):
        grid.revoke_key(name)
    assert requests.get(url, headers=own).status_code == 401


def test_running_job_is_not_preempted_and_is_named(grid, serve, start_job, tmp_path, capsys):
    grid.configure(turn_after_s=0.1, drain_timeout_s=0.1)
    served = serve(f"long {WHOLE_NODE} --request-timeout 0.2")
    job = start_job(served)
    assert (job.status().completed, job.status().total) == (1, 4)
    waiting = serve(f"waiting {WHOLE_NODE} --no-wait")
    wait_until(lambda: f"running: job {job.id[:8]}" in waiting.status().message, what=waiting.status)
    for command in (served.undeploy, lambda: grid.drain_node("sim-3")):
        with pytest.raises(cg.Conflict, match=f"would end job {job.id[:8]}"):
            command()
    assert (main(["down"]), job.id[:8] in capsys.readouterr().err) == (1, True)
    with pytest.raises(TimeoutError, match="still running"):
        job.result(3)
    (tmp_path / "go").touch()
    assert job.result(30) == 1
    waiting.wait(60)


def test_job_runs_on_the_version_that_received_it_or_fails(serve, start_job, tmp_path):
    running = start_job(served := serve("versions"))
    queued = served.client.wait_for.submit(str(tmp_path / "go"))
    serve("versions", 2)
    (tmp_path / "go").touch()
    assert running.result(30) == 1
    with pytest.raises(cg.ServiceError, match="was replaced before it started"):
        queued.result(30)


def test_queued_job_survives_an_undone_edit(serve, start_job, nb, tmp_path):
    start_job(served := serve("undone"))
    queued = served.client.divide.submit(2)
    with pytest.raises(cg.ModelDeployFailed):
        nb.serve("undone", "class Broken:\n    def __init__(self): 1 / 0\n    def run(self): pass")
    serve("undone --no-wait")
    (tmp_path / "go").touch()
    assert queued.result("1m") == 0.5


def test_queued_job_of_a_revoked_key_is_cancelled(grid, serve, start_job, tmp_path):
    start_job(served := serve("revoked"))
    headers = {"Authorization": f"Bearer {grid.create_key('leaver')}", "Prefer": "respond-async"}
    job = grid.get_job(requests.post(f"{served.url}/divide", json={"number": 1}, headers=headers).json()["id"])
    grid.revoke_key("leaver")
    (tmp_path / "go").touch()
    with pytest.raises(cg.Conflict, match="its key was revoked"):
        job.result(30)


def test_command_takes_a_short_id_and_prints_the_whole_result(serve, capsys):
    job = serve("printed").client.double.submit(np.arange(2000))
    capsys.readouterr()
    assert main(["jobs", "result", job.id[:8]]) == 0
    assert json.loads(capsys.readouterr().out) == list(range(0, 4000, 2))
    assert main(["jobs", "list", "mistyped"]) == 1


def test_job_can_be_awaited_and_keeps_the_models_own_410(serve):
    served = serve("awaited")

    async def divide():
        return await (await served.async_client.divide.submit(4))

    assert asyncio.run(divide()) == 0.25
    with pytest.raises(cg.CortexGridError, match="row deleted"):
        served.client.refuse.submit().result(30)


def test_job_whose_replica_dies_may_have_run_and_is_not_repeated(serve, start_job, tmp_path):
    job = start_job(served := serve("dying"))
    queued = served.client.divide.submit(2)
    psutil.Process(int((tmp_path / "go.runs").read_text())).kill()
    with pytest.raises(cg.ServiceError, match="may have run"):
        job.result(30)
    assert (queued.result(60), len((tmp_path / "go.runs").read_text().split())) == (0.5, 1)


def test_cancel_stops_a_job_at_its_next_progress_report(serve, start_job, tmp_path):
    job = start_job(served := serve("cancelled"))
    status = job.cancel()
    assert (status.phase, status.completed, status.total) == ("cancelled", 1, 4)
    with pytest.raises(cg.Conflict, match="was cancelled"):
        job.result()
    assert served.client.divide.submit(2).result(30) == 0.5
    assert not served.get_view().restart_reason


@pytest.mark.slow
def test_cancel_ends_a_job_that_never_reports_again(serve):
    job = (served := serve("hung")).client.hang.submit()
    wait_until(lambda: job.status().completed == 0)
    job.cancel()
    assert served.client.divide.submit(2).result(60) == 0.5


def test_job_survives_a_restart_of_the_controller(serve, start_job, shared_home, tmp_path):
    job = start_job(served := serve("surviving"))
    previous_id = served.grid.controller.hello().instance_id
    find_grid_processes(shared_home, "ray::GridController")[0].kill()
    wait_until(lambda: served.grid.controller.hello().instance_id != previous_id)
    (tmp_path / "go").touch()
    assert (job.result(60), len((tmp_path / "go.runs").read_text().split())) == (1, 1)


def test_gc_frees_only_expired_jobs(grid, serve):
    (job := serve("expiring").client.divide.submit(2)).result(30)
    grid.gc()
    assert job.result() == 0.5
    delete_expired_jobs(grid.store, time.time() + JOB_RETENTION_S + 1)
    assert not list(grid.store.backend.list_objects(JOBS))


@pytest.mark.slow
def test_jobs_and_reservations_survive_a_restart_of_the_grid(own_home, nb, start_job):
    grid = cg.connect(simulate="24")
    served = nb.serve("restarted --vram-gb 4", CELL.format(version=1))
    (finished := served.client.divide.submit(4)).result(30)
    running, queued = start_job(served), served.client.divide.submit(2)
    with grid.reserve(vram_gb=20):
        control.stop_grid(own_home)
        grid = cg.connect()
        assert (finished.result(), queued.result(60)) == (0.25, 0.5)
        assert "may have run" in running.status().error
        assert "reserved: tester's reservation" in grid.preview(cg.ModelRequirements(vram_gb=8)).summary
