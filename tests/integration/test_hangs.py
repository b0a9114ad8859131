"""Calls and loads that never end, on a real grid."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from support import wait_until, wait_until_exited

import cortexgrid_nb as cg
from cortexgrid_nb.cli.main import main

CELL = """
    import asyncio, os, re, time
    class Model:
        def __init__(self):
            {setup}
        def pid(self):
            return os.getpid()
        def hang(self):
            {body}
        async def block_event_loop(self):
            time.sleep(1e6)
        async def await_for_ever(self):
            await asyncio.Future()
        def stream(self):
            while True:
                yield "x" * 1000
        async def stall(self):
            yield 1
            await asyncio.Future()
        def wait_for(self, path: str):
            while not os.path.exists(path):
                time.sleep(0.01)
            return "finished"
        @cg.serve.batch(max_batch_size=2)
        def double(self, number: list[int]):
            return [2 * item for item in number]
        def hold_gil(self):
            re.match("(a+)+$", "a" * 99 + "b")
"""
WHOLE_NODE = "--vram-gb 40 --num-gpus 2"


@pytest.fixture
def serve(grid, nb):
    return lambda line, body="time.sleep(1e6)", setup="pass": nb.serve(line, CELL.format(body=body, setup=setup))


@pytest.fixture
def pool():
    yield (pool := ThreadPoolExecutor())
    pool.shutdown(wait=False)  # after a failure, a call may hang until the grid stops


def start_long_call(pool, served, name, *arguments):
    future = pool.submit(getattr(served.client, name), *arguments)
    wait_until(lambda: f"a call to {name} has run for" in served.status().message, what=served.status)
    return future


def test_hung_call_is_reported_and_each_command_ends_it(serve, pool, capsys):
    served = serve("hung --vram-gb 4")
    pid = served.client.pid()
    call = start_long_call(pool, served, "hang")
    assert "line 9, in hang\n    time.sleep(1e6)" in served.status().message
    assert main(["doctor"]) == 0
    assert "in hang\n    time.sleep(1e6)" in capsys.readouterr().out
    queued = pool.submit(served.client.pid)
    wait_until(lambda: served.grid.controller.get_view().snapshot.running[str(served.ref)].in_flight == 2)
    served.restart()
    assert isinstance(call.exception(30), cg.ServiceError)
    assert queued.result(30) == served.client.pid() != pid

    call = start_long_call(pool, served, "block_event_loop")
    with pytest.raises(TimeoutError, match=r"still running: finishing the requests in flight.*force=True"):
        served.pause(timeout=0.5)
    served.pause(force=True)
    assert (served.phase, type(call.exception(30))) == ("paused", cg.ServiceError)
    assert served.status().message.startswith("paused by request")

    call = start_long_call(pool, served, "await_for_ever")
    assert "await asyncio.Future()" in served.status().message
    served.undeploy(force=True)
    assert (served.phase, type(call.exception(30))) == ("not_deployed", cg.ServiceError)


@pytest.mark.slow
def test_restart_spares_slow_calls_and_maps_that_are_queued_behind_a_hung_call(serve, pool, tmp_path):
    served = serve("queue --vram-gb 4")
    results = served.client.double.map(range(5), concurrency=1)
    assert next(results) == 0  # the next request holds all the other items
    call = start_long_call(pool, served, "hang")
    slow, mapped = pool.submit(served.client.wait_for, str(tmp_path / "go")), pool.submit(list, results)
    wait_until(lambda: served.grid.controller.get_view().snapshot.running[str(served.ref)].in_flight == 3)
    served.restart()
    (tmp_path / "go").touch()
    assert (type(call.exception(30)), slow.result(30), mapped.result(30)) == (cg.ServiceError, "finished", [2, 4, 6, 8])


def test_cell_with_hang_fixed_serves_new_code_and_spares_long_call(grid, serve, pool, tmp_path, capsys):
    grid.configure(drain_timeout_s=0.1)
    served = serve("fixed --vram-gb 4")
    call = start_long_call(pool, served, "wait_for", str(tmp_path / "go"))
    assert serve("fixed --vram-gb 4", "return 'fixed'").client.hang() == "fixed"
    assert "new instance: a call on the previous code was still running" in capsys.readouterr().out
    assert "a call to wait_for in a replaced process has run for" in served.status().message
    (tmp_path / "go").touch()
    assert call.result(30) == "finished"  # it blocked nobody, so the drain timeout did not apply


@pytest.mark.slow
@pytest.mark.parametrize("size", ["--vram-gb 4", WHOLE_NODE])
def test_cell_is_updated_although_an_abandoned_call_blocks_the_event_loop(serve, size, capsys):
    served = serve(f"blocked {size}")
    with pytest.raises(TimeoutError):
        served.create_client(timeout=1).block_event_loop()
    assert serve(f"blocked {size} --timeout 60", "return 'fixed'").client.hang() == "fixed"
    assert "a call to block_event_loop on the previous code was still running" in capsys.readouterr().out


@pytest.mark.slow
def test_restart_of_waiting_update_runs_queued_calls(serve, pool):
    served = serve(f"waiting {WHOLE_NODE}")
    call = start_long_call(pool, served, "hang")
    queued = pool.submit(served.client.pid)
    wait_until(lambda: served.grid.controller.get_view().snapshot.running[str(served.ref)].in_flight == 2)
    serve(f"waiting {WHOLE_NODE} --no-wait", "return 'fixed'")
    wait_until(lambda: "restart() ends it sooner" in served.status().message, what=served.status)
    served.restart()
    assert (type(call.exception(30)), queued.result(30)) == (cg.ServiceError, served.client.pid())


def test_drain_timeout_releases_gpu_of_unread_stream_and_hung_init(grid, serve):
    grid.configure(turn_after_s=0.5, drain_timeout_s=3)
    first = serve(f"first {WHOLE_NODE}")
    stream = first.client.stream()
    next(stream)
    stuck = serve(f"stuck {WHOLE_NODE} --no-wait", setup="time.sleep(1e6)")
    wait_until(lambda: "waiting for a long call of first" in stuck.status().message, what=stuck.status)
    assert first.phase == "running"
    wait_until(lambda: "a call to __init__" in stuck.status().message, what=stuck.status)
    assert first.phase == "paused"
    assert first.status().message.startswith("paused for stuck/")
    with pytest.raises(cg.ServiceError):
        list(stream)
    assert first.client.pid()
    assert stuck.phase == "failed"
    assert "in __init__\n    time.sleep(1e6)" in stuck.status().message


def test_request_timeout_fails_call_and_recovers_replica(serve):
    served = serve("bounded --request-timeout 0.5")
    pid = served.client.pid()
    with pytest.raises(TimeoutError, match=r"/await_for_ever did not finish within request_timeout=0\.5 s"):
        served.client.await_for_ever()
    with pytest.raises(TimeoutError, match="/stall did not finish"):
        list(served.client.stall())
    assert served.client.pid() == pid
    with pytest.raises(TimeoutError, match="/hang did not finish"):
        served.client.hang()
    wait_until(lambda: served.get_view().restart_reason)
    second_pid = served.client.pid()
    with pytest.raises(cg.ServiceError):
        served.client.block_event_loop()
    wait_until_exited(second_pid)
    assert len({pid, second_pid, served.client.pid()}) == 3


def test_failed_restart_still_ends_the_hung_call(serve, pool, tmp_path):
    served = serve("once", setup=f"open({str(tmp_path / 'loaded')!r}, 'x').close()")
    call = start_long_call(pool, served, "hang")
    with pytest.raises(cg.ModelDeployFailed, match="FileExistsError") as failure:
        served.restart()
    assert "still serves" not in str(failure.value)
    assert (served.phase, type(call.exception(30))) == ("failed", cg.ServiceError)


@pytest.mark.slow
def test_call_that_holds_the_gil_is_ended_by_request_timeout(serve):
    served = serve("bounded --request-timeout 0.5")
    pid = served.client.pid()
    with pytest.raises(cg.ServiceError):
        served.client.hold_gil()
    wait_until_exited(pid)
    assert served.client.pid() != pid
    assert any("beyond request_timeout=0.5" in event.text for event in served.grid.list_events())


@pytest.mark.slow
def test_call_that_holds_the_gil_is_reported_and_ended_by_force(serve, pool):
    served = serve("silent --vram-gb 4")
    pid = served.client.pid()
    call = pool.submit(served.client.hold_gil)
    wait_until(lambda: "native code that holds the GIL" in served.status().message)
    served.pause(force=True)
    assert served.client.pid() != pid
    assert "grid.list_events() has the cause" in str(call.exception(30)).replace("`", "")


@pytest.mark.timeout(120)
def test_crash_with_forked_child_is_noticed(serve):
    served = serve("forking", "os.fork() and os._exit(1); time.sleep(1e6)")
    pid = served.client.pid()
    with pytest.raises(cg.ServiceError):
        served.client.hang()
    wait_until_exited(pid)
    assert served.client.pid() != pid
