"""Finds the grid to use: the configured cluster, or else the local one."""

import contextlib
import importlib
import os
from dataclasses import dataclass, fields
from functools import partial

from cortexgrid_nb.bundle.distributions import prepare_distribution_index
from cortexgrid_nb.client.bootstrap import ensure_controller
from cortexgrid_nb.client.grid import Grid
from cortexgrid_nb.errors import InvalidRequest, NotFound
from cortexgrid_nb.local import control
from cortexgrid_nb.local.cluster import create_client_variables
from cortexgrid_nb.local.home import Home, Run
from cortexgrid_nb.local.layout import Simulate
from cortexgrid_nb.presentation import get_presenter
from cortexgrid_nb.protocol.dashboard import Dashboard
from cortexgrid_nb.records import SavedModel, redact_credentials
from cortexgrid_nb.registry.versions import find_imported_mlflow
from cortexgrid_nb.store.store import Store

TRACKING_URI_VARIABLE = "MLFLOW_TRACKING_URI"

_last_grid: Grid | None = None
_connected_grids: dict[str, Grid] = {}


@dataclass(frozen=True, repr=False)
class Cluster:
    ray_url: str
    serve_url: str
    mlflow_uri: str
    store: str

    def create_grid(self) -> Grid:
        return Grid(self.serve_url, self.mlflow_uri, Store(self.store), Home().cache, ray_url=self.ray_url)


def find_configured_cluster(**arguments: str | None) -> Cluster | None:
    """From the arguments, then the environment, then the head that runs in `CORTEXGRID_HOME`."""
    names = [field.name for field in fields(Cluster)]
    if not any(arguments.get(name) or os.environ.get(f"CORTEXGRID_{name.upper()}") for name in names):
        _export_head_variables()
    values = {
        name: str(arguments.get(name) or os.environ.get(f"CORTEXGRID_{name.upper()}", "")).strip() for name in names
    }
    if not any(values.values()):
        return None
    if missing := [name for name in names if not values[name]]:
        missing_names = ", ".join(f"{name} (or CORTEXGRID_{name.upper()})" for name in missing)
        raise InvalidRequest(f"the cluster is only half configured; also set {missing_names}")
    for name in ("ray_url", "serve_url"):
        url = values[name] if "://" in values[name] else f"http://{values[name]}"
        if not url.startswith(("http://", "https://")):
            raise InvalidRequest(
                f"{name} must be an HTTP address such as http://head:8265, not {redact_credentials(url)!r}"
            )
        values[name] = url.rstrip("/")
    if "@" in values["serve_url"]:
        raise InvalidRequest("serve_url cannot contain credentials: the Authorization header carries the model's key")
    return Cluster(**values)


def _export_head_variables() -> None:
    if (run := control.find_head_run(home := Home())) and run.head:
        variables = create_client_variables(home.get_head_home(), run, run.head)
        os.environ.update({name: value for name, value in variables.items() if not os.environ.get(name)})


def connect(
    *,
    simulate: Simulate | None = None,
    ray_url: str | None = None,
    serve_url: str | None = None,
    mlflow_uri: str | None = None,
    store: str | None = None,
) -> Grid:
    """The configured cluster, else the local grid, which is started if need be.

    `simulate` lists the local grid's nodes in GiB per GPU, as in `[12, 24, "2x80"]`. It always means the
    local grid, whatever the environment says.
    """
    global _last_grid
    arguments = {"ray_url": ray_url, "serve_url": serve_url, "mlflow_uri": mlflow_uri, "store": store}
    if simulate is not None and any(arguments.values()):
        raise InvalidRequest("`simulate` is for the local grid; leave it out to use a cluster")
    _disable_telemetry()
    report_progress = get_presenter().report_progress
    if simulate is None and (cluster := find_configured_cluster(**arguments)):
        grid = cluster.create_grid()
        dashboard, prepare = Dashboard(cluster.ray_url), partial(prepare_first_deploy, grid.mlflow_uri)
        ensure_controller(grid.controller, dashboard, grid.serve_url, grid.store.uri, report_progress, prepare)
        grid.controller.switch_to_router()
    else:
        home = Home()
        prepare = partial(prepare_first_deploy, home.mlflow_uri)
        grid = create_local_grid(home, control.start_grid(home, simulate, report_progress, prepare))
    _set_tracking_uri(grid)
    _connected_grids[grid.registry.grid_id] = grid
    _last_grid = grid
    return grid


def create_local_grid(home: Home, run: Run) -> Grid:
    _disable_telemetry()
    store = Store(str(home.store))

    def find_serve_url() -> str | None:
        active_run = control.find_active_run(home)
        return active_run.serve_url if active_run else None

    return Grid(
        run.serve_url,
        home.mlflow_uri,
        store,
        home.cache,
        is_up=lambda: control.find_active_run(home) is not None,
        find_serve_url=find_serve_url,
    )


def get_last_grid() -> Grid:
    """Return the grid last connected. Connect if there is none, or if it has stopped."""
    return _last_grid if _last_grid and _last_grid.may_be_up() else connect()


def find_last_grid() -> Grid | None:
    return _last_grid


def get_source_grid(saved: SavedModel) -> Grid:
    """Return the grid that `saved` came from."""
    if saved.grid_id not in _connected_grids:
        raise NotFound(f"{saved.ref} came from a grid that this process has not connected to")
    return _connected_grids[saved.grid_id]


def _set_tracking_uri(grid: Grid) -> None:
    """Log the user's runs to the grid's MLflow, unless the user has a tracking URI, an experiment or an active run."""
    if os.environ.get(TRACKING_URI_VARIABLE) not in (None, _last_grid and _last_grid.mlflow_uri):
        return
    mlflow = find_imported_mlflow()
    # `mlflow.set_experiment` sets this variable to an id that is valid only in the current tracking store.
    if mlflow and (mlflow.active_run() or os.environ.get("MLFLOW_EXPERIMENT_ID")):
        return
    os.environ[TRACKING_URI_VARIABLE] = grid.mlflow_uri


def _disable_telemetry() -> None:
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")


def prepare_first_deploy(mlflow_uri: str) -> None:
    """This takes about two seconds, so it overlaps the grid's start. No other thread may import meanwhile."""
    importlib.import_module("mlflow")
    for store in () if mlflow_uri.startswith("http") else ("model_registry", "tracking", "tracing"):
        with contextlib.suppress(ModuleNotFoundError):  # MLflow's layout is not public
            importlib.import_module(f"mlflow.store.{store}.sqlalchemy_store")
    prepare_distribution_index()
    get_presenter().prepare_displays()


def find_existing_grid() -> Grid | None:
    """The grid last connected, the configured cluster or the running local grid. It starts nothing."""
    if _last_grid and _last_grid.may_be_up():
        return _last_grid
    if cluster := find_configured_cluster():
        return cluster.create_grid()
    return find_local_grid()


def find_local_grid() -> Grid | None:
    run = control.find_active_run(home := Home())
    return create_local_grid(home, run) if run else None
