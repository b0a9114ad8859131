"""Run names, MLflow runs, repeated imports, and the repair of damaged blobs."""

import hashlib
import io
import os

import mlflow
import pytest
from programs.doubler import Doubler
from support import map_in_threads
from support.registries import list_blobs, read_directory

import cortexgrid_nb as cg
from cortexgrid_nb.bundle.build import build_bundle
from cortexgrid_nb.records import ModelRef

on_directory = pytest.mark.parametrize("registry", ["directory"], indirect=True)


@on_directory
def test_distinct_run_names_give_distinct_models(registry, tmp_path):
    run_names = ["x" * 64 + "a", "x" * 64 + "b", "实验1", "测试1", "lr=1", "lr 1", "lr-1"]

    def save_model(run_name):
        path = tmp_path / f"weights-{run_names.index(run_name)}"
        path.write_text(run_name)
        with mlflow.start_run(run_name=run_name):
            return registry.save_model(path, Doubler, "m", "a").run_name

    first_name = save_model(run_names[0])
    mlflow.MlflowClient().delete_model_version_tag("m__a", "1", "mlflow_run_name")  # as earlier releases stored it
    names = [first_name, *map_in_threads(save_model, run_names[1:])]
    assert first_name == "x" * 64
    assert [registry.load_model("m", "a", name).read_text() for name in names] == run_names
    assert [save_model(run_name) for run_name in run_names] == names


@on_directory
def test_save_model_leaves_no_run_active(registry, weights):
    first, second = (registry.save_model(weights, Doubler, "m", "a") for _ in range(2))
    assert (second.run_name, second.version) == (first.run_name, 2)
    with mlflow.start_run(run_name="mine"):
        assert registry.save_model(weights, Doubler, "m", "a").run_name == "mine"
    assert registry.save_model(weights, Doubler, "m", "a").run_name not in ("mine", first.run_name)


@on_directory
def test_second_import_reports_ignored_arguments(registry, weights, capsys):
    registry.import_model(weights, Doubler, "m", "a", cg.ModelRequirements(vram_gb=2), {"k": "1"})
    assert "Ignored" not in capsys.readouterr().out
    registry.import_model(weights, Doubler, "m", "a", cg.ModelRequirements(vram_gb=9), {"k": "2"})
    output = capsys.readouterr().out
    assert all(name in output for name in ("Ignored", "`source`", "`requirements`", "`config`"))
    registry.import_model(weights, Doubler, "m", "a", cg.ModelRequirements(vram_gb=2), {"k": "1"})
    output = capsys.readouterr().out
    assert "`requirements`" not in output
    assert "`config`" not in output


@pytest.mark.parametrize("method", ["import", "deploy"])
def test_damaged_blobs_are_uploaded_again(registry, weights, method):
    def store_weights():
        if method == "import":
            return registry.import_model(weights, Doubler, "m", "a")
        arguments = (build_bundle(Doubler), registry.scan_weights(weights), cg.ModelRequirements(), {})
        return registry.ensure_version(ModelRef("m", "a", cg.IMPORTED), *arguments, lambda *_: None)[0]

    store_weights()
    keys_by_size = {size: key for key, size in list_blobs(registry).items()}
    registry.store.backend.write(keys_by_size[9 * 2**20], io.BytesIO(b"truncated"), 9)
    store_weights()
    registry.store.backend.write(keys_by_size[len(b"first")], io.BytesIO(b"wrong"), 5)
    with pytest.raises(cg.StoreError, match="does not match its hash"):
        registry.load_model("m", "a", cg.IMPORTED)
    repaired = store_weights()
    assert read_directory(registry.load_model("m", "a", cg.IMPORTED)) == read_directory(weights)
    assert store_weights().version == repaired.version


@on_directory
def test_large_file_is_hashed_once(registry, weights, monkeypatch):
    sha256, hashed_sizes = hashlib.sha256, []

    class CountingHash:
        def __init__(self, data=b""):
            self._hash = sha256(data)
            self.hexdigest = self._hash.hexdigest

        def update(self, data):
            hashed_sizes.append(len(data))
            self._hash.update(data)

    monkeypatch.setattr(hashlib, "sha256", CountingHash)
    monkeypatch.setattr(hashlib, "new", lambda name: CountingHash())
    registry.import_model(weights, Doubler, "m", "a")
    assert 9 * 2**20 <= sum(hashed_sizes) < 10 * 2**20


def test_file_that_changes_after_hashing_is_not_stored(registry, weights):
    scanned = registry.scan_weights(weights)
    with (weights / "base.bin").open("r+b") as file:
        file.write(os.urandom(16))
    with pytest.raises(cg.InvalidRequest, match="changed while it was being stored"):
        arguments = (build_bundle(Doubler), scanned, cg.ModelRequirements(), {}, lambda *_: None)
        registry.ensure_version(ModelRef("m", "a", "r"), *arguments)
    assert 9 * 2**20 not in list_blobs(registry).values()
