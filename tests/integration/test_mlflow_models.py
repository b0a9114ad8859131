"""MLflow's models and the Hugging Face hub as sources, and the `mlflow.deployments` plugin."""

import json
import subprocess
import sys
import types
import uuid

import mlflow
import numpy as np
import pandas as pd
import pytest
import requests
from mlflow.deployments import get_deploy_client
from sklearn.linear_model import LinearRegression
from support import download_from_hub, wait_until

import cortexgrid_nb as cg
from cortexgrid_nb.registry.sources import download_source, parse_source, select_hub_files

FRAME = pd.DataFrame({"a": [1.5, 2.5, 4.5], "b": [0.5, 3.5, 1.5]})
SCALER = """
import mlflow
class Scaler(mlflow.pyfunc.PythonModel):
    def predict(self, context, model_input, params=None):
        return model_input * params["factor"]
mlflow.models.set_model(Scaler())
"""


def log_regression(name, target):
    """The requirements are given, since MLflow takes several seconds to infer them."""
    with mlflow.start_run():
        mlflow.log_metric("rows", len(target))
        return mlflow.sklearn.log_model(
            LinearRegression().fit(FRAME, target),
            name="model",
            signature=mlflow.models.infer_signature(FRAME, np.array(target)),
            registered_model_name=name,
            pip_requirements=["scikit-learn"],
        )


@pytest.mark.slow
def test_pyfunc_models_match_load_model(grid, nb):
    logged = log_regression("regression", [1.0, 2.0, 3.5])
    mlflow.MlflowClient().set_registered_model_alias("regression", "champion", "1")
    expected = mlflow.pyfunc.load_model("models:/regression/1").predict(FRAME)
    served = grid.deploy("models:/regression@champion", "pyfunc/regression")
    np.testing.assert_array_equal(served.client.predict(FRAME), expected, strict=True)
    saved = grid.model_registry_status("pyfunc", "regression", "tester")
    assert (saved.source, grid.get_run_metrics(saved)) == ("models:/regression/1", {"rows": 3})

    def invoke(content_type, body):
        headers = served.headers | {"Content-Type": content_type}
        return requests.post(f"{served.url}/invocations", data=body, headers=headers, timeout=60)

    split = json.dumps({"dataframe_split": FRAME.to_dict("split")})
    assert invoke("application/json", split).json() == {"predictions": expected.tolist()}
    assert invoke("text/csv", FRAME.to_csv(index=False)).json() == {"predictions": expected.tolist()}
    rejected = invoke("text/csv", "a\n1.5\n")
    assert (rejected.status_code, "missing inputs ['b']" in rejected.json()["message"]) == (400, True)
    assert requests.post(f"{served.url}/invocations", data=split, timeout=60).status_code == 401

    loader = nb.serve(
        f"pyfunc/loader --weights runs:/{logged.run_id}/model",
        """
        import mlflow.sklearn
        class Loader:
            def __init__(self, weights):
                self.models = [mlflow.sklearn.load_model(uri) for uri in (str(weights), "models:/regression/1")]
            def predict(self, frame):
                return [model.predict(frame).tolist() for model in self.models]
        """,
    )
    assert loader.client.predict(FRAME) == [expected.tolist()] * 2
    loader.undeploy()

    mlflow.MlflowClient().delete_registered_model("regression")
    served.pause(unload=True)
    np.testing.assert_array_equal(served.client.predict(FRAME), expected)
    with pytest.raises(cg.NotFound, match="MLflow has no models:/regression/1"):
        grid.deploy("models:/regression/1", "pyfunc/regression")
    with pytest.raises(cg.NotFound, match="absent"):
        grid.deploy(f"runs:/{logged.run_id}/absent", "pyfunc/regression")


@pytest.mark.slow
def test_mlflow_command_line_drives_the_plugin(grid, nb):
    nb.write({"scaler.py": SCALER, "input.json": FRAME.to_json()})
    with mlflow.start_run():
        signature = mlflow.models.infer_signature(FRAME, FRAME, {"factor": 2.0})
        logged = mlflow.pyfunc.log_model(
            name="scaler", python_model="scaler.py", signature=signature, pip_requirements=["humanize==4.9.0"]
        )
    model = mlflow.pyfunc.load_model(logged.model_uri)

    def run_mlflow(command, *arguments):
        options = ["-t", "cortexgrid", "--name", "plugin/scaler", *arguments]
        return subprocess.check_output([sys.executable, "-m", "mlflow", "deployments", command, *options], text=True)

    assert "plugin/scaler/tester is created" in run_mlflow("create", "-m", logged.model_uri, "-C", "vram_gb=2")
    output = run_mlflow("predict", "--input-path", "input.json")
    assert json.loads(output) == {"predictions": model.predict(FRAME).to_dict("records")}
    served = grid.deployment("plugin/scaler")
    pd.testing.assert_frame_equal(served.client.predict(FRAME, {"factor": 3.0}), model.predict(FRAME, {"factor": 3.0}))
    (overlay,) = grid.registry.cache.root.glob("packages/*/humanize-4.9.0.dist-info")

    client = get_deploy_client("cortexgrid")
    with pytest.raises(mlflow.MlflowException, match="already deployed"):
        client.create_deployment("plugin/scaler", logged.model_uri)
    with pytest.raises(mlflow.MlflowException, match="unknown config key 'vram'"):
        client.update_deployment("plugin/scaler", config={"vram": "1"})
    assert client.update_deployment("plugin/scaler", config={"public": "true"})["version"] == 1
    release = served.get_view().release
    assert (release.public, release.requirements.vram_gb) == (True, 2)
    grid.gc()
    assert overlay.exists()
    client.delete_deployment("plugin/scaler")
    assert client.list_deployments() == []
    wait_until(lambda: grid.gc() and not overlay.exists(), timeout=30)


@pytest.mark.heavy
@pytest.mark.parametrize("registry", ["directory"], indirect=True)
def test_hub_source_has_one_copy_of_the_weights(registry, tmp_path):
    repository = "sentence-transformers/all-MiniLM-L6-v2"
    revision = download_from_hub(repository, "config.json").rpartition("/")[2]
    with download_source(f"hf://{repository}", tmp_path / "downloads") as source:
        names = {file.path for file in registry.scan_weights(source.path).tree.files}
    assert source.uri == f"hf://{repository}@{revision}"
    assert {"model.safetensors", "tokenizer.json", "1_Pooling/config.json"} <= names
    assert not any(name.endswith((".bin", ".h5", ".onnx")) for name in names)
    with download_source(f"{source.uri}/config.json", tmp_path / "downloads") as source:
        assert json.loads(source.path.read_text())["model_type"] == "bert"
    with pytest.raises(cg.NotFound, match="no files"), download_source(f"hf://{repository}/absent", tmp_path):
        pass


def test_hub_files_without_safetensors_are_all_kept():
    names = ["pytorch_model.bin", "onnx/model.onnx", "vae/pytorch_model.bin", "vae/model.safetensors"]
    assert select_hub_files(names, "") == ["pytorch_model.bin", "onnx/model.onnx", "vae/model.safetensors"]
    assert select_hub_files(names, "onnx") == ["onnx/model.onnx"]


def test_adapter_does_not_hide_the_model_beside_it():
    names = ["adapter_model.safetensors", "pytorch_model.bin"]
    assert select_hub_files(names, "") == names


@pytest.mark.parametrize(
    ("uri", "expected"),
    [("hf://org/name@refs/pr/3", ("org/name", "refs/pr/3")), ("hf://models/org/name/", ("org/name", None))],
)
def test_hub_is_asked_for_the_named_revision(uri, expected, tmp_path, monkeypatch):
    requested = []

    def get_model_info(repository, revision, files_metadata):
        requested.append((repository, revision))
        return types.SimpleNamespace(siblings=[])

    monkeypatch.setattr("huggingface_hub.model_info", get_model_info)
    with pytest.raises(cg.NotFound), download_source(parse_source(uri), tmp_path):
        pass
    assert requested == [expected]


def test_run_lookup_waits_for_another_threads_import_of_mlflow(tmp_path):
    (tmp_path / "mlflow.py").write_text(
        "import __main__, time; __main__.started.set(); time.sleep(0.3); active_run = int"
    )
    script = """
import threading
from cortexgrid_nb.registry.runs import get_active_run_id
started = threading.Event()
threading.Thread(target=__import__, args=["mlflow"]).start()
started.wait()
print(get_active_run_id())
"""
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True) == "None\n"


@pytest.fixture
def served_loader(grid, nb):
    """A class whose weights are version 1 of a registered model. Version 2 has other weights."""
    name = f"text-{uuid.uuid4().hex}"
    mlflow.MlflowClient().create_registered_model(name)
    for text in ("first", "second"):
        nb.write({f"{text}/text.txt": text})
        mlflow.MlflowClient().create_model_version(name, str(nb.directory / text))
    body = """
        class Loader:
            def __init__(self, weights, config):
                self.text = (weights / "text.txt").read_text() + config["mark"]
            def read(self):
                return self.text
    """
    return nb.serve(f"plugin/loader --weights models:/{name}/1 --config mark=! --request-timeout 9", body), name


@pytest.mark.slow
def test_plugin_update_of_an_option_keeps_the_class(served_loader):
    served, _ = served_loader
    get_deploy_client("cortexgrid").update_deployment("plugin/loader", config={"num_replicas": "2"})
    view = served.get_view()
    assert (served.client.read(), view.num_replicas, view.release.request_timeout) == ("first!", 2, 9)


@pytest.mark.slow
def test_plugin_update_gives_the_class_the_new_model_as_weights(served_loader):
    served, name = served_loader
    get_deploy_client("cortexgrid").update_deployment("plugin/loader", f"models:/{name}/2")
    assert served.client.read() == "second!"
