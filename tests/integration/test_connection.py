"""What connecting does to the user's MLflow state, to credentials, and to other grids."""

import contextlib
import shutil
import socket
import threading
import traceback
from http.server import BaseHTTPRequestHandler, HTTPServer
from unittest.mock import Mock

import mlflow
import pytest
from programs.doubler import Doubler

import cortexgrid_nb as cg
from cortexgrid_nb.cli.main import main
from cortexgrid_nb.client import connection
from cortexgrid_nb.client.controller_client import ControllerClient
from cortexgrid_nb.local import control
from cortexgrid_nb.local.home import Home, Run
from cortexgrid_nb.notebook.presenter import NotebookPresenter
from cortexgrid_nb.protocol.dashboard import Dashboard
from cortexgrid_nb.registry.models import Registry
from cortexgrid_nb.store.documents import CREDENTIAL_KEY
from cortexgrid_nb.store.store import Store


@pytest.fixture
def connect_without_ray(tmp_path, monkeypatch, empty_database):
    """Connects to a local grid that has a registry and a store, but no processes."""
    monkeypatch.setattr(control, "start_grid", lambda *_: Run("id", (), 0, ""))

    def connect(name):
        (tmp_path / name).mkdir()
        shutil.copy(empty_database, tmp_path / name)
        monkeypatch.setenv("CORTEXGRID_HOME", str(tmp_path / name))
        return cg.connect()

    return connect


@pytest.fixture
def refusing_address():
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{bound.getsockname()[1]}"


def test_connect_keeps_tracking_store_of_active_run(connect_without_ray, tmp_path, weights, empty_database):
    shutil.copy(empty_database, tmp_path)
    with contextlib.chdir(tmp_path), mlflow.start_run(run_name="r") as run:
        grid = connect_without_ray("grid")
        mlflow.log_metric("loss", 1)
        assert mlflow.get_run(run.info.run_id).data.metrics == {"loss": 1}
        assert grid.save_model(weights, Doubler, "m", "a").run_id == run.info.run_id
    grid.delete_models_for_run(run.info.run_id)
    assert grid.list_models() == []


def test_model_card_uses_the_grid_of_its_model(connect_without_ray, weights, monkeypatch):
    first_grid = connect_without_ray("first")
    saved = first_grid.import_model(weights, Doubler, "m", "a")
    second_grid = connect_without_ray("second")
    monkeypatch.setattr(connection, "get_last_grid", lambda: second_grid)
    monkeypatch.setattr("cortexgrid_nb.notebook.presenter._has_browser", lambda: True)
    monkeypatch.setattr("cortexgrid_nb.notebook.widgets.panel.Frame", Mock())
    monkeypatch.setattr("cortexgrid_nb.notebook.widgets.model_card.ModelCard", model_card := Mock())
    NotebookPresenter().show_object(saved)
    model_card.assert_called_once_with(first_grid, saved)


@pytest.mark.parametrize("password", ["hunter2", "p@hunter2", "p/hunter2"])
def test_errors_and_doctor_hide_passwords(password, refusing_address, tmp_path, monkeypatch, capsys):
    location = f"user:{password}@{refusing_address}"
    settings = {"ray_url": f"http://{location}", "mlflow_uri": f"http://{location}", "store": str(tmp_path)}
    settings["serve_url"] = f"http://{refusing_address}"

    def list_models(uri):
        return Registry(uri, Store(str(tmp_path)), tmp_path / "cache").list_models()

    for call in [
        lambda: list_models(f"http://{location}"),
        lambda: list_models(f"unknown://{location}/db"),
        lambda: list_models(f"unknown://{refusing_address}/db?password={password}"),
        lambda: Dashboard(f"http://{location}").request("GET", "/"),
        lambda: Store(f"s3://{location}"),
        lambda: Store(f"ftp://{location}"),
        lambda: cg.connect(**settings | {"ray_url": f"ray://{location}"}),
        lambda: cg.connect(**settings | {"serve_url": f"http://{location}"}),
    ]:
        with pytest.raises(cg.CortexGridError) as raised:
            call()
        assert "hunter2" not in "".join(traceback.format_exception(raised.value))
    assert "hunter2" not in repr(connection.find_configured_cluster(**settings))
    for name, value in settings.items():
        monkeypatch.setenv(f"CORTEXGRID_{name.upper()}", value)
    assert main(["doctor"]) == 1
    output = capsys.readouterr().out
    assert "MLflow" in output
    assert "hunter2" not in output


def test_second_host_cannot_start_or_stop_the_grid(grid, shared_home, monkeypatch):
    """Another host sees the same files, and none of the processes."""
    with monkeypatch.context() as patch:
        patch.setattr(control, "find_supervisor", lambda run: None)
        patch.setattr(control, "_clean_up_run", lambda run: False)
        patch.setattr(control, "_start_supervisor", lambda *_: pytest.fail("a second grid was started"))
        patch.setattr("cortexgrid_nb.local.home.LOCK_RELEASE_TIMEOUT_S", 0)
        for call in (cg.connect, lambda: control.stop_grid(Home())):
            with pytest.raises(cg.Conflict, match=f"running on host '{socket.gethostname()}'"):
                call()


@pytest.mark.parametrize("status", [200, 401, 404])
def test_another_service_at_serve_url_does_not_receive_the_credential(status, tmp_path):
    received = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            received.append(self.headers["Authorization"].strip())
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(status)
            self.end_headers()

    (store := Store(str(tmp_path))).write(CREDENTIAL_KEY, "secret")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        with pytest.raises(cg.ServiceError, match=f"status {status}"):
            ControllerClient(f"http://127.0.0.1:{server.server_port}", store, "").hello()
    assert received == ["Bearer"]


def test_client_that_cannot_list_endpoints_reports_no_call():
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(502)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/r/a/b/c"
        with pytest.raises(cg.ServiceError, match=r"did not list its endpoints: status 502$"):
            cg.Client(url).run()
        with pytest.raises(cg.WaitTimeout, match=r"did not list its endpoints within timeout=0\.1 s$"):
            cg.Client(url, timeout=0.1).run()
    with pytest.raises(cg.InvalidRequest, match="url must be a model's URL"):
        cg.Client("http://127.0.0.1:8000x/r/a/b/c")
