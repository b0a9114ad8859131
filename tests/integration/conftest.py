import contextlib
import os
import shutil
import uuid

import mlflow
import pytest

from cortexgrid_nb import api  # noqa: F401  (installs the presenter)
from cortexgrid_nb.registry.models import Registry
from cortexgrid_nb.store.store import Store


@pytest.fixture(scope="session")
def empty_database(tmp_path_factory):
    path = tmp_path_factory.mktemp("mlflow") / "mlflow.db"
    with contextlib.chdir(path.parent):
        mlflow.MlflowClient(f"sqlite:///{path}", f"sqlite:///{path}").search_registered_models()
    return path


@pytest.fixture(params=["directory", pytest.param("s3", marks=pytest.mark.cluster)])
def registry(request, tmp_path, monkeypatch, empty_database):
    uri = str(tmp_path / "store")
    if request.param == "s3":
        uri = f"s3://models/{uuid.uuid4().hex}"
        for name, value in request.getfixturevalue("s3").variables.items():
            monkeypatch.setenv(name, value)
    database = f"sqlite:///{shutil.copy(empty_database, tmp_path)}"
    monkeypatch.setenv("MLFLOW_TRACKING_URI", database)
    yield Registry(database, Store(uri), tmp_path / "home" / "cache")
    mlflow.end_run()


@pytest.fixture
def weights(tmp_path):
    directory = tmp_path / "weights"
    directory.mkdir()
    (directory / "base.bin").write_bytes(os.urandom(9 * 2**20))
    (directory / "head.bin").write_bytes(b"first")
    return directory
