"""A replica is a process tree: its children's GPU memory, their end, hooks, and servers that a class starts."""

import os
import sys
from pathlib import Path

import psutil
import pytest
from support import wait_until

import cortexgrid_nb as cg
from cortexgrid_nb.cli.main import main
from cortexgrid_nb.gpu.simulated import SimulatedDriver

PARENT = """
    import os, subprocess, sys
    ALLOCATE = '''
    import os, time
    from cortexgrid_nb.gpu.simulated import SimulatedDriver
    SimulatedDriver(os.environ["CORTEXGRID_SIMULATED_GPUS"]).allocate_memory(os.environ["CUDA_VISIBLE_DEVICES"], 6000)
    print(os.getpid(), flush=True)
    time.sleep(1e6)
    '''
    class Parent:
        def __init__(self):
            holder = subprocess.Popen([sys.executable, "-c", ALLOCATE], stdout=subprocess.PIPE, start_new_session=True)
            daemon = subprocess.check_output("setsid sleep 1000 >/dev/null & echo $!", shell=True)
            bare = subprocess.Popen(["/bin/sleep", "1000"], env={}, start_new_session=True)
            self.pids = [os.getpid(), int(holder.stdout.readline()), int(daemon), bare.pid]
        def list_pids(self):
            return self.pids
        def poison(self):
            open(os.path.join(os.environ["CORTEXGRID_SIMULATED_GPUS"], f"poisoned-{os.getpid()}"), "w").close()
            raise RuntimeError("CUDA error: device-side assert triggered")
        def allocate(self):
            from cortexgrid_nb.gpu.simulated import SimulatedDriver
            SimulatedDriver(os.environ["CORTEXGRID_SIMULATED_GPUS"]).allocate_test_memory(100)
        def get_jax_fraction(self):
            return float(os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"])
"""
HOOKS = """
    import os
    class Hooks:
        def record(self, text):
            with open(PATH, "a") as file:
                print(text, file=file)
        @cg.serve.on_suspend
        def before_suspension(self):
            self.record("suspend")
        @cg.serve.on_resume
        async def after_resume(self):
            self.record("resume")
        @cg.serve.on_stop
        def before_stop(self):
            self.record("stop")
        @cg.serve.health_check
        def check_health(self):
            return not os.path.exists(f"{PATH}.{os.getpid()}")
        def get_pid(self):
            return os.getpid()
"""
WRAPPER = """
    import sys, urllib.request
    class Wrapper:
        def __init__(self, config):
            arguments = ["-m", "http.server", "{port}", "--bind", config["host"], "--directory", "/proc/self"]
            self.server = cg.serve.start_server([sys.executable, *arguments], health_path="/stat")
        def get_child_pid(self):
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            return self.server.process.pid if opener.open(f"{self.server.url}/stat").status == 200 else None
"""
LISTEN_EVERYWHERE = """
import http.server, sys
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_error(404)
http.server.HTTPServer(("0.0.0.0", int(sys.argv[1])), Handler).serve_forever()
"""


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.fixture
def parent(grid, nb):
    grid.configure(suspend_ram_gb=128)
    return nb.serve("parent --vram-gb 8", PARENT)


@pytest.fixture
def get_used_mib(grid, shared_home):
    driver = SimulatedDriver(Path(shared_home.read().scratch, "gpus"))
    return lambda: sum(gpu.used_mib for gpu in driver.list_gpus())


def test_memory_of_a_child_is_measured_suspended_and_restored(parent, get_used_mib):
    pids = parent.client.list_pids()
    assert parent.get_view().vram_mib == 6000
    parent.pause()
    assert ("suspended" in parent.status().message, get_used_mib()) == (True, 0)
    assert (parent.client.list_pids(), get_used_mib()) == (pids, 6000), parent.grid.list_events()[-5:]


def test_failed_checkpoint_of_a_child_unloads_the_model(parent, shared_home, get_used_mib):
    Path(shared_home.read().scratch, "gpus", "fail-checkpoint").touch()
    parent.pause()
    assert ("unloaded" in parent.status().message, get_used_mib()) == (True, 0)


@pytest.mark.parametrize("end", ["unload", "undeploy", "SIGKILL"])
def test_no_descendant_outlives_its_replica(parent, end):
    pids = parent.client.list_pids()
    assert all(map(is_alive, pids))
    if end == "SIGKILL":
        psutil.Process(pids[0]).kill()
        wait_until(lambda: any(event.kind == "lost" for event in parent.grid.list_events()[-4:]))
    else:
        parent.undeploy() if end == "undeploy" else parent.pause(unload=True)
    assert not any(map(is_alive, pids))


def test_poisoned_cuda_context_replaces_the_replica(parent):
    pids = parent.client.list_pids()
    parent.client.allocate()
    with pytest.raises(RuntimeError, match="device-side assert"):
        parent.client.poison()
    assert parent.client.list_pids() != pids


def test_jax_is_limited_to_the_free_memory(parent):
    assert parent.client.get_jax_fraction() == pytest.approx((12 * 1024 - 512) / (12 * 1024), abs=0.001)


def test_hooks_run_in_order_and_are_no_endpoints(grid, nb, tmp_path):
    nb.run(f"PATH = {str(tmp_path / 'hooks')!r}")
    served = nb.serve("hooks", HOOKS)
    assert [endpoint.name for endpoint in served.list_endpoints()] == ["get_pid", "record"]
    served.pause()
    served.client.record("call")
    served.undeploy()
    assert (tmp_path / "hooks").read_text().split() == ["suspend", "resume", "call", "stop"]


@pytest.mark.slow
def test_failed_health_check_replaces_the_replica(grid, nb, tmp_path):
    nb.run(f"PATH = {str(tmp_path / 'hooks')!r}")
    served = nb.serve("unhealthy", HOOKS)
    pid = served.client.get_pid()
    (tmp_path / f"hooks.{pid}").touch()
    wait_until(lambda: served.client.get_pid() != pid)
    assert any("health_check returned False" in event.text for event in grid.list_events())


def test_replica_is_replaced_when_its_server_dies(grid, nb):
    served = nb.serve("wrapper --config host=127.0.0.1", WRAPPER)
    pid = served.client.get_child_pid()
    assert "GET /stat" in served.logs()
    os.kill(pid, 9)
    wait_until(lambda: any("was ended by SIGKILL" in event.text for event in grid.list_events()))
    assert served.client.get_child_pid() not in (pid, None)


def test_server_that_would_bypass_the_key_is_refused():
    with pytest.raises(RuntimeError, match=r"listens on 0\.0\.0\.0"):
        cg.serve.start_server([sys.executable, "-c", LISTEN_EVERYWHERE, "{port}"])


@pytest.mark.parametrize(
    ("command", "error", "message"),
    [
        ("sleep 10", cg.InvalidRequest, r"must contain \{port\}"),
        ("no-such-program {port}", FileNotFoundError, "'no-such-program' is not on PATH"),
        ("sh -c 'echo no model; exit 3' {port}", RuntimeError, "no model\nsh exited with 3 before it was ready"),
        ("sh -c 'exec sleep 10' {port}", TimeoutError, "accepts no connection"),
    ],
)
def test_server_that_cannot_start_names_the_cause(command, error, message):
    with pytest.raises(error, match=message):
        cg.serve.start_server(command, timeout=2)


def test_wrong_health_path_is_named():
    with pytest.raises(RuntimeError, match="responds to health_path='/healthz' with 404"):
        cg.serve.start_server(
            [sys.executable, "-m", "http.server", "-b", "127.0.0.1", "{port}"], health_path="/healthz"
        )


def test_doctor_suspends_and_compares_with_and_without_a_child(grid, capsys):
    assert main(["doctor", "--gpu"]) == 0
    assert capsys.readouterr().out.count("equal after a resume; deploy") == 2
    assert not grid.list_deployed_models()
