"""A pytest plugin for the notebooks that nbval runs."""

import json

import pytest

from cortexgrid_nb.client.connection import create_local_grid
from cortexgrid_nb.local import control
from cortexgrid_nb.local.home import Home
from support import download_from_hub


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.suffix == ".ipynb":
            item.add_marker(pytest.mark.cluster)
            item.add_marker(pytest.mark.slow)
            if json.loads(item.path.read_text())["metadata"].get("heavy"):
                item.add_marker(pytest.mark.heavy)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """A tutorial that needs the hub names the model and its files in its metadata."""
    if item.path.suffix == ".ipynb" and not hasattr(item.parent, "has_files"):
        if expected := json.loads(item.path.read_text())["metadata"].get("needs_from_hub"):
            download_from_hub(*expected)
        item.parent.has_files = True


def pytest_runtest_teardown(item, nextitem):
    """The quickstart leaves its model deployed; each tutorial's outputs are those of an empty, stopped grid."""
    if item.path.suffix == ".ipynb" and (nextitem is None or nextitem.path != item.path):
        home = Home(item.path.parent / ".grid")
        if run := control.find_active_run(home):
            grid = create_local_grid(home, run)
            for status in grid.list_deployed_models():
                grid.undeploy_model(status.family, status.suffix, status.run_name)
            control.stop_grid(home)


def pytest_sessionfinish(session):
    """In case a tutorial failed before its last cell."""
    control.stop_grid(Home(session.config.rootpath / "notebooks" / ".grid"))
