import os

import pytest
from support import Kernel, Notebook

import cortexgrid_nb as cg
from cortexgrid_nb.client import connection
from cortexgrid_nb.local import control
from cortexgrid_nb.local.home import Home
from cortexgrid_nb.placement.snapshot import Policy

# No test may reach the developer's own cluster, or any outside host.
for name in ("RAY_URL", "SERVE_URL", "MLFLOW_URI", "STORE"):
    os.environ.pop(f"CORTEXGRID_{name}", None)
os.environ.pop("MLFLOW_TRACKING_URI", None)
os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", AWS_EC2_METADATA_DISABLED="true", JUPYTERHUB_USER="tester")


def pytest_itemcollected(item):
    fixtures = set(getattr(item, "fixturenames", ()))
    if fixtures & {"shared_home", "own_home", "s3"}:
        item.add_marker(pytest.mark.cluster)
    if "open_tab" in fixtures or item.get_closest_marker("heavy"):
        item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True)
def private_home(request, tmp_path, monkeypatch):
    if "shared_home" not in request.fixturenames:
        monkeypatch.setenv("CORTEXGRID_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(connection, "_last_grid", None)
    yield
    os.environ.pop("MLFLOW_TRACKING_URI", None)
    control.stop_grid(Home(tmp_path / "home"))


@pytest.fixture
def own_home(tmp_path):
    """For tests that start, stop or break a grid."""
    return Home(tmp_path / "home")


@pytest.fixture(scope="session")
def shared_home(tmp_path_factory):
    home = Home(tmp_path_factory.mktemp("shared") / "home")
    yield home
    control.stop_grid(home)


@pytest.fixture
def grid(shared_home, private_home, monkeypatch):
    """An empty grid of 12, 24 and 2 x 24 GiB, on which a model is idle after a third of a second."""
    monkeypatch.setenv("CORTEXGRID_HOME", str(shared_home.path))
    grid = cg.connect(simulate="12,24,2x24")
    grid.configure(idle_after_s=0.3, turn_after_s=30)
    yield grid
    models = [model.ref for model in grid.controller.get_view().models.values()]
    for ref in models:
        grid.controller.undeploy_model(ref, force=True)
    for ref in models:
        grid.undeploy_model(ref.family, ref.suffix, ref.run_name)
    grid.controller.update_policy(vars(Policy()))


@pytest.fixture
def nb(tmp_path):
    with Notebook(tmp_path / "notebook") as notebook:
        yield notebook


@pytest.fixture
def kernels(tmp_path):
    """Starts real kernels."""
    started = []

    def start(**environment):
        started.append(kernel := Kernel(tmp_path, environment))
        return kernel

    yield start
    for kernel in started:
        kernel.stop()


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    from support.servers import S3

    with S3(tmp_path_factory.mktemp("s3")) as server:
        yield server
