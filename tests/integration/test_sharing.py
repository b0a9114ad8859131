"""Reservations, idle models, maintenance, replicas that follow load, limited keys, and who did what."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import requests
from support import call_repeatedly, list_errors, wait_until

import cortexgrid_nb as cg
from cortexgrid_nb.cli.main import main
from cortexgrid_nb.gpu.simulated import SimulatedDriver
from cortexgrid_nb.records import parse_duration

CELL = """
    import os, time
    from cortexgrid_nb.gpu.simulated import SimulatedDriver
    class Model:
        def __init__(self):
            for uuid in filter(None, os.environ["CUDA_VISIBLE_DEVICES"].split(",")):
                SimulatedDriver(os.environ["CORTEXGRID_SIMULATED_GPUS"]).allocate_memory(uuid, 8000)
        def sleep(self, seconds: float = 0):
            time.sleep(seconds)
            return os.getpid()
        def wait_for(self, path: str):
            while not os.path.exists(path):
                time.sleep(0.01)
        @cg.serve.chat
        def chat(self, messages):
            return {"content": "a", "usage": {"prompt_tokens": 3, "completion_tokens": 2}}
"""


@pytest.fixture
def serve(grid, nb):
    grid.configure(suspend_ram_gb=128)
    return lambda line: nb.serve(line, CELL)


@pytest.fixture
def driver(grid, shared_home):
    yield SimulatedDriver(directory := Path(shared_home.read().scratch, "gpus"))
    for path in directory.glob(f"*/{os.getpid()}"):
        path.unlink()
    wait_until(lambda: not any(a.holder_pid for a in grid.controller.get_view().snapshot.allocations))


def list_reservations(grid):
    return grid.controller.get_view().reservations


def test_reservation_displaces_a_model_and_gives_the_gpu_back(grid, serve, driver):
    served = serve("displaced --vram-gb 40 --num-gpus 2")
    pid = served.client.sleep()
    with ThreadPoolExecutor() as pool:
        with grid.reserve(vram_gb=20, node="sim-3") as reservation:
            assert [gpu.used_mib for gpu in driver.list_gpus() if gpu.uuid in reservation.gpu_uuids] == [0]
            assert served.status().message.startswith("paused for tester's reservation")
            call = pool.submit(served.client.sleep)
            wait_until(lambda: "reserved: tester's reservation" in served.status().message, what=served.status)
        assert call.result(60) == pid


def test_memory_that_the_holder_allocates_is_not_counted_twice(grid, driver):
    def get_free_gib():
        return grid.preview(cg.ModelRequirements(vram_gb=1)).tiers[0].free_mib / 1024

    with grid.reserve(vram_gb=6, node="sim-1") as reservation:
        for allocated_gib, free_gib in ((0, 6), (5, 6), (8, 4)):
            driver.allocate_memory(reservation.gpu_uuids[0], mib := allocated_gib * 1024)
            wait_until(lambda mib=mib: mib in [gpus[0] for gpus in grid.controller.get_view().used_mib.values()])
            assert get_free_gib() == free_gib


def test_reservation_ends_when_it_expires(grid, capsys):
    grid.reserve(num_gpus=1, duration="1.5s")
    wait_until(lambda: not list_reservations(grid))
    assert grid.list_events()[-1].text.endswith("has expired")
    wait_until(lambda: "has expired" in capsys.readouterr().err)


def test_reservation_that_waits_for_this_process_says_so(grid):
    with grid.reserve(num_gpus=2), pytest.raises(TimeoutError, match="this process holds"):
        grid.reserve(num_gpus=2, timeout=1)


def test_reservation_that_cannot_be_had_names_the_cause(grid, serve):
    with pytest.raises(cg.DoesNotFit, match="the largest is 24 GiB"):
        grid.reserve(vram_gb=50)
    serve("pinned --vram-gb 10 --pin")
    with pytest.raises(TimeoutError, match="pinned: pinned/default/tester"):
        grid.reserve(vram_gb=10, node="sim-1", timeout=0.5)
    assert not list_reservations(grid)


def test_command_runs_in_a_reservation_that_ends_with_its_process(grid):
    program = Path(sys.executable).with_name("cortexgrid-nb")
    command = [program, "reserve", "--vram-gb", "10", "--", "sh", "-c", "echo $CUDA_VISIBLE_DEVICES; read line"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "GPU-sim-1-00-simulated\n"
        assert len(list_reservations(grid)) == 1
        process.kill()
        assert process.stdout.read() == ""  # the command has ended too
    wait_until(lambda: not list_reservations(grid), 30)
    assert main(["reserve", "--num-gpus", "1", "--", "sh", "-c", "exit 7"]) == 7


def test_idle_timeout_pauses_a_model(serve):
    served = serve("idle --idle-timeout 1s")
    wait_until(lambda: served.status().message.startswith("paused after 1 s without a call"), what=served.status)


def test_disabled_model_refuses_calls_until_it_is_enabled(serve):
    served = serve("disabled --vram-gb 10")
    served.disable()
    with pytest.raises(cg.ServiceError, match="is disabled") as refusal:
        served.client.sleep()
    assert (refusal.value.status_code, served.phase) == (503, "paused")
    served.enable()
    assert served.client.sleep()


def test_drain_moves_a_model_without_a_failed_call(grid, serve):
    served = serve("moved --vram-gb 10")
    with call_repeatedly(served.client.sleep) as results:
        grid.drain_node("sim-1")
    assert (list_errors(results), grid.get_settings().drained_nodes) == ([], ("sim-1",))
    assert served.placements()[0].node_name != "sim-1"
    assert not grid.preview(cg.ModelRequirements(vram_gb=1)).summary.startswith("sim-1")
    grid.undrain_node("sim-1")
    assert grid.preview(cg.ModelRequirements(vram_gb=1)).summary.startswith("sim-1")


@pytest.mark.slow
def test_replicas_follow_load_up_and_down(serve):
    served = serve("elastic --min-replicas 1 --num-replicas 4")
    assert len(served.placements()) == 1
    with call_repeatedly(lambda: served.client.sleep(0.1), threads=8) as results:
        wait_until(lambda: len({pid for _, pid in results}) == 4)
    assert list_errors(results) == []
    wait_until(lambda: len(served.placements()) == 1)


def test_key_expires(grid, serve):
    served, headers = serve("expiring"), {"Authorization": f"Bearer {grid.create_key('brief', expires_in='3s')}"}
    assert requests.post(f"{served.url}/sleep", headers=headers).status_code == 200
    wait_until(lambda: requests.post(f"{served.url}/sleep", headers=headers).status_code == 401)
    grid.revoke_key("brief")


def test_key_limits_concurrency_across_models(grid, serve, tmp_path):
    first, second = serve("first"), serve("second")
    headers = {"Authorization": f"Bearer {grid.create_key('narrow', max_concurrency=1)}"}
    with ThreadPoolExecutor() as pool:
        held = pool.submit(requests.post, f"{first.url}/wait_for", json={"path": str(tmp_path / "go")}, headers=headers)
        wait_until(lambda: grid.controller.get_view().snapshot.running[str(first.ref)].in_flight)
        response = requests.post(f"{second.url}/sleep", headers=headers)
        (tmp_path / "go").touch()
    assert (response.status_code, response.headers["Retry-After"], held.result().status_code) == (429, "1", 200)
    wait_until(lambda: requests.post(f"{second.url}/sleep", headers=headers).status_code == 200)
    grid.revoke_key("narrow")


def test_events_name_who_caused_them(grid, serve, monkeypatch):
    served = serve("watched --vram-gb 10")
    headers = {"Authorization": f"Bearer {grid.create_key('app')}"}
    monkeypatch.setenv("JUPYTERHUB_USER", "colleague")
    served.pause()
    requests.post(f"{served.url}/sleep", headers=headers)
    events = {event.kind: event.user for event in grid.list_events() if event.model == str(served.ref)}
    assert [events[kind] for kind in ("started", "paused", "resumed")] == ["tester", "colleague", "app"]
    grid.revoke_key("app")


def test_usage_counts_gpu_time_requests_and_tokens(grid, serve):
    served = serve("metered --vram-gb 10")
    for _ in range(2):
        body = {"model": "metered", "messages": [{"role": "user", "content": "a"}]}
        requests.post(f"{served.url}/v1/chat/completions", json=body, headers=served.headers).raise_for_status()
    (usage,) = [usage for usage in grid.get_usage(since="1h") if usage.model == str(served.ref)]
    assert (usage.owner, usage.request_count, usage.token_count) == ("tester", 2, 10)
    assert 0 < usage.gpu_gib_hours < 10 * 120 / 3600


def test_commands_call_the_api(grid, serve, capsys):
    served = serve("managed")
    for command in ("pause", "resume", "scale managed 2", "restart", "pin managed --duration 1h", "disable", "enable"):
        assert main(command.split() + ["managed"] * (" " not in command)) == 0
    assert ((view := served.get_view()).num_replicas, view.pinned, view.is_disabled) == (2, True, False)
    assert main(["rollback", "managed"]) == 1
    job = served.client.sleep.submit()
    for command in ("keys create ci --expires-in 1d", f"jobs result {job.id}", "drain sim-2", "drain sim-2 --undo"):
        assert main(command.split()) == 0
    for command, field, expected in (("keys", "name", "ci"), ("jobs", "id", job.id), ("usage", "owner", "tester")):
        capsys.readouterr()
        assert main([command, "--json"]) == 0
        assert expected in [row[field] for row in json.loads(capsys.readouterr().out)]
    assert main(["keys", "revoke", "ci"]) == 0


@pytest.mark.parametrize(
    ("value", "expected"), [(90, 90), ("90", 90), ("90s", 90), ("1.5 h", 5400), ("1h30m", 5400), ("7 days", 604800)]
)
def test_duration_is_read_as_people_type_it(value, expected):
    assert parse_duration("duration", value) == expected


@pytest.mark.parametrize("value", ["", "h", "-1h", "5ms", "1 month", 0, True, None])
def test_bad_duration_is_refused(value):
    with pytest.raises(cg.InvalidRequest, match="duration must be"):
        parse_duration("duration", value)
