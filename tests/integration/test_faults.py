"""Processes of a real grid, killed in mid-work."""

import asyncio
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest
from support import (
    call_repeatedly,
    find_grid_processes,
    list_errors,
    wait_until,
    wait_until_exited,
)
from support.callers import create_openai_client

import cortexgrid_nb as cg
from cortexgrid_nb.cli.main import main
from cortexgrid_nb.local import control

MODEL = """
    import os, signal, time
    def crash_if_flagged(name):
        path = os.path.join(DIRECTORY, name)
        if os.path.exists(path):
            os.remove(path)
            os.kill(os.getpid(), signal.SIGKILL)
    class Model:
        def __init__(self, weights=None):
            crash_if_flagged("loading")
            while os.path.exists(os.path.join(DIRECTORY, "slow")):
                time.sleep(0.01)
            self.file = weights
        def run(self):
            with open(os.path.join(DIRECTORY, "calls"), "a") as calls:
                print(os.getpid(), file=calls)
            crash_if_flagged("serving")
            return {}
        @cg.serve.chat
        def chat(self, messages):
            return str(self.run())
        def pid(self):
            return os.getpid()
        def weights(self):
            return [str(self.file), self.file.read_text()]
"""
JOIN = """
import sys, time
from dataclasses import replace
from cortexgrid_nb.local.home import Home, Member
from cortexgrid_nb.local.layout import NodeSpec
from cortexgrid_nb.local.ray_nodes import start_nodes
run = Home(sys.argv[1]).read()
start_nodes(replace(run, nodes=(NodeSpec(1, 80 * 1024),), member=Member(run.ray_address, run.ip)))
time.sleep(600)
"""


@pytest.fixture
def serve(nb, tmp_path):
    nb.run(f"DIRECTORY = {str(tmp_path)!r}")
    return lambda line, response=1: nb.serve(line, MODEL.format(response))


def test_replica_killed_while_it_loads_is_replaced(grid, serve, tmp_path):
    (tmp_path / "loading").touch()
    assert serve("fragile --vram-gb 4").client.run() == 1
    assert not (tmp_path / "loading").exists()


@pytest.mark.parametrize("route", ["gateway", "new connection", "reused connection", "async reused connection"])
def test_call_that_kills_its_replica_fails_once_and_the_replica_is_replaced(grid, serve, tmp_path, route):
    """The router responds with 502, or closes a connection that it has served before."""
    served = serve("fragile --vram-gb 4")
    (tmp_path / "serving").touch()

    async def call_twice():
        await served.async_client.pid()
        await served.async_client.run()

    if route == "gateway":
        served.pause(unload=True)
    elif route == "reused connection":
        served.client.pid()
    with pytest.raises(cg.ServiceError, match="may have run"):
        asyncio.run(call_twice()) if route.startswith("async") else served.client.run()
    wait_until_exited(crashed_pid := int((tmp_path / "calls").read_text()))
    assert served.client.run() == 1
    assert (tmp_path / "calls").read_text().split() == [str(crashed_pid), str(served.client.pid())]


def test_openai_sdk_does_not_repeat_a_call_that_kills_its_replica(grid, serve, tmp_path):
    served = serve("fragile --vram-gb 4")
    (tmp_path / "serving").touch()
    client = create_openai_client(grid.openai_url, served)
    with pytest.raises(openai.InternalServerError, match="may have run"):
        client.chat.completions.create(model="fragile", messages=[{"role": "user", "content": "a"}])
    assert len((tmp_path / "calls").read_text().split()) == 1


def test_replica_killed_while_it_switches_leaves_one_whole_version(grid, nb, serve, tmp_path):
    served = serve("switching")
    nb.run(
        "class CrashOnLoad:\n    def __reduce__(self):\n        return crash_if_flagged, ('switching',)"
        "\ncrash_on_load = CrashOnLoad()"
    )
    (tmp_path / "switching").touch()
    with pytest.raises(cg.ModelDeployFailed, match="died while it switched"):
        serve("switching", "crash_on_load and 2")
    assert (served.client.run(), served.status().version) == (1, 1)


def test_crashing_model_fails_and_releases_gpu(grid, nb, serve, capsys):
    resident = serve("resident --num-gpus 2")
    crashing = "import os\nclass Crash:\n    def __init__(self):\n        os._exit(1)\n    def run(self):\n        pass"
    with pytest.raises(cg.ModelDeployFailed, match="died 3 times while loading"):
        nb.serve("crash --num-gpus 2", crashing)
    pid = resident.client.pid()
    with pytest.raises(cg.ServiceError, match="could not start"):
        nb["served"].client.run()
    assert (nb["served"].phase, resident.client.pid()) == ("failed", pid)
    assert main(["doctor"]) == 0
    assert "model crash/default/tester: failed: the replica's process died 3 times" in capsys.readouterr().out


@pytest.mark.parametrize("victim", ["ray::GridController", "ray::ServeController", "ray::GridGateway"])
def test_requests_and_deploy_survive_control_plane_restart(grid, shared_home, serve, tmp_path, victim):
    steady = serve("steady --vram-gb 4 --pin")
    pid = steady.client.pid()
    (tmp_path / "slow").touch()
    loading = serve("loading --vram-gb 4 --no-wait")
    wait_until(lambda: "__init__" in loading.status().message)
    with ThreadPoolExecutor() as pool, call_repeatedly(steady.client.pid, threads=1) as results:
        waiting = pool.submit(loading.wait, 90)
        wait_until(lambda: results)
        (process,) = find_grid_processes(shared_home, victim)
        process.kill()
        (tmp_path / "slow").unlink()
        waiting.result()
        assert loading.client.run() == 1
    assert list_errors(results) == []
    assert {response for _, response in results} == {pid}
    assert steady.get_view().pinned
    wait_until(lambda: len(grid.controller.get_view().snapshot.allocations) == 2)


def test_kernel_killed_in_mid_deploy_leaves_it_to_finish(grid, kernels, tmp_path):
    kernel = kernels()
    (tmp_path / "slow").touch()
    kernel.run(f"%load_ext cortexgrid_nb\nimport cortexgrid_nb as cg\nDIRECTORY = {str(tmp_path)!r}")
    kernel.start("    %%cortexgrid_serve orphan" + MODEL.format(1))
    wait_until(lambda: "__init__" in grid.model_serving_status("orphan", "default", "tester").message)
    os.kill(kernel.manager.provisioner.pid, 9)
    (tmp_path / "slow").unlink()
    assert grid.deployment("orphan").client.run() == 1


def test_damaged_cache_file_is_fetched_again(grid, nb, serve):
    nb.write({"weights.txt": "right"})
    served = serve("cached --weights weights.txt")
    path, _ = served.client.weights()
    served.pause(unload=True)
    os.chmod(path, 0o600)
    with open(path, "w") as file:
        file.write("wrong")
    assert served.client.weights() == [path, "right"]


@pytest.mark.slow
def test_models_survive_a_lost_node_a_new_one_and_a_reboot(own_home, serve):
    grid = cg.connect(simulate="12,24,40")
    moved = serve("moved --vram-gb 20")
    small = serve("small --vram-gb 2 --pin", 2)
    url, headers = moved.url, moved.headers
    assert moved.placements()[0].node_name == "sim-2"
    (raylet,) = find_grid_processes(own_home, "raylet/raylet", "sim-2")
    raylet.kill()
    wait_until(lambda: [(p.node_name, p.state) for p in moved.placements()] == [("sim-3", "RUNNING")])
    assert moved.client.run() == 1
    assert grid.vram_tiers() == [12 * 1024, 40 * 1024]

    run, before = own_home.read(), moved.placements()
    with subprocess.Popen([sys.executable, "-c", JOIN, own_home.path], env=psutil.Process(run.pid).environ()) as node:
        try:
            wait_until(lambda: grid.vram_tiers() == [12 * 1024, 40 * 1024, 80 * 1024])
            large = serve("large --vram-gb 60")
            assert (large.placements()[0].vram_mib, moved.placements()) == (80 * 1024, before)
            large.undeploy()
        finally:
            node.kill()

    control.kill_processes(run)
    with pytest.raises(cg.ServiceError, match=r"start it with cg\.connect"):
        moved.status()
    again = cg.connect()
    assert [status.phase for status in again.list_deployed_models()] == ["paused", "paused"]
    assert (again.deployment("moved").url, again.deployment("moved").headers) == (url, headers)
    assert (moved.client.run(), small.client.run(), small.get_view().pinned) == (1, 2, True)


@pytest.mark.slow
def test_dying_grid_is_started_anew_and_one_without_its_head_stops(own_home, monkeypatch):
    cg.connect(simulate="12")
    first, processes = own_home.read(), control.find_processes
    supervisor = psutil.Process(first.pid)
    supervisor.suspend()  # so that it outlives Ray until `connect` has seen it
    with monkeypatch.context() as patch:
        patch.setattr(control, "find_processes", lambda run: set(processes(run)) - {supervisor})
        control.kill_processes(first)
    with monkeypatch.context() as patch:
        patch.setattr(control, "RESPONSE_TIMEOUT_S", 0)
        with pytest.raises(cg.ServiceError, match=r"running but does not respond at .*cortexgrid-nb down"):
            cg.connect()
    with ThreadPoolExecutor() as pool:
        with socket.create_server(("127.0.0.1", first.port)) as port:
            port.settimeout(60)
            tiers = pool.submit(lambda: cg.connect().vram_tiers())
            port.accept()[0].close()
        supervisor.resume()
        assert tiers.result() == [12 * 1024]

    (raylet,) = find_grid_processes(own_home, "raylet/raylet")
    raylet.kill()
    wait_until(lambda: not processes(own_home.read()), what=lambda: processes(own_home.read()))
