"""`head` and `join` across network namespaces: a head, two GPU machines, MinIO, a TLS proxy and a kernel."""

import json
import re
import shlex
import shutil
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from support import CellError, Kernel, skip_unless, wait_until
from support.network import Network

from cortexgrid_nb.cli.cluster import describe_membership
from cortexgrid_nb.cli.main import main
from cortexgrid_nb.errors import Conflict
from cortexgrid_nb.local import control
from cortexgrid_nb.local.home import Head, Home, Run
from cortexgrid_nb.runtime.ports import find_free_port

PROXY_CONFIG = """
pid /tmp/nginx.pid; user root; events {{}}
http {{
    access_log off; client_max_body_size 0; proxy_buffering off; proxy_request_buffering off; proxy_http_version 1.1;
    client_body_temp_path /tmp/body; proxy_temp_path /tmp/proxy;
    ssl_certificate /tmp/certificate.pem; ssl_certificate_key /tmp/key.pem;
    proxy_set_header Host $http_host; proxy_set_header X-Forwarded-Proto https;
    server {{ listen 8000 ssl; location / {{ proxy_pass http://{ip}:8000; }} }}
    server {{ listen 8265 ssl; location / {{ proxy_pass http://{ip}:8265; }} }}
    server {{ listen 5000 ssl; location / {{ proxy_pass http://{ip}:5000; }} }}
}}
"""
WORKER_CELL = """
    %%cortexgrid_serve {name} --vram-gb {vram_gb} --weights weights.txt --as {name}
    class Worker:
        def __init__(self, weights):
            self.text = weights.read_text()
        def describe(self):
            return [socket.gethostname(), self.text, {edit}]
        def get_process(self):
            return os.getpid(), open(f"/proc/{{os.getppid()}}/cmdline").read()
        def count(self):
            yield from range(3)
        def sleep(self, seconds: float):
            print("sleeping")
            time.sleep(seconds)
            return socket.gethostname()
"""
LOG_MODELS_CELL = """
    import mlflow, pandas
    from sklearn.linear_model import LinearRegression
    frame = pandas.DataFrame({"a": [1.5, 2.5, 4.5]})
    frame.to_json("input.json")
    class Doubler(mlflow.pyfunc.PythonModel):
        def predict(self, context, model_input, params=None):
            return model_input["a"].to_numpy() * 2
    with mlflow.start_run():
        regression = LinearRegression().fit(frame, [1, 2, 5])
        mlflow.sklearn.log_model(regression, name="a", registered_model_name="regression", pip_requirements=["numpy"])
        mlflow.pyfunc.log_model(
            name="b", python_model=Doubler(), registered_model_name="doubler", pip_requirements=["numpy"]
        )
"""


def start_services(host, disk, head_ip):
    """Return the variables that reach the store."""
    credentials = {"AWS_ACCESS_KEY_ID": "testing", "AWS_SECRET_ACCESS_KEY": "testing-secret"}
    (disk / "nginx.conf").write_text(PROXY_CONFIG.format(ip=head_ip))
    host.run(
        f"""set -e; cd /tmp; mkdir -p data/models
        MINIO_ROOT_USER=testing MINIO_ROOT_PASSWORD=testing-secret MINIO_UPDATE=off MINIO_BROWSER=off \
            minio server --address :9000 data >minio.log 2>&1 &
        openssl req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out certificate.pem -subj /CN=proxy \
            -addext subjectAltName=IP:{host.ip}
        nginx -e /tmp/nginx.log -c /tmp/nginx.conf >/dev/null 2>&1"""
    )
    wait_until(lambda: host.run("curl -s -w %{http_code} 127.0.0.1:9000/minio/health/cluster; true") == "200")
    return credentials


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    skip_unless(all(map(shutil.which, ("minio", "nginx", "openssl", "curl"))), "needs minio, nginx, openssl and curl")
    directory = tmp_path_factory.mktemp("lab")
    with Network() as network:
        hosts = {name: network.add_host(name, directory / name) for name in ("head", "small", "large", "services")}
        lab = SimpleNamespace(network=network, directory=directory, **hosts)
        lab.credentials = start_services(lab.services, directory / "services", lab.head.ip)
        lab.head_variables = lab.credentials | {"AWS_ENDPOINT_URL": f"http://{lab.services.ip}:9000"}
        lab.printed = lab.head.run(
            f"cortexgrid-nb head --store s3://models/grid --host {lab.head.ip}", **lab.head_variables
        )
        lab.join_command = re.search(r"^ +(.* cortexgrid-nb join .*)", lab.printed, re.MULTILINE)[1]
        lab.small.run(f"{lab.join_command} --simulate 12,24", **lab.credentials)

        exports = dict(shlex.split(line)[0].split("=", 1) for line in re.findall(r"export (.*)", lab.printed))
        exports = {k: v.replace(f"http://{lab.head.ip}", f"https://{lab.services.ip}") for k, v in exports.items()}
        lab.laptop = network.add_host("laptop")
        lab.laptop.environment |= exports | lab.credentials | {"JUPYTERHUB_USER": "tester"}
        lab.laptop.environment["CORTEXGRID_HOME"] = str(directory / "laptop")
        lab.laptop.environment["REQUESTS_CA_BUNDLE"] = str(directory / "services" / "certificate.pem")
        variables = [f"{name}={value}" for name, value in lab.laptop.environment.items()]
        lab.kernel = Kernel(directory, {}, [*lab.laptop.prefix, f"--wd={directory}", "env", "-i", *variables])
        network.callback(lab.kernel.stop)
        lab.kernel.run("""
            %load_ext cortexgrid_nb
            import os, socket, time, requests, cortexgrid_nb as cg
            open("weights.txt", "w").write("trained")
            grid = cg.connect()
        """)
        lab.kernel.run(WORKER_CELL.format(name="first", vram_gb=20, edit=1))
        yield lab


def wait_for_tiers(lab, expected_gib):
    def get_tiers():
        return [mib // 1024 for mib in lab.kernel.value("grid.vram_tiers()")]

    wait_until(lambda: get_tiers() == expected_gib, 240, get_tiers)


@pytest.mark.slow
def test_kernel_uses_the_cluster_through_a_tls_proxy(lab):
    kernel = lab.kernel
    wait_for_tiers(lab, [12, 24])
    assert kernel.value("first.client.describe(), list(first.client.count())") == (["small", "trained", 1], [0, 1, 2])
    assert kernel.value("first.url").startswith(f"https://{lab.services.ip}:8000/")
    assert kernel.value("[placement.node_name for placement in first.placements()]") == ["small-2"]
    pid, parent_command = kernel.value("first.client.get_process()")
    assert "fork_server.py\0--serve" in parent_command
    server_maps = Path(f"/proc/{psutil.Process(pid).ppid()}/maps")
    assert "/sklearn/" not in server_maps.read_text()
    kernel.run("import sklearn")
    wait_until(lambda: "/sklearn/" in server_maps.read_text())

    kernel.run(WORKER_CELL.format(name="first", vram_gb=20, edit=2))
    kernel.run("first.pause()\nresult = await first.async_client.describe()")
    assert kernel.value("result[2], first.client.get_process()[0]") == (2, pid)
    assert kernel.value("requests.get(f'{grid.mlflow_uri}/api/2.0/mlflow/registered-models/search').status_code") == 401
    assert kernel.value("requests.get(f'{grid.ray_url}/api/jobs/').status_code") == 401

    findings = lab.laptop.run("cortexgrid-nb doctor")
    assert re.search(r"node small-2 .*: reads the store", findings)
    assert "speed" not in findings
    assert f"is a node of the cluster at {lab.head.ip}:6379" in lab.small.run("cortexgrid-nb status")
    status = json.loads(lab.head.run("cortexgrid-nb status --json", **lab.head_variables))
    assert [node["name"] for node in status["nodes"]] == ["head", "small-1", "small-2"]
    assert "already a node of the cluster" in lab.small.run("cortexgrid-nb up", check=False)


@pytest.mark.slow
def test_mlflow_command_line_serves_logged_models_from_s3(lab):
    lab.kernel.run(LOG_MODELS_CELL)
    assert lab.kernel.value("mlflow.last_active_run().info.artifact_uri").startswith("mlflow-artifacts:")
    for name in ("regression", "doubler"):
        target = f"-t cortexgrid --name {name}"
        assert "is created" in lab.laptop.run(f"mlflow deployments create {target} -m models:/{name}/1")
        expected = lab.kernel.value(f"mlflow.pyfunc.load_model('models:/{name}/1').predict(frame).tolist()")
        assert lab.kernel.value(f"grid.deployment({name!r}).client.predict(frame).tolist()") == expected
    output = lab.laptop.run(f"mlflow deployments predict {target} --input-path {lab.directory}/input.json")
    assert json.loads(output.splitlines()[-1]) == {"predictions": expected}
    lab.kernel.run("for name in ('regression', 'doubler'): grid.deployment(name).undeploy()")


@pytest.mark.slow
def test_commands_deploy_show_logs_and_undeploy_on_s3(lab):
    path = lab.directory / "greeter.py"
    path.write_text(
        "class Greeter:\n    def __init__(self):\n        print('loaded')\n    def run(self):\n        pass"
    )
    lab.laptop.run(f"cortexgrid-nb deploy {path}:Greeter greeter")
    wait_until(lambda: "loaded" in lab.laptop.run("cortexgrid-nb logs greeter"))
    lab.laptop.run("cortexgrid-nb undeploy greeter")
    assert "is not deployed" in lab.laptop.run("cortexgrid-nb undeploy greeter", check=False)


@pytest.mark.slow
def test_node_joins_and_returns_after_a_partition(lab):
    kernel, large_cell = lab.kernel, WORKER_CELL.format(name="second", vram_gb=60, edit=1)
    with pytest.raises(CellError, match="DoesNotFit"):
        kernel.run(large_cell)
    wrong_token = re.sub(r"RAY_AUTH_TOKEN=\w+", "RAY_AUTH_TOKEN=wrong", lab.join_command)
    assert "refused the token" in lab.large.run(wrong_token, check=False, **lab.credentials)
    assert "cannot read store=s3://models/grid" in lab.large.run(lab.join_command, check=False)
    assert lab.large.list_processes() == []

    profile = "[default]\n" + "".join(f"{name.lower()}={value}\n" for name, value in lab.credentials.items())
    lab.large.run(f"mkdir -p ~/.aws && printf %s {shlex.quote(profile)} >~/.aws/credentials")
    lab.large.run(f"{lab.join_command} --simulate 80")
    wait_for_tiers(lab, [12, 24, 80])
    kernel.run(large_cell)
    kernel.run("""
        %%cortexgrid_serve caller --vram-gb 4 --as caller
        class Caller:
            def run(self):
                return socket.gethostname(), second.client.describe()[0]
    """)
    assert list(kernel.value("caller.client.run()")) == ["small", "large"]

    lab.network.set_connected(lab.large, False)
    assert kernel.value("first.client.describe()[0]") == "small"
    wait_for_tiers(lab, [12, 24])
    assert kernel.value("second.phase") != "running"
    lab.network.set_connected(lab.large, True)
    wait_for_tiers(lab, [12, 24, 80])
    assert list(kernel.value("caller.client.run()")) == ["small", "large"]
    wait_until(lambda: "is a node of the cluster" in lab.large.run("cortexgrid-nb status; true"))
    kernel.run("import asyncio\nin_flight = asyncio.get_running_loop().run_in_executor(None, second.client.sleep, 8)")
    wait_until(lambda: kernel.value("'sleeping' in second.logs()"))
    assert "Stopped a node of the cluster" in lab.large.run("cortexgrid-nb down")
    kernel.run("hostname = await in_flight")
    assert kernel.value("hostname") == "large"
    assert lab.large.list_processes() == []


@pytest.mark.slow
def test_head_and_node_recover_after_a_reboot(lab):
    call = "requests.post(f'{url}/describe', headers=headers).json()[:2]"
    lab.kernel.run("url, headers = first.url, dict(first.headers)")
    lab.head.kill_processes()
    assert "cortexgrid-nb head` starts it again" in lab.head.run("cortexgrid-nb status", check=False)
    printed = lab.head.run("cortexgrid-nb head", **lab.head_variables)
    assert printed.partition("\nOn each")[2] == lab.printed.partition("\nOn each")[2]
    wait_for_tiers(lab, [12, 24])  # the node joins again by itself
    assert lab.kernel.value(call) == ["small", "trained"]
    assert lab.kernel.value("'first' in [model.family for model in cg.list_models()]")

    lab.small.kill_processes()
    lab.small.run("cortexgrid-nb join", **lab.head_variables)
    wait_until(lambda: lab.kernel.value("requests.post(f'{url}/describe', headers=headers).ok"), 240)
    assert lab.kernel.value(call) == ["small", "trained"]
    assert "Stopped the head" in lab.head.run("cortexgrid-nb down")
    assert lab.head.list_processes() == []


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("head", "needs --store"),
        ("head --store gs://bucket", "must be s3://BUCKET/PREFIX or a directory"),
        ("head --store {directory} --host 0.0.0.0", "other machines cannot reach"),
        ("head --store {directory} --host 192.0.2.7", "not an IPv4 address or name of this machine"),
        ("join", "give the ADDRESS"),
        ("join 127.0.0.1:port", "must be HOST or HOST:PORT"),
        ("join 127.0.0.1:{port}", "did not respond: Connection refused"),
    ],
)
def test_invalid_command_starts_nothing(command, expected, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("RAY_AUTH_TOKEN", "token")
    assert main(command.format(directory=tmp_path / "store", port=find_free_port()).split()) == 1
    assert expected in capsys.readouterr().err
    assert not (tmp_path / "home").exists()


def test_join_rejects_an_http_port(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("RAY_AUTH_TOKEN", "token")
    with HTTPServer(("127.0.0.1", 0), BaseHTTPRequestHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        exit_code = main(["join", f"127.0.0.1:{server.server_port}"])
        server.shutdown()
    assert exit_code == 1
    assert "is an HTTP server, not Ray's head" in capsys.readouterr().err
    assert not (tmp_path / "home").exists()


def test_head_on_another_host_with_a_shared_home(tmp_path, monkeypatch, capsys):
    home = Home().get_head_home()
    home.path.mkdir(parents=True)
    (scratch := tmp_path / "scratch").mkdir()
    head = Head("127.0.0.1", "127.0.0.1", str(tmp_path / "store"), 6379, 8265, 5000)
    home.write(run := Run("id", (), 8000, str(scratch), ray_address=head.address, head=head))
    monkeypatch.setattr(socket, "gethostname", lambda: "first")
    with home.acquire_ownership():
        monkeypatch.setattr(socket, "gethostname", lambda: "second")
        assert control.find_head_run(Home()) == run
        assert describe_membership() == ""
        assert (main(["head"]), main(["down"])) == (1, 0)
        assert "is running on host 'first'" in capsys.readouterr().err
        with pytest.raises(Conflict, match="running on host 'first'"):
            control.stop_grid(home)
        assert scratch.exists()
    assert control.find_head_run(Home()) is None
