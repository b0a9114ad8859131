"""The router and the gateway, on real processes and under load."""

import asyncio
import contextlib
import resource
import socket
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import aiohttp
import psutil
import pytest
import requests
from support import call_repeatedly, find_grid_processes, list_errors, wait_until, wait_until_exited

import cortexgrid_nb as cg
from cortexgrid_nb.runtime.messages import MAX_QUEUED_REQUESTS
from cortexgrid_nb.runtime.router.config import get_connection_limit

CELL = """
    import os, time
    from pathlib import Path
    from fastapi import HTTPException
    class Model:
        def __init__(self):
            self.setup = {setup}
        def get_pid(self):
            return os.getpid()
        def hang(self):
            time.sleep(1e6)
        async def block_event_loop(self):
            time.sleep(1e6)
        def crash(self):
            os._exit(1)
        async def stream(self, path: str):
            import asyncio
            yield 1
            while not os.path.exists(path):
                await asyncio.sleep(0.01)
            yield 2
        def fail_in_stream(self):
            yield 1
            raise ValueError
        def refuse_early(self, path: str):
            with open(path, "a") as file:
                file.write("x")
            raise HTTPException(425, "too early")
        def get_size(self, file: Path):
            return file.stat().st_size
"""
WHOLE_NODE = "--vram-gb 40 --num-gpus 2"


@pytest.fixture
def serve(grid, nb):
    return lambda line, setup=0: nb.serve(line, CELL.format(setup=setup))


def create_caller(served, method="get_pid"):
    """Like most HTTP clients, it follows no redirect and repeats nothing."""
    url, headers = f"{served.url}/{method}", served.headers

    def call(**arguments):
        response = requests.post(url, json=arguments, headers=headers, allow_redirects=False, timeout=60)
        assert response.status_code == 200, (response.status_code, response.text)
        return response.json()

    return call


def list_haproxy_processes(home):
    return find_grid_processes(home, "bin/haproxy")


@pytest.fixture
def many_descriptors():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (limits[1], limits[1]))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@contextlib.contextmanager
def open_idle_connections(url, count):
    address = urlsplit(url)
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(socket.create_connection((address.hostname, address.port))) for _ in range(count)]


def test_idle_connections_do_not_block_models_or_status(serve, many_descriptors):
    served = serve("idle")
    with open_idle_connections(served.url, min(5000, get_connection_limit() - 100)):
        assert (create_caller(served)() > 0, served.phase) == (True, "running")


@pytest.mark.slow
def test_connection_beyond_the_limit_is_refused(serve, many_descriptors):
    served, limit = serve("full"), get_connection_limit()
    url, headers = f"{served.url}/get_pid", served.headers
    with open_idle_connections(url, limit):
        response = requests.post(url, headers=headers, timeout=30)
    assert (response.status_code, f"{limit} open connections" in response.text) == (503, True)


def test_full_queue_of_an_unloaded_model_is_served(serve, many_descriptors):
    served = serve("queued")
    served.pause(unload=True)
    url, headers = f"{served.url}/get_pid", served.headers

    async def call_all():
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), headers=headers) as session:

            async def call():
                async with session.post(url) as response:
                    return response.status

            return await asyncio.gather(*(call() for _ in range(MAX_QUEUED_REQUESTS)))

    assert set(asyncio.run(call_all())) == {200}


@pytest.mark.parametrize("victim", ["bin/haproxy", "ray::GridRouter"])
def test_killed_router_returns_and_never_responds_404(serve, shared_home, victim):
    served = serve("steady")
    url, headers = f"{served.url}/get_pid", served.headers
    (process,) = find_grid_processes(shared_home, victim)
    (haproxy,) = list_haproxy_processes(shared_home)
    process.kill()
    wait_until(lambda: haproxy not in list_haproxy_processes(shared_home))

    def call():
        with contextlib.suppress(requests.ConnectionError):
            return requests.post(url, headers=headers, timeout=30).status_code

    assert wait_until(call) == 200
    assert len(list_haproxy_processes(shared_home)) == 1


def test_route_changes_keep_one_haproxy_and_its_streams(serve, shared_home, tmp_path):
    stream, other = serve("streaming").client.stream(str(tmp_path / "go")), serve("other")
    assert next(stream) == 1
    processes = list_haproxy_processes(shared_home)
    for _ in range(3):
        other.pause()
        other.resume()
    (tmp_path / "go").touch()
    assert (list(stream), list_haproxy_processes(shared_home), len(processes)) == ([2], processes, 1)


def test_plain_client_gets_200_through_updates_pauses_and_restarts(serve):
    served = serve(f"busy {WHOLE_NODE}")
    with call_repeatedly(create_caller(served), threads=3) as results:
        for setup, unload in ((1, False), (2, True)):
            serve(f"busy {WHOLE_NODE}", setup).pause(unload=unload)
            served.restart()
    assert (list_errors(results), len(results) > 10) == ([], True)


def test_plain_call_behind_a_hung_one_survives_a_restart_that_needs_its_gpu(grid, serve):
    served = serve(f"hung {WHOLE_NODE}")
    with ThreadPoolExecutor() as pool:
        pid, hung = served.client.get_pid(), pool.submit(served.client.hang)
        wait_until(lambda: served.get_view().long_call)
        queued = pool.submit(create_caller(served))
        wait_until(lambda: grid.controller.get_view().snapshot.running[str(served.ref)].in_flight == 2)
        served.restart()
        assert (type(hung.exception(30)), queued.result(30) != pid) == (cg.ServiceError, True)


def test_call_after_a_suspended_replica_is_killed_starts_the_model(serve):
    served = serve("suspended --vram-gb 4")
    pid, call = served.client.get_pid(), create_caller(served)
    served.pause()
    psutil.Process(pid).kill()
    assert call() != pid


def test_call_after_a_running_replica_is_killed_starts_the_model(serve):
    served = serve("running --vram-gb 4")
    pid, call = served.client.get_pid(), create_caller(served)
    psutil.Process(pid).kill()
    wait_until_exited(pid)
    assert call() != pid


def test_own_425_of_a_model_reaches_the_caller_and_is_not_repeated(serve, tmp_path):
    served, arguments = serve("early"), {"path": str(tmp_path / "calls")}
    for _ in ("running", "through the gateway"):
        assert requests.post(f"{served.url}/refuse_early", json=arguments, headers=served.headers).status_code == 425
        served.pause()
    assert (tmp_path / "calls").read_text() == "xx"


def test_history_names_crashes_failed_streams_and_calling_models(grid, nb, serve):
    callee = serve("recorded")
    nb.run("callee = served.client")
    caller = nb.serve("caller", "class Caller:\n    def run(self):\n        return callee.get_pid()")
    caller.client.run()
    with pytest.raises(ValueError):
        list(callee.client.fail_in_stream())
    callee.logs()  # the replica reports before it dies
    headers = {"Authorization": f"Bearer {grid.create_key('crasher')}"}
    with contextlib.suppress(requests.ConnectionError):
        requests.post(f"{callee.url}/crash", headers=headers)
    grid.revoke_key("crasher")
    rows = wait_until(lambda: len(rows := callee.list_requests()) == 3 and rows)
    assert [(row.endpoint, row.caller, row.status_code, row.version) for row in rows] == [
        ("/get_pid", "(model caller/default/tester)", 200, 1),
        ("/fail_in_stream", "(model key)", 500, 1),
        ("/crash", "crasher", 502, 1),
    ]


@pytest.mark.slow
def test_call_that_waits_behind_an_abandoned_one_gets_a_new_process(serve):
    served = serve("abandoned --vram-gb 4")
    pid = served.client.get_pid()
    with pytest.raises(TimeoutError):
        served.create_client(timeout=0.5).hang()
    assert create_caller(served)() != pid
    assert "caller had left" in served.get_view().restart_reason


@pytest.mark.slow
def test_event_loop_that_an_abandoned_call_blocks_is_replaced_when_another_waits(serve):
    served = serve("blocked --vram-gb 4")
    pid = served.client.get_pid()
    with pytest.raises(TimeoutError):
        served.create_client(timeout=0.5).block_event_loop()
    with contextlib.suppress(cg.ServiceError):  # it is in the blocked process's socket, and is lost with it
        served.create_client(timeout=60).get_pid()
    assert served.create_client(timeout=60).get_pid() != pid


@pytest.mark.slow
def test_gateway_memory_does_not_grow_with_uploads(serve, shared_home, tmp_path):
    served, size = serve("uploads"), 200 * 2**20
    with (path := tmp_path / "large.bin").open("wb") as file:
        file.truncate(size)
    url, headers = f"{served.url}/get_size", served.headers | {"Content-Type": "application/octet-stream"}
    (gateway,) = find_grid_processes(shared_home, "ray::GridGateway")
    served.pause(unload=True)

    def upload(_):
        with path.open("rb") as file:
            return requests.post(url, data=file, headers=headers, timeout=120).json()

    before = gateway.memory_info().rss
    with call_repeatedly(lambda: gateway.memory_info().rss, threads=1) as sizes, ThreadPoolExecutor(8) as pool:
        assert list(pool.map(upload, range(8))) == [size] * 8
    assert max(rss for _, rss in sizes) - before < size / 2
