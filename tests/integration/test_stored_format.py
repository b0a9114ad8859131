"""What format 1 stored must always open and deploy: a store, and its versions in MLflow."""

import importlib.util
import json
import shutil
from pathlib import Path

import mlflow
import requests

import cortexgrid_nb as cg

SAMPLE = Path(__file__).parents[1] / "data" / "format_1"
EXPECTED_RESULT = [["stored", "v", "hello"], ["SMALL", {"x": 2}, 2, 4, 2, "number"], ["a"], ["?", "!"]]


def test_format_1_opens_and_deploys(own_home):
    shutil.copytree(SAMPLE / "store", own_home.store)
    grid = cg.connect(simulate="12")
    served = grid.deployment("sample")
    response = requests.post(
        f"{served.url}/run", json={"row": {"n": 1}}, headers={"Authorization": "Bearer sample-key"}
    )
    assert response.json() == [2, *EXPECTED_RESULT]
    assert (served.get_view().pinned, grid.controller.get_view().snapshot.policy.idle_after_s) == (True, 3)
    served.rollback()
    assert served.client.run({"n": 1}) == [1, *EXPECTED_RESULT]
    served.undeploy()

    client = mlflow.MlflowClient()
    client.create_registered_model("sample__default")
    for version in json.loads((SAMPLE / "mlflow.json").read_text()):
        client.create_model_version(**version)
    assert [(saved.version, saved.requirements.vram_gb) for saved in grid.list_models()] == [(2, 1)]
    assert grid.registry.gc() == (0, 0)
    grid.gc()
    assert (grid.load_model("sample", "default", "tester") / "table.txt").read_text() == "stored"
    assert grid.deploy_model("sample", "default", "tester").client.run({"n": 1}) == [2, *EXPECTED_RESULT]


def test_complete_sample_opens_and_deploys(own_home):
    sample = SAMPLE.with_name("format_1_complete")
    shutil.copytree(sample / "store", own_home.store)
    stored_run = json.loads((sample / "run.json").read_text())
    shutil.copy(sample / "run.json", own_home.path / "run.json")
    assert own_home.read().serve_url == f"http://127.0.0.1:{stored_run['port']}"
    # The stored process id, port and scratch directory may belong to something else on this machine.
    own_home.write(own_home.read())
    assert json.loads((own_home.path / "run.json").read_text()).items() >= stored_run.items()
    (own_home.path / "run.json").unlink()

    grid = cg.connect(simulate="12")
    policy = grid.controller.get_view().snapshot.policy
    assert (policy.idle_after_s, policy.turn_after_s) == (3, 17)
    served = grid.deployment("complete")
    served.wait()
    assert served.headers["Authorization"] == "Bearer sample-key"
    assert (served.client.get_version(), served.get_view().pinned) == (5, True)
    assert served.client.get_stored() == ["stored", True, True, {"k": "v"}, "hello", {"k": "v"}]
    values = served.client.get_values({"n": 1}, {"text": "a"}, [1, [2]])
    assert values[:10] == [{"n": 1}, "A", [1, [2]], [1, 9], "small", True, True, 6, 8, "number"]
    assert values[10:] == [6, {"a": 1}, ["k"], ["!", "?"], True, True, 28]
    assert served.client.get_public_names() == [*[True] * 6, 2.0, "running", "imported"]
    assert served.client.square(3) == 9
    for version in (3, 1):
        served.rollback()
        assert served.client.get_version() == version

    routes = grid.deployment("routes")
    assert routes.get_view().num_replicas == 2
    response = requests.post(f"{routes.url}/echo", json={"text": "a"}, headers={"Authorization": "Bearer routes-key"})
    assert response.json() == "A"

    client = mlflow.MlflowClient(grid.mlflow_uri, grid.mlflow_uri)
    versions = json.loads((sample / "mlflow.json").read_text())
    for name in {version["name"] for version in versions}:
        client.create_registered_model(name)
    for version in versions:
        client.create_model_version(**version)
    saved = {model.family: model for model in grid.list_models()}
    assert (saved["complete"].version, saved["complete"].owner) == (5, "tester")
    assert saved["complete"].requirements == cg.ModelRequirements(0.25, 0.125, 1, 0.0625)
    assert (saved["failed"].phase, saved["dynamic"].phase) == ("upload_failed", "ready")
    assert saved["interrupted"].phase in ("uploading", "broken")
    assert saved["dynamic"].run_id == next(version["run_id"] for version in versions if version["run_id"])
    grid.gc()
    assert grid.deploy_model("dynamic", "saved", "sample-run").client.run(1) == ["single", 2]
    if importlib.util.find_spec("torch"):
        assert grid.deploy_model("tensor", "default", cg.IMPORTED).client.run() == [0, 2, 4]
