"""Several users: an MLflow server with authentication, and a directory store that two Unix users write."""

import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import mlflow
import pytest
import requests
from programs.doubler import Doubler
from support import skip_unless
from support.registries import list_blobs, read_directory
from support.servers import create_mlflow_server

import cortexgrid_nb as cg
from cortexgrid_nb.registry.models import Registry
from cortexgrid_nb.store.store import Store

GROUP_ID = 61000
# The imports come first, since the users may have no access to this checkout or its environment.
STORE_USER_SCRIPT = f"""
import hashlib, io, os, sys
from cortexgrid_nb.registry.garbage import collect_garbage
from cortexgrid_nb.store.store import Store
from cortexgrid_nb.store.versions import Contents
Store(sys.argv[3]).write("warm-up.json", Contents(1, "", "", None))
collect_garbage(Store(sys.argv[3]))
user_id, store = int(sys.argv[1]), Store(sys.argv[2])
os.umask(0o022)
os.setgroups([{GROUP_ID}])
os.setgid(user_id)
os.setuid(user_id)
freed_count, _ = collect_garbage(store)
data = sys.argv[1].encode()
digest = hashlib.sha256(data).hexdigest()
store.put_blob(digest, io.BytesIO(data), len(data), lambda _: None)
store.write(f"versions/m__a__r/{{user_id}}.json", Contents(1, "", "", None, uploading=("0" * 64,)))
store.set_secret(sys.argv[1], "value")
print(freed_count, len(store.read_all("versions/", Contents)), len(store.read_all("secrets/", str)))
"""


def test_two_unix_users_share_a_directory_store(tmp_path):
    skip_unless(os.getuid() == 0, "changing the user id needs root")
    root = Path(tempfile.mkdtemp(dir="/tmp"))
    try:
        os.chown(root, 0, GROUP_ID)
        root.chmod(0o770)
        commands = [[sys.executable, "-c", STORE_USER_SCRIPT, user, root, tmp_path] for user in ("61001", "61002")]
        assert [subprocess.check_output(command, text=True) for command in commands] == ["0 1 1\n", "1 2 2\n"]
        assert not any(path.stat().st_mode & 0o007 for path in root.rglob("*"))
    finally:
        shutil.rmtree(root)


@pytest.mark.cluster
@pytest.mark.slow
def test_non_admin_users_with_basic_auth(tmp_path, weights, monkeypatch, empty_database):
    password = secrets.token_hex(12)
    with create_mlflow_server(tmp_path / "mlflow", admin_password=password) as server:
        server.wait()

        def create_registry(user):
            account = {"username": user, "password": password}
            url = f"{server.url}/api/2.0/mlflow/users/create"
            requests.post(url, json=account, auth=("admin", password), timeout=30).raise_for_status()
            uri = server.url.replace("://", f"://{user}:{password}@")
            return Registry(uri, Store(str(tmp_path / "store")), tmp_path / user / "cache")

        alice, bob = create_registry("alice"), create_registry("bob")
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{shutil.copy(empty_database, tmp_path)}")
        with mlflow.start_run(run_name="r") as run:  # in another tracking store
            assert alice.save_model(weights, Doubler, "m", "a").phase == "ready"
        assert read_directory(bob.load_model("m", "a", "r")) == read_directory(weights)
        with pytest.raises(cg.ServiceError, match="may not add a version") as raised:
            bob.import_model(weights, Doubler, "m", "a")
        assert password not in str(raised.value)
        assert bob.import_model(weights, Doubler, "m", "b").phase == "ready"
        assert bob.gc() == (0, 0)
        alice.delete_models_for_run(run.info.run_id)
        mlflow.MlflowClient(bob.versions.uri, bob.versions.uri).delete_model_version("m__b", "1")
        alice.gc()
        assert list_blobs(alice) == {}
