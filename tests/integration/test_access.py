"""What the default settings keep out."""

import contextlib
import http.client
import ipaddress
import re
import shutil
import stat
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

import grpc
import mlflow
import psutil
import pytest
import requests
from support import find_grid_processes, skip_unless, wait_until

import cortexgrid_nb as cg
from cortexgrid_nb.local import control
from cortexgrid_nb.store.documents import CREDENTIAL_KEY

ECHO = "class Echo:\n    def run(self):\n        print('a private line')\n        return 1"


def test_serve_port_without_credential_grants_no_access(grid, nb):
    served = nb.serve("guarded", ECHO)
    served.client.run()
    wait_until(lambda: served.get_view().usage.requests == 1)
    ref = {"ref": vars(served.ref)}
    for operation in ("get_view", "get_logs", "get_key", "deploy_release", "undeploy_model", "hello"):
        for headers in ({}, {"Authorization": "Bearer "}, served.headers):
            assert requests.post(f"{grid.serve_url}/r/_grid/{operation}", json=ref, headers=headers).status_code == 401
    for method in ("handle_forwarded", "run"):
        assert requests.post(f"{served.url}/run", headers={"X-SERVE-CALL-METHOD": method}).status_code == 401
    for unload in (False, True):
        served.pause(unload=unload)
        assert served.get_view().usage.requests == 1
        assert requests.post(f"{served.url}/run").status_code == 401
        assert served.phase == "paused"


def test_replaced_credential_is_refused(grid, shared_home):
    def post_hello(credential):
        headers = {"Authorization": f"Bearer {credential}"}
        return requests.post(f"{grid.serve_url}/r/_grid/hello", json={}, headers=headers).status_code

    def set_credential(credential):
        grid.store.write(CREDENTIAL_KEY, credential)
        find_grid_processes(shared_home, "ray::GridController")[0].kill()

    original = grid.store.read(CREDENTIAL_KEY, str)
    assert post_hello(original) == 200
    try:
        set_credential("replacement")
        wait_until(lambda: post_hello(original) == 401, 30)
        assert post_hello("replacement") == 200
    finally:
        set_credential(original)
        wait_until(lambda: post_hello(original) == 200)


def test_oversized_request_is_refused_before_it_is_sent(grid, nb):
    served = nb.serve("bounded", ECHO)
    address = urlsplit(served.url)
    with contextlib.closing(http.client.HTTPConnection(address.netloc, timeout=30)) as connection:
        connection.request("POST", f"{address.path}/run", b"{", served.headers | {"Content-Length": str(2**30)})
        response = connection.getresponse()
        assert (response.status, b"at most 512 MiB" in response.read()) == (413, True)


def test_entry_written_to_mlflow_alone_cannot_be_deployed(grid, nb):
    nb.serve("honest", ECHO)
    client = mlflow.MlflowClient()
    tags = client.get_model_version("honest__default", "1").tags
    client.create_registered_model("forged__default")
    client.create_model_version("forged__default", "s3://elsewhere/code", tags=tags | {"family": "forged"})
    with pytest.raises(cg.NotFound, match="not in the store"):
        grid.deploy_model("forged", "default", "tester")
    client.delete_registered_model("forged__default")


def test_sockets_are_on_loopback_and_files_are_private(grid, nb, shared_home):
    nb.serve("listening", ECHO)
    run, outside, inside = shared_home.read(), [], 0
    for process in control.find_processes(run):
        with contextlib.suppress(psutil.NoSuchProcess):
            for socket in [s for s in process.net_connections() if s.status == psutil.CONN_LISTEN]:
                if ipaddress.ip_address(socket.laddr.ip.removeprefix("::ffff:")).is_loopback:
                    inside += 1
                else:
                    outside.append((" ".join(process.cmdline()).split()[0], socket.laddr.port))
    assert inside > 10
    # Ray hard-codes each Serve replica's gRPC port to every interface.
    for name, port in outside:
        assert name.startswith("ray::ServeReplica")
        with grpc.insecure_channel(f"127.0.0.1:{port}") as channel, pytest.raises(grpc.RpcError) as refusal:
            channel.unary_unary("/ray.serve.ASGIService/HandleRequest")(b"", timeout=10)
        assert refusal.value.code() == grpc.StatusCode.UNAUTHENTICATED

    files = [path for path in shared_home.path.rglob("*") if path.is_file() and path.parent.name != "ray-home"]
    assert len(files) > 10
    for path in (shared_home.path, Path(run.scratch), *files):
        assert not stat.S_IMODE(path.stat().st_mode) & 0o077, path


@pytest.mark.cluster
@pytest.mark.slow
def test_demo_responds_cleans_up_and_contacts_no_external_address(tmp_path, monkeypatch):
    (temporary := tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(temporary))
    # In a network namespace nothing could leave, so the variables that tests set for safety can be taken away.
    traced = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh", "strace", "-fqqY", "--seccomp-bpf"]
    traced += ["-e", "trace=connect", "-e", "signal=none", "-o", tmp_path / "trace"]
    can_trace = shutil.which("unshare") and subprocess.call([*traced, "true"]) == 0
    for name in ("MLFLOW_DISABLE_TELEMETRY", "AWS_EC2_METADATA_DISABLED", "CI", "PYTEST_CURRENT_TEST"):
        if can_trace:
            monkeypatch.delenv(name, raising=False)
    command = [*(traced if can_trace else []), Path(sys.executable).with_name("cortexgrid-nb"), "demo"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "sim-1, GPU 0 (12 GiB, simulated)" in done.stdout
    assert "reads five digits as [0, 1, " in done.stdout
    assert not list(temporary.glob("cortexgrid-*"))

    skip_unless(can_trace, "the demo ran, but checking its connections needs strace, ip and unshare")
    attempts = [line for line in (tmp_path / "trace").read_text().splitlines() if "AF_INET" in line]
    assert len(attempts) > 20
    for line in attempts:
        # HAProxy connects a UDP socket to each name server as it starts, and sends nothing on it.
        assert re.search(r'"(::ffff:)?127\.0\.0\.1"|"::1"|<haproxy>.*htons\(53\)', line), line
