"""What a deploy may change, and what survives the controller, on a real grid."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import requests
from support import call_repeatedly, find_grid_processes, list_errors, wait_until
from websockets.sync.client import connect

from cortexgrid_nb.cli.main import main
from cortexgrid_nb.store.documents import get_record_key

CELL = """
    import os, time
    class Model:
        def __init__(self):
            self.setup, self.cache = {setup}, {{}}
        def run(self):
            return {result}
        def remember(self):
            return self.cache.setdefault("result", self.run())
        def wait_for(self, path: str):
            yield os.getpid()
            while not os.path.exists(path):
                time.sleep(0.01)
"""


@pytest.fixture
def serve(grid, nb):
    return lambda line, result=1, setup=0: nb.serve(line, CELL.format(result=result, setup=setup))


def test_rollback_keeps_access_and_mutated_instance_is_replaced(serve, capsys):
    serve("access --public")
    served = serve("access", 2)
    served.rollback()
    assert (served.client.remember(), requests.post(f"{served.url}/run").status_code) == (1, 401)
    capsys.readouterr()
    assert serve("access", 3).client.remember() == 3
    assert "new instance: " in (printed := capsys.readouterr().out)
    assert "cache" in printed


def test_only_a_successful_change_of_options_takes_effect(serve):
    served = serve("options")
    served.scale(2)
    serve("options", 2)
    assert len(served.placements()) == 2
    serve("options --num-replicas 3 --pin --no-wait", 3, "1 / 0")
    wait_until(lambda: "version 3 failed: ZeroDivisionError" in served.status().message)
    view = served.get_view()
    assert (view.phase, view.num_replicas, view.pinned, served.client.run()) == ("running", 2, False, 2)


def test_stop_during_in_place_update_keeps_previous_version(grid, nb, serve, tmp_path):
    served = serve("stopped")
    nb.run(f"""
        def load_slowly():
            open({str(tmp_path / "loading")!r}, "w").close()
            while not os.path.exists({str(tmp_path / "go")!r}):
                time.sleep(0.01)
            open({str(tmp_path / "loaded")!r}, "w").close()
            return 2
        class Slow:
            def __reduce__(self):
                return load_slowly, ()
        slow = Slow()
    """)
    rollouts = []

    def stop_while_loading(rollout):
        rollouts.append(rollout)
        rollout.listener = lambda _: (tmp_path / "loading").exists() and rollout.cancelled.set()

    with pytest.raises(KeyboardInterrupt):
        grid.deploy(nb.define_class(CELL.format(result="slow", setup=0)), "stopped", watch=stop_while_loading)
    assert "as it was" in rollouts[0].error
    (tmp_path / "go").touch()
    wait_until((tmp_path / "loaded").exists)
    assert {served.client.run() for _ in range(50)} == {1}
    assert served.status().version == 1


def test_stop_after_the_switch_says_that_the_new_version_serves(grid, nb, serve):
    served, rollouts = serve("late"), []
    previous = served.get_view().release

    def stop_once_served(rollout):
        rollouts.append(rollout)
        rollout.listener = lambda _: rollout.view and rollout.view.release != previous and rollout.cancelled.set()

    with pytest.raises(KeyboardInterrupt, match="Too late to cancel"):
        grid.deploy(nb.define_class(CELL.format(result=2, setup=0)), "late", watch=stop_once_served)
    assert (served.client.run(), rollouts[0].steps[-1].failed) == (2, False)


@pytest.mark.parametrize("unload", [False, True])
def test_pause_under_traffic_does_not_wait_for_a_terminating_replica(serve, unload):
    served = serve("traffic --vram-gb 4 --num-replicas 2")
    with call_repeatedly(served.create_client(timeout=60).run, threads=4) as results:
        wait_until(lambda: len(results) > 50)
        served.pause(unload=unload, timeout=30)
        served.scale(1)
        for setup in (1, 2):
            serve("traffic --vram-gb 4 --num-replicas 2", setup=setup).pause(unload=unload, timeout=30)
    assert list_errors(results) == []


def test_resume_that_an_edit_overtakes_returns_with_a_running_replica(grid, serve, tmp_path):
    gate = tmp_path / "go"
    gate.touch()
    setup = f"[time.sleep(0.01) for _ in iter(lambda: os.path.exists({str(gate)!r}), True)] and {{}}"
    served = serve("overtaken", setup=setup.format(1))
    served.pause(unload=True)
    gate.unlink()
    with ThreadPoolExecutor(1) as pool:
        resume = pool.submit(lambda: (served.resume(), served.placements())[1])
        wait_until(lambda: served.phase == "deploying")
        serve("overtaken --no-wait", setup=setup.format(2))
        wait_until(lambda: "a call to __init__" in served.status().message or resume.done())
        gate.touch()
        assert [replica.state for replica in resume.result()] == ["RUNNING"]


def test_pause_outlasts_a_controller_restart(grid, shared_home, serve, tmp_path):
    served = serve("interrupted --vram-gb 4")
    stream = served.client.wait_for(str(tmp_path / "go"))
    next(stream)
    with ThreadPoolExecutor(1) as pool:
        pause = pool.submit(served.pause, timeout=60)
        wait_until(lambda: served.get_view().pausing)
        previous_id = grid.controller.hello().instance_id
        find_grid_processes(shared_home, "ray::GridController")[0].kill()
        wait_until(lambda: grid.controller.hello().instance_id != previous_id)
        wait_until(lambda: served.get_view().pausing or pause.done())
        assert not pause.done()
        (tmp_path / "go").touch()
        pause.result()
    assert served.status().message.startswith("paused by request")


def test_controller_restart_finishes_undeploy_and_survives_truncated_record(grid, shared_home, serve, tmp_path, capsys):
    kept, removed = serve("kept --vram-gb 4"), serve("removed --vram-gb 4")
    kept.pause()
    stream = removed.client.wait_for(str(tmp_path / "go"))
    pid = next(stream)
    with pytest.raises(TimeoutError):
        removed.undeploy(timeout=0)
    damaged = shared_home.store / get_record_key(removed.ref).replace("removed", "damaged")
    for path in (damaged, damaged.with_stem("abandoned__default__tester")):
        path.write_text('{"format": 1, "bo')
    find_grid_processes(shared_home, "ray::GridController")[0].kill()
    wait_until(lambda: "suspended," in kept.status().message)
    assert (kept.client.run(), removed.phase) == (1, "deleting")
    (tmp_path / "go").touch()
    assert list(stream) == []
    wait_until(lambda: removed.phase == "not_deployed")
    assert pid not in [process.pid for process in find_grid_processes(shared_home, "ServeReplica")]
    assert main(["doctor"]) == 1
    assert "damaged__default__tester.json is damaged" in capsys.readouterr().out
    grid.gc()
    serve("damaged")
    assert main(["undeploy", "abandoned"]) == 0
    assert not path.exists()
    assert main(["doctor"]) == 0


def test_websocket_resumes_model_and_lifespan_runs_once(nb, grid, tmp_path):
    nb.run(f"""
        import contextlib
        from fastapi import FastAPI, WebSocket
        @contextlib.asynccontextmanager
        async def lifespan(app):
            with open({str(tmp_path / "lifespan")!r}, "a", buffering=1) as log:
                log.write("startup\\n")
                yield {{"greeting": "hello "}}
                log.write("shutdown\\n")
        app = FastAPI(lifespan=lifespan)
    """)
    cell = """
        @cg.serve.ingress(app)
        class Echo:
            @app.websocket("/echo")
            async def echo(self, socket: WebSocket):
                await socket.accept()
                await socket.send_text(socket.state.greeting + await socket.receive_text())
                await socket.close()
    """
    served = nb.serve("socket", cell)
    url = served.url.replace("http", "ws") + "/echo"
    served.pause()

    def exchange_message():
        with connect(url, additional_headers=served.headers, proxy=None) as socket:
            socket.send("world")
            return socket.recv(30)

    assert exchange_message() == "hello world"
    with pytest.raises(Exception, match="HTTP 403"):
        connect(url, proxy=None)
    served.undeploy()
    assert (tmp_path / "lifespan").read_text().split() == ["startup", "shutdown"]
