"""Named keys, request history, logs and metrics, on a real grid."""

import contextlib
import hashlib
import re
import signal
import subprocess
import sys
from datetime import UTC, datetime, timedelta

import pytest
import requests
from prometheus_client.parser import text_string_to_metric_families
from support import wait_until

import cortexgrid_nb as cg
from cortexgrid_nb.cli.main import main

PROBE = """
import ctypes, os, subprocess

class Probe:
    def pid(self, text=""):
        return os.getpid()

    def divide(self):
        return 1 / 0

    def write(self):
        secret = cg.get_secret("token")
        print("from Python")
        os.write(2, f"from a descriptor, with {secret}\\n".encode())
        subprocess.run(["echo", "from a subprocess"], check=True)
        breakpoint()
        return "continued"

    def crash(self):
        os.write(1, f"last words, with {cg.get_secret('token')}\\n".encode())
        ctypes.string_at(0)
"""


def post(served, key, endpoint="pid", **arguments):
    headers = {"Authorization": f"Bearer {key}"}
    return requests.post(f"{served.url}/{endpoint}", json=arguments, headers=headers, timeout=60)


def read_metrics(grid, key):
    response = requests.get(grid.metrics_url, headers={"Authorization": f"Bearer {key}"}, timeout=30)
    response.raise_for_status()
    samples = [sample for family in text_string_to_metric_families(response.text) for sample in family.samples]
    return {(sample.name, *(value for _, value in sorted(sample.labels.items()))): sample.value for sample in samples}


def test_named_keys_history_and_metrics(grid, nb, shared_home):
    served = nb.serve("keyed/probe --vram-gb 1 --num-replicas 2", PROBE)
    wait_until(lambda: [replica.state for replica in served.placements()] == ["RUNNING"] * 2)
    alice, bob = grid.create_key("alice", models=["keyed/*"]), grid.create_key("bob", models=["keyed/other"])
    assert [(key.name, key.models) for key in grid.list_keys()] == [
        ("alice", ("keyed/*",)),
        ("bob", ("keyed/other/tester",)),
    ]
    with pytest.raises(cg.Conflict, match="already a key named 'bob'"):
        grid.create_key("bob")
    started_at = datetime.now(UTC) - timedelta(milliseconds=1)
    assert {post(served, alice, text="a private body").status_code for _ in range(20)} == {200}
    assert [post(served, key).status_code for key in (bob, "", hashlib.sha256(alice.encode()).hexdigest())] == [401] * 3
    assert post(served, alice, "divide").status_code == 500

    records = served.list_requests(since=started_at)
    version = served.status().version
    assert [(r.caller, r.endpoint, r.version, r.status_code) for r in records] == [
        *[("alice", "/pid", version, 200)] * 20,
        *[("(no valid key)", "/pid", version, 401)] * 3,
        ("alice", "/divide", version, 500),
    ]
    assert all(started_at < r.time < datetime.now(UTC) and r.latency_ms > r.queue_ms >= 0 for r in records)
    assert served.list_requests(since=records[-1].time) == records[-1:]
    grid.controller.save_history()
    assert not any(alice.encode() in path.read_bytes() for path in shared_home.store.rglob("*.json"))

    name, metrics = str(served.ref), read_metrics(grid, alice)
    assert metrics["cortexgrid_requests_total", "alice", name, "200"] == 20
    assert metrics["cortexgrid_request_latency_seconds_count", name] == 24
    assert sum(value for key, value in metrics.items() if key[0] == "cortexgrid_gpu_memory_total_bytes") == 84 * 2**30
    assert not any(name in key for key in read_metrics(grid, bob))
    assert requests.get(grid.metrics_url, timeout=30).status_code == 401

    with pytest.raises(cg.InvalidRequest, match="lines must be a whole number, 0 or more, not '5'"):
        served.logs("5")

    old_key = served.headers["Authorization"].removeprefix("Bearer ")
    other_client = grid.deployment("keyed/probe").client
    pids = set()
    wait_until(lambda: pids.add(other_client.pid()) or len(pids) == 2)
    served.rotate_key()
    grid.revoke_key("alice")
    assert {post(served, key).status_code for key in (alice, old_key) for _ in range(10)} == {401}
    assert {other_client.pid() for _ in range(20)} <= pids
    with pytest.raises(cg.NotFound, match="no key named 'alice'"):
        grid.revoke_key("alice")

    carol = grid.create_key("carol")
    for unload in (False, True):
        served.pause(unload=unload)
        assert [post(served, key).status_code for key in (alice, carol)] == [401, 200]
        refused, resumed = served.list_requests()[-2:]
        assert (refused.status_code, resumed.caller) == (401, "carol")
        assert resumed.latency_ms >= resumed.queue_ms > 0
    assert read_metrics(grid, carol)["cortexgrid_swaps_total", "out", name] == 2
    for key_name in ("bob", "carol"):
        grid.revoke_key(key_name)


def test_logs_have_descriptors_subprocesses_and_crashes(grid, nb):
    grid.set_secret("token", "hunter2-hunter2")
    served = nb.serve("logged/probe", PROBE)
    assert served.client.write() == "continued"
    times, texts = zip(*((line[:19], line[20:]) for line in served.logs().splitlines()), strict=True)
    assert texts[:3] == ("from Python", "from a descriptor, with [secret]", "from a subprocess")
    assert re.match(r"Skipped breakpoint\(\) at .*, line \d+", texts[3])
    assert abs(datetime.fromisoformat(times[0]) - datetime.now()) < timedelta(seconds=60)

    restore_sigint = "import signal; signal.signal(2, signal.default_int_handler)"  # a background job ignores it
    command = [sys.executable, "-c", f"{restore_sigint}; from cortexgrid_nb.cli.main import main; exit(main())"]
    arguments = ["logs", "logged/probe", "--lines", "1", "--follow"]
    with subprocess.Popen([*command, *arguments], stdout=subprocess.PIPE, text=True) as follower:
        try:
            assert "Skipped breakpoint" in follower.stdout.readline()
            with contextlib.suppress(cg.ServiceError):
                served.client.crash()
            assert follower.stdout.readline().endswith(" last words, with [secret]\n")
        finally:
            follower.send_signal(signal.SIGINT)
    assert follower.returncode == 130
    wait_until(lambda: "Fatal Python error: Segmentation fault" in served.logs(), what=served.logs)
    assert re.search(r"line \d+ in crash", served.logs())
    assert served.logs().count("from Python") == 1
    wait_until(lambda: any(re.search("Segmentation fault in .*crash", event.text) for event in grid.list_events()))
    assert served.client.pid()


@pytest.mark.slow
def test_keys_and_history_survive_a_restart_of_the_grid(grid, nb, capsys, monkeypatch):
    cell = """
        import os
        class Probe:
            def pid(self):
                print({})
                return os.environ["MLFLOW_TRACKING_URI"]
    """
    nb.serve("durable/probe", cell.format("'first version'"))
    served = nb.serve("durable/probe", cell.format("'before the restart'"))
    kept, revoked = grid.create_key("kept"), grid.create_key("revoked")
    grid.revoke_key("revoked")
    assert post(served, kept).status_code == 200
    assert [main(words) for words in (["down"], ["logs", "durable/probe"], ["gc", "--keep-last", "1"])] == [0, 0, 0]
    assert " before the restart\n" in capsys.readouterr().out

    monkeypatch.delenv("MLFLOW_TRACKING_URI")  # the new grid must not inherit it
    served = cg.connect().deployment("durable/probe")
    assert served.get_view().rollback_version is None
    assert (post(served, revoked).status_code, post(served, kept).json()) == (401, grid.mlflow_uri)
    assert [record.caller for record in served.list_requests()] == ["kept", "(no valid key)", "kept"]
    assert served.logs().count("before the restart") == 2
    for events in (grid.list_events(), grid.controller.get_view().events):
        assert [event.kind for event in events if event.model == str(served.ref)].count("started") == 2
    grid.revoke_key("kept")
