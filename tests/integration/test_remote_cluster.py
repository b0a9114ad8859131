"""A cluster that someone else runs: `ray start` with Ray's defaults, an MLflow server and S3.

CORTEXGRID_TEST_NODE_ENV names a virtual environment that has only ray[serve] and boto3.
"""

import contextlib
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import requests
from packaging.version import Version
from support import CellError, skip_unless, wait_until
from support.releases import deploy_with_release
from support.servers import S3, RayHead, create_mlflow_server

import cortexgrid_nb as cg
from cortexgrid_nb.cli.main import main
from cortexgrid_nb.client import bootstrap
from cortexgrid_nb.client.history import History
from cortexgrid_nb.protocol.dashboard import Dashboard
from cortexgrid_nb.runtime.ports import find_free_port

pytestmark = [pytest.mark.cluster, pytest.mark.slow]
NODE_ENV = os.environ.get("CORTEXGRID_TEST_NODE_ENV")
ECHO = "class Echo:\n    def run(self):\n        return {}"


@pytest.fixture(scope="module")
def services(tmp_path_factory):
    directory = tmp_path_factory.mktemp("services")
    with (
        create_mlflow_server(directory / "mlflow") as mlflow,
        S3(directory / "s3") as s3,
    ):
        yield mlflow.wait(), s3


@contextlib.contextmanager
def cluster(directory, services, token, **options):
    mlflow, s3 = services
    with RayHead(directory, NODE_ENV or sys.prefix, s3.variables, token, **options) as head:
        head.wait().variables = s3.variables | {
            "CORTEXGRID_RAY_URL": head.ray_url,
            "CORTEXGRID_SERVE_URL": head.serve_url,
            "CORTEXGRID_MLFLOW_URI": mlflow.url,
            "CORTEXGRID_STORE": f"s3://models/{directory.name}",
            "RAY_AUTH_TOKEN": head.token,
        }
        yield head


@pytest.fixture(scope="module")
def head(tmp_path_factory, services):
    with cluster(tmp_path_factory.mktemp("head"), services, token=True) as head:
        yield head


def configure(monkeypatch, head):
    for name, value in head.variables.items():
        monkeypatch.setenv(name, value)


def create_other_application(directory):
    (directory / "theirs.py").write_text(
        "import threading\nfrom ray import serve\n@serve.deployment(ray_actor_options={'num_cpus': 0})\n"
        "async def hello():\n"
        "    is_own_thread = 'AsyncIO' not in threading.current_thread().name\n"
        "    return 'theirs, on its own thread' if is_own_thread else 'theirs'\napp = hello.bind()"
    )
    runtime_env = {"env_vars": {"PYTHONPATH": str(directory)}}
    return {"name": "theirs", "route_prefix": "/theirs", "import_path": "theirs:app", "runtime_env": runtime_env}


def put_applications(head, applications):
    http_options = {"host": "127.0.0.1", "port": int(head.serve_url.rpartition(":")[2])}
    headers = {"Authorization": f"Bearer {head.token}"} if head.environment["RAY_AUTH_MODE"] == "token" else {}
    config = {"http_options": http_options, "applications": applications}
    requests.put(f"{head.ray_url}/api/serve/applications/", json=config, headers=headers).raise_for_status()


def test_kernel_deploys_to_nodes_that_lack_this_package_and_another(head, kernels, tmp_path):
    skip_unless(NODE_ENV, "CORTEXGRID_TEST_NODE_ENV is not set")
    for module in ("cortexgrid_nb", "joblib"):
        assert subprocess.run(
            [f"{NODE_ENV}/bin/python", "-I", "-c", f"import {module}"], capture_output=True
        ).returncode
    kernel = kernels(**head.variables)
    kernel.run("""
        %load_ext cortexgrid_nb
        import joblib, os, shutil, cortexgrid_nb as cg
        os.mkdir("weights")
        joblib.dump({"a": 1}, "weights/table.joblib")
    """)
    printed = kernel.run("""
        %%cortexgrid_serve lookup --weights weights --vram-gb 4 --as served
        class Lookup:
            def __init__(self, weights):
                self.table = joblib.load(weights / "table.joblib")
            def get(self, key: str):
                return [self.table[key], joblib.__version__]
    """)
    assert "Starting the grid's controller" in printed
    kernel.run("shutil.rmtree('weights')")
    assert kernel.value("served.client.get('a')") == [1, kernel.value("joblib.__version__")]
    assert kernel.value("served.pause(unload=True), served.phase, served.client.get('a')[0]") == (None, "paused", 1)
    with pytest.raises(CellError, match="is deployed; undeploy it first"):
        kernel.run("cg.delete_model('lookup', 'default', 'tester')")
    kernel.run("served.undeploy(); cg.delete_model('lookup', 'default', 'tester')")
    assert kernel.value("cg.model_registry_status('lookup', 'default', 'tester'), len(cg.list_deployed_models())") == (
        None,
        0,
    )


def test_models_respond_through_outages_and_mistyped_serve_url(head, services, nb, monkeypatch, capsys):
    configure(monkeypatch, head)
    served = nb.serve("steady", ECHO.format(1))
    assert main(["doctor"]) == 0
    assert "note" not in re.sub("note +Python.*", "", capsys.readouterr().out)

    for server, name in zip(services, ("MLflow", "S3"), strict=True):
        if "moto.server" in server.command:  # it would forget what it holds
            continue
        server.stop()
        assert served.client.run() == 1
        with pytest.raises(cg.ServiceError, match=name):
            nb.serve("steady", ECHO.format(2))
        served.pause(unload=True)
        assert served.client.run() == 1
        server.start().wait()
    assert nb.serve("steady", ECHO.format(2)).client.run() == 2

    replicas, port = served.placements(), head.serve_url.rpartition(":")[2]
    (controller,) = [process for process in head.processes() if "ray::GridController" in process.cmdline()[0]]
    with pytest.raises(cg.ServiceError, match=f"does not lead to it; Ray Serve listens on port {port}"):
        cg.connect(serve_url=f"http://127.0.0.1:{find_free_port()}")
    assert (controller.is_running(), served.client.run(), served.placements()) == (True, 2, replicas)
    served.undeploy()


def test_fast_paths_need_no_setting_and_later_applications_work(head, nb, monkeypatch, tmp_path):
    def is_fork_server(process):
        return process.cmdline()[2:3] == ["--serve"] and process.pid == os.getsid(process.pid)

    configure(monkeypatch, head)
    cg.connect().controller.preload_modules(["numpy.fft"])
    (server,) = wait_until(lambda: head.processes(is_fork_server))
    wait_until(lambda: "/numpy/fft/" in Path(f"/proc/{server.pid}/maps").read_text())
    served = nb.serve("forked", "import os\n" + ECHO.format("os.getppid()"))
    assert served.client.run() == server.pid
    assert not served.url.startswith(head.serve_url)
    assert requests.post(f"{head.serve_url}{served.ref.route}/run", headers=served.headers).json() == server.pid
    put_applications(head, [create_other_application(tmp_path)])
    wait_until(lambda: requests.get(f"{head.serve_url}/theirs").text == "theirs, on its own thread")
    put_applications(head, [])
    wait_until(lambda: requests.get(f"{head.serve_url}/theirs").status_code == 404)
    assert served.client.run()
    served.undeploy()


def test_versions_keys_history_and_gc_on_s3(head, nb, monkeypatch):
    import mlflow

    configure(monkeypatch, head)
    grid = cg.connect()
    cell = """
        class Reader:
            def __init__(self, weights):
                self.text = (weights / "text.txt").read_text()
            def read(self):
                return self.text
    """
    mlflow.MlflowClient().create_registered_model("text")
    for text in ("first", "second"):
        with mlflow.start_run() as run:
            mlflow.log_text(text, "model/text.txt")
        mlflow.MlflowClient().create_model_version("text", f"{run.info.artifact_uri}/model", run.info.run_id)
        served = nb.serve("reader --weights models:/text/latest", cell)
    served.rollback(version=1)
    headers = {"Authorization": f"Bearer {grid.create_key('alice', models=['reader'])}"}
    assert requests.post(f"{served.url}/read", headers=headers, timeout=60).json() == "first"
    wait_until(lambda: 'caller="alice"' in requests.get(grid.metrics_url, headers=headers, timeout=60).text)
    grid.revoke_key("alice")
    assert requests.post(f"{served.url}/read", headers=headers, timeout=60).status_code == 401

    def list_stored_requests():
        return [(r.caller, r.status_code) for r in History(grid.store, None).list_requests(served.ref, None)]

    wait_until(lambda: list_stored_requests() == [("alice", 200), ("(no valid key)", 401)], what=list_stored_requests)
    served.undeploy()
    assert any(usage.name == "cached bundles and weights" for usage in grid.get_disk_usage())
    assert grid.gc(keep_last=1)[0] > 2
    assert [saved.source for saved in grid.model_versions("reader", "default", "tester")] == ["models:/text/2"]


def test_older_ray_is_refused(head, monkeypatch):
    configure(monkeypatch, head)
    monkeypatch.setattr(bootstrap, "MIN_RAY", Version("99"))
    with pytest.raises(cg.ServiceError, match=r"runs Ray 2\.\d+\.\d+; cortexgrid-nb needs 99 or later"):
        bootstrap.check_ray(Dashboard(head.ray_url))


def test_wrong_token_is_named(head, monkeypatch, capsys):
    configure(monkeypatch, head)
    monkeypatch.setenv("RAY_AUTH_TOKEN", "wrong")
    assert main(["doctor"]) == 1
    assert "FAIL  Ray: Ray at" in capsys.readouterr().out


@pytest.mark.parametrize("release", ["8a6e682", "49953dc"])
def test_upgrade_with_token_off_beside_declarative_applications(tmp_path, services, nb, monkeypatch, capsys, release):
    with cluster(tmp_path / "open", services, token=False) as head:
        configure(monkeypatch, head)
        put_applications(head, [create_other_application(tmp_path)])
        url, headers = deploy_with_release(release, tmp_path)
        cg.connect()
        assert "Upgrading the grid's controller" in capsys.readouterr().out
        assert requests.post(f"{url}/run", headers=headers).json() == 7
        assert cg.connect().deployment("upgraded").placements()[0].vram_mib == 24576
        served = nb.serve("upgraded --vram-gb 20", ECHO.format(1))
        wait_until(lambda: requests.get(f"{head.serve_url}/theirs").text == "theirs, on its own thread")
        assert requests.post(f"{head.serve_url}/r/_grid/get_view", json={}).status_code == 401
        assert served.headers["Authorization"][7:] not in requests.get(f"{head.ray_url}/api/serve/applications/").text
        put_applications(head, [])
        wait_until(lambda: requests.get(f"{head.serve_url}/theirs").status_code == 404)
        assert (served.client.run(), main(["doctor"])) == (1, 0)


def test_half_set_or_unreachable_cluster_is_an_error(monkeypatch, tmp_path):
    closed = f"http://127.0.0.1:{find_free_port()}"
    monkeypatch.setenv("CORTEXGRID_RAY_URL", closed)
    with pytest.raises(cg.InvalidRequest, match=r"half configured; also set serve_url \(or CORTEXGRID_SERVE_URL\)"):
        cg.connect()
    with pytest.raises(cg.ServiceError, match=f"Ray's dashboard at {closed} did not respond"):
        cg.connect(serve_url=closed, mlflow_uri=closed, store=str(tmp_path))
    assert not (tmp_path / "home" / "run.json").exists()


def test_waiting_model_requests_a_node_that_ends_once_it_is_empty(tmp_path, services, nb, monkeypatch):
    with cluster(tmp_path, services, token=True, is_autoscaled=True) as head:
        configure(monkeypatch, head)
        grid = cg.connect()
        assert grid.vram_tiers() == []
        served = nb.serve("elastic --vram-gb 20", ECHO.format(1))
        assert (served.client.run(), grid.vram_tiers()) == (1, [24576])
        served.pause(unload=True)
        wait_until(lambda: not grid.vram_tiers(), 120)
        assert served.client.run() == 1
