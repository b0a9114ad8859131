"""Sample notebooks, bundled in IPython and loaded in another process with the notebook's directory deleted.

CORTEXGRID_TEST_LOADER names a Python of the minor version before this one, for the loading side.
"""

import asyncio
import contextlib
import importlib.util
import inspect
import json
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from support import Notebook, download_from_hub, skip_unless
from support.loader import Loader
from support.more_cases import MORE_CASES

from cortexgrid_nb import BundleError
from cortexgrid_nb.bundle.build import build_bundle
from cortexgrid_nb.runtime.replica.http.arguments import Arguments
from cortexgrid_nb.runtime.replica.http.results import to_json
from cortexgrid_nb.store.store import encode_document

CASES = json.loads((Path(__file__).parents[1] / "data" / "notebook_cases.json").read_text()) + MORE_CASES
OLDER_PYTHON = os.environ.get("CORTEXGRID_TEST_LOADER")


@pytest.fixture(scope="module")
def loader():
    loader = Loader(OLDER_PYTHON or sys.executable)
    yield loader
    loader.close()


def call_in_notebook(instance, method, args):
    arguments = Arguments(getattr(instance, method), batched=False)
    result = arguments.call(getattr(instance, method), arguments.from_json(json.dumps(args).encode()))
    return json.loads(to_json(asyncio.run(result) if inspect.iscoroutine(result) else result))


def run_notebook(nb, case):
    nb.write(case.get("files", {}))
    for cell in case["cells"]:
        nb.run(cell)
    return nb.define_class(case["serve"])


@pytest.mark.parametrize(
    "case", [pytest.param(c, id=c["name"], marks=[pytest.mark.heavy] * ("needs" in c)) for c in CASES]
)
def test_replica_result_matches_notebook(case, nb, loader, tmp_path):
    if needs := case.get("needs"):
        skip_unless(importlib.util.find_spec(needs), f"{needs} is not installed; it is in the `torch` extra")
    if "model" in case:
        download_from_hub(case["model"], "*.json", "*.txt", "model.safetensors")
    cls = run_notebook(nb, case)
    if "refuse" in case:
        with pytest.raises(BundleError) as error:
            build_bundle(cls)
        assert all(name in str(error.value) for name in case["refuse"]), error.value
        return
    bundle = build_bundle(cls)
    assert not {"IPython", *case.get("not_imported", ())} & {name.partition(".")[0] for name in bundle.manifest.imports}
    expected = case["expect"] if "expect" in case else call_in_notebook(cls(), **case["call"])
    shutil.rmtree(nb.directory)
    if "older" in case and OLDER_PYTHON:
        with pytest.raises(RuntimeError, match=case["older"]):
            loader.run_steps(tmp_path / "replica", bundle, [case["call"]])
        return
    assert loader.run_steps(tmp_path / "replica", bundle, [case["call"]]) == [expected]
    assert bundle.manifest.bytecode == case.get("bytecode", ())
    stored_bytes = encode_document(bundle.manifest) + b"".join(bundle.blobs.values())
    assert b"dummy-marker-must-not-ship" not in stored_bytes
    if case.get("kind") == "unrelated-object":
        assert len(stored_bytes) < 10_000


@pytest.mark.heavy
def test_library_settings_match_notebook(tmp_path, kernels, capfd):
    """The settings are changed in a kernel, since they would otherwise leak into other tests."""
    skip_unless(importlib.util.find_spec("torch"), "torch is not installed; it is in the `torch` extra")
    kernel = kernels()
    kernel.run("""
        import logging, pickle, numpy as np, pandas as pd, sklearn, torch
        import cortexgrid_nb as cg
        from cortexgrid_nb.bundle.build import build_bundle
        sklearn.set_config(transform_output="pandas")
        torch.set_default_dtype(torch.float64)
        torch.set_grad_enabled(False)
        pd.set_option("display.precision", 2)
        np.seterr(divide="raise")
        logging.basicConfig(level=logging.INFO)
        def read_settings():
            logging.getLogger("model").info("an informational message")
            return [sklearn.get_config()["transform_output"], str(torch.ones(1).dtype), torch.is_grad_enabled(),
                    pd.get_option("display.precision"), np.geterr()["divide"]]
        @cg.serve.concurrency(3)
        class Model:
            def run(self):
                return read_settings()
            async def run_async(self):
                return read_settings()
        bundle = build_bundle(Model)
        with open("bundle.pickle", "wb") as file:
            pickle.dump(bundle, file)
    """)
    bundle = pickle.loads((tmp_path / "bundle.pickle").read_bytes())
    calls = [{"method": method, "args": {}} for method in ["run"] * 4 + ["run_async"]]
    with contextlib.closing(Loader(sys.executable)) as own_loader:  # started here, so that `capfd` gets its output
        results = own_loader.run_steps(tmp_path, bundle, calls)
    assert results == [["pandas", "torch.float64", False, 2, "raise"]] * 5
    assert capfd.readouterr().err.count("an informational message") == 5


def compute_digests():
    digests = {}
    for case in CASES:
        if "refuse" not in case and "model" not in case and importlib.util.find_spec(case.get("needs", "os")):
            with tempfile.TemporaryDirectory() as directory, Notebook(directory) as nb:
                for _ in range(int(os.environ["PYTHONHASHSEED"])):
                    nb.run("'cell numbers must not matter either'")
                manifest = build_bundle(run_notebook(nb, case)).manifest
                digests[case["name"]] = {key: (unit.blob, unit.buffers) for key, unit in manifest.units.items()}
                digests[case["name"]]["all"] = manifest.content_digest
    return digests


@pytest.mark.heavy
def test_digest_is_stable_across_kernels():
    runs = [
        subprocess.Popen(
            [sys.executable, __file__],
            env=os.environ | {"PYTHONHASHSEED": seed, "PYTHONPATH": str(Path(__file__).parents[1])},
            stdout=subprocess.PIPE,
        )
        for seed in "12"
    ]
    first, second = (json.loads(run.communicate()[0].splitlines()[-1]) for run in runs)
    assert len(first) > 30
    assert {(name, key) for name in first for key in first[name] if first[name][key] != second[name][key]} == set()


if __name__ == "__main__":
    print(json.dumps(compute_digests()))
