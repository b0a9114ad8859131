"""Chosen versions, their differences, and the disk space that they use."""

import json
import os
from pathlib import Path

import mlflow
import pytest
from programs.doubler import Doubler
from support import wait_until
from support.registries import list_blobs

import cortexgrid_nb as cg
from cortexgrid_nb.bundle.build import build_bundle
from cortexgrid_nb.cli.main import main
from cortexgrid_nb.records import ModelRef
from cortexgrid_nb.registry.usage import SHARED, UNREFERENCED, measure_store_usage
from cortexgrid_nb.store.documents import DeploymentRecord, Release, get_record_key

MIB = 2**20
TABLE = """
import os
table, number = os.urandom(2**20), {}
class Table:
    def get_number(self):
        return number if table else None
"""


def list_version_numbers(registry, *name):
    return [saved.version for saved in registry.model_versions(*name)]


def test_deploy_roll_back_and_delete_chosen_versions(grid, nb, shared_home, tmp_path):
    name = ("chosen", "table", "tester")
    with mlflow.start_run() as run:
        mlflow.log_metric("accuracy", 0.75)
        served = nb.serve("chosen/table", TABLE.format(1))
    for number in range(2, 7):
        nb.serve("chosen/table", TABLE.format(number))
    newest, *_, first = grid.model_versions(*name)
    assert (first.run_id, grid.get_run_metrics(first)) == (run.info.run_id, {"accuracy": 0.75})
    assert (newest.run_id, grid.get_run_metrics(newest)) == (None, {})

    served.rollback(version=2)
    assert (served.client.get_number(), served.status().version) == (2, 2)
    beside = cg.deploy_model(*name, wait=True, version=3, name="chosen/beside")
    assert (served.client.get_number(), beside.client.get_number()) == (2, 3)
    beside.rollback(version=4)
    assert beside.client.get_number() == 4
    with pytest.raises(cg.NotFound, match="has no version 9; its newest are 6, 5"):
        served.rollback(version=9)
    with pytest.raises(cg.Conflict, match="is deployed as chosen/beside/tester"):
        cg.delete_model(*name, version=4)
    cg.delete_model(*name, version=5)

    assert grid.gc(keep_last=1)[1] > 2 * 3 * MIB  # three versions, in the store and in the cache
    assert list_version_numbers(grid, *name) == [6, 4, 2]
    usage = next(usage for usage in grid.get_disk_usage() if usage.name == "chosen/table/tester")
    assert (usage.version_count, usage.size_bytes // MIB) == (3, 3)
    with pytest.raises(cg.Conflict, match="no earlier version"):
        beside.rollback()
    served.rollback()
    assert served.client.get_number() == 6

    served.undeploy()
    assert cg.deploy_model(*name, wait=True, version=2).client.get_number() == 2
    (tmp_path / "weights.bin").touch()
    other = grid.import_model(tmp_path / "weights.bin", Doubler, "chosen", "other")
    with pytest.raises(cg.Conflict, match=r"chosen/beside/tester serves version 4 of chosen/table/tester; .*force"):
        cg.deploy_model("chosen", "other", other.run_name, name="chosen/beside")
    assert beside.client.get_number() == 4
    cg.deploy_model("chosen", "other", other.run_name, name="chosen/beside", force=True)
    assert beside.get_view().newest.source == other.ref
    beside.undeploy()
    entries = [json.loads(path.read_text()) for path in (shared_home.cache / "logs").glob("*.json")]
    ray_logs = {Path(path): entry["pid"] for entry in entries for path in entry["logs"] if os.path.exists(path)}
    wait_until(lambda: grid.gc() and any(not path.exists() for path in ray_logs), timeout=30)
    assert any(path.exists() for path in ray_logs)


def test_command_line_deploys_and_undeploys(grid, tmp_path, capsys, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "greeter_file.py").write_text(
        "class Greeter:\n"
        "    def __init__(self, config):\n"
        "        self.word = config['word']\n"
        "        print('loaded')\n"
        "    def greet(self):\n"
        "        return self.word\n"
        "if __name__ == '__main__':\n"
        "    raise SystemExit(9)\n"
    )
    deploy = ["deploy", f"{tmp_path}/greeter_file.py:Greeter", "command/greeter"]
    assert main([*deploy, "--vram-gb", "2GB", "--config", "word=$it's {literal}"]) == 0
    assert grid.deployment("command/greeter").client.greet() == "$it's {literal}"
    capsys.readouterr()
    assert main(["status", "--json"]) == 0
    (model,) = json.loads(capsys.readouterr().out)["models"]
    assert (model["name"], model["phase"], model["version"]) == ("command/greeter/tester", "running", 1)
    for arguments, exit_code, expected_text in [
        (["status"], 0, "store, command/greeter/tester: "),
        (["logs", "command/greeter"], 0, " loaded\n"),
        (["logs", "command/absent"], 1, "is not deployed"),
        (["deploy", "--help"], 0, "--vram-gb N"),
        ([*deploy, "--vram", "2"], 2, "did you mean --vram-gb?"),
        ([*deploy, "--as", "served"], 2, "only in a notebook"),
        (["deploy", f"{tmp_path}/greeter_file.py:Other", "m"], 2, "has no class Other; it has Greeter"),
        (deploy, 1, "KeyError: 'word'"),
        ([*deploy, "--config", "word=late", "--timeout", "0"], 3, "after 0 s"),
        (["gc", "--keep-last", "0"], 1, "keep_last must be"),
        (["undeploy", "command/greeter"], 0, "Undeployed"),
        (["undeploy", "command/greeter"], 1, "is not deployed"),
        (["undeploy", "command/greeter", "--missing-ok"], 0, "is not deployed"),
        (["logs", "command/greeter"], 0, "KeyError: 'word'"),
    ]:
        assert main(arguments) == exit_code, arguments
        assert expected_text in "".join(capsys.readouterr()), arguments


def test_keep_last_spares_served_versions_without_a_controller(registry, tmp_path, monkeypatch):
    (path := tmp_path / "weights.bin").touch()
    with mlflow.start_run(run_name="run"):
        saved_models = [
            path.write_bytes(os.urandom(1000)) and registry.save_model(path, Doubler, "m", "a") for _ in range(5)
        ]
    ref, releases = saved_models[0].ref, []
    for saved in saved_models[:2]:
        contents = registry.read_contents(saved)
        releases.append(
            Release("id", saved.version, contents.bundle, "", "", contents.weights, {}, saved.requirements, False)
        )
    registry.store.write(
        get_record_key(ref), DeploymentRecord(ref, "tester", "key", releases[1], history=(releases[0],))
    )
    get_registered_model = mlflow.MlflowClient.get_registered_model
    monkeypatch.delattr(mlflow.MlflowClient, "get_registered_model")  # it loads every version, so gc would be quadratic
    assert registry.gc() == (0, 0)
    with pytest.raises(cg.Conflict, match="version 2 of m/a/run is deployed"):
        registry.delete_model("m", "a", "run")
    assert registry.gc(keep_last=2)[0] == 4  # the file and the tree of versions 1 and 3
    assert list_version_numbers(registry, "m", "a", "run") == [5, 4, 2]
    assert registry.store.read(get_record_key(ref), DeploymentRecord).history == ()

    monkeypatch.setattr(mlflow.MlflowClient, "get_registered_model", get_registered_model, raising=False)
    registry.delete_model("m", "a", "run", version=5)
    registry.import_model(tmp_path / "weights.bin", Doubler, "other", "a")
    registry.delete_model("m", "a", "run", version=4)
    usages = {usage.name: usage for usage in measure_store_usage(registry.store)}
    assert usages.keys() == {"m/a/run", "other/a/imported", SHARED, UNREFERENCED}
    assert sum(usage.size_bytes for usage in usages.values()) == sum(list_blobs(registry).values())
    assert usages["m/a/run"].version_count == 1


def test_diff_names_each_kind_of_change(registry, nb, weights):
    cell = """
        import numpy
        threshold, table, constant = {0}, numpy.arange(2000) * {0}, "same"
        class Model:
            def predict(self):
                return threshold {1} table, constant
            def other(self):
                return 1
    """
    ref = ModelRef("m", "a", "run")
    for number, operator, pip in ((1, "+", []), (2, "*", ["six==1.17.0"])):
        (weights / "head.bin").write_text("x" * number)
        bundle = build_bundle(nb.define_class(cell.format(number, operator)), pip)
        requirements, config = cg.ModelRequirements(vram_gb=number), {"mode": str(number), "same": "1"}
        registry.ensure_version(ref, bundle, registry.scan_weights(weights), requirements, config, lambda *_: None)
    changes = {(change.kind, change.name): change for change in registry.diff_versions("m", "a", "run", 1)}
    assert list(changes) == [
        ("code", "Model.predict"),
        ("value", "table"),
        ("value", "threshold"),
        ("weights", "head.bin"),
        ("config", "mode"),
        ("package", "six"),
        ("requirement", "vram_gb"),
    ]
    assert (changes["value", "threshold"].before, changes["value", "threshold"].after) == ("1", "2")
    assert (changes["package", "six"].before, changes["package", "six"].after) == (None, "six==1.17.0")
    assert "return threshold * table" in changes["code", "Model.predict"].diff
    assert registry.diff_versions("m", "a", "run", 2, 2) == []


def diff_cells(registry, nb, cell, *values):
    for value in values:
        bundle = build_bundle(nb.define_class(cell.format(*value)))
        registry.ensure_version(ModelRef("m", "a", "run"), bundle, None, cg.ModelRequirements(), {}, lambda *_: None)
    return {change.name: change for change in registry.diff_versions("m", "a", "run", 1)}


@pytest.mark.parametrize("registry", ["directory"], indirect=True)
def test_diff_hash_covers_small_parts_beside_large_unchanged_ones(registry, nb):
    cell = "import numpy\nnet = [numpy.full(4, {}), numpy.ones(2**18)]\nclass Model:\n    def run(self): return net"
    change = diff_cells(registry, nb, cell, [1], [2])["net"]
    assert change.before != change.after


@pytest.mark.parametrize("registry", ["directory"], indirect=True)
def test_diff_shows_a_changed_default_beside_a_changed_body(registry, nb):
    cell = "TOP_K = {}\nclass Model:\n    def run(self, x, k: int = TOP_K, *, j=0): return k {} 1"
    changes = diff_cells(registry, nb, cell, [3, "+"], [5, "-"])
    assert list(changes) == ["Model.run", "Model.run(k)"]
    assert (changes["Model.run(k)"].before, changes["Model.run(k)"].after) == ("3", "5")


@pytest.mark.parametrize("registry", ["directory"], indirect=True)
def test_diff_shows_the_changed_middle_of_a_long_text(registry, nb):
    cell = "PROMPT = 'Be brief. ' * 99 + {!r} + ' Be kind.' * 99\nclass Model:\n    def run(self): return PROMPT"
    change = diff_cells(registry, nb, cell, ["Use French."], ["Use German."])["PROMPT"]
    assert ("French" in change.before, "German" in change.after) == (True, True)
