"""The grid imports a large library when the notebook does."""

from pathlib import Path

import pytest
from support import find_grid_processes, wait_until

from cortexgrid_nb.notebook.preloading import find_large_libraries


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("import numpy as np, torch.nn as nn, pandas", {"torch", "pandas"}),
        ("x = 1; from sklearn.ensemble import (\n    A,\n)", {"sklearn"}),
        ("%%time\nif x:\n\timport transformers  # torch", {"transformers"}),
        ("from torch.utils.tensorboard import SummaryWriter", {"torch"}),
        ("# import torch\nfrom mine import torch\nimport torchvision\nprint('import sklearn')", set()),
    ],
)
def test_import_statements_are_found(cell, expected):
    assert find_large_libraries(cell) == expected


def test_own_imports_do_not_make_the_first_edit_a_new_instance(grid, shared_home, kernels):
    kernel = kernels(CORTEXGRID_HOME=str(shared_home.path))
    cell = "%%cortexgrid_serve own-imports --as served\nclass First:\n    def run(self):\n        return {}"
    kernel.run("%load_ext cortexgrid_nb")
    kernel.run(cell.format(1))
    assert "in-place switch" in kernel.run(cell.format(2))
    kernel.run("%env THRESHOLD=2")
    assert "the environment (THRESHOLD) changed" in kernel.run(cell.format(2))


@pytest.mark.slow
def test_library_is_imported_before_the_first_deploy(own_home, kernels):
    def wait_until_imported(library):
        server = min(find_grid_processes(own_home, "fork_server.py --serve"), key=lambda process: process.create_time())
        wait_until(lambda: f"/{library}/" in Path(f"/proc/{server.pid}/maps").read_text())

    first = kernels()
    first.run("import pandas")
    first.run("%load_ext cortexgrid_nb\n%reload_ext cortexgrid_nb")
    assert own_home.read() is None
    assert (
        first.value("len([f for f in get_ipython().events.callbacks['pre_run_cell'] if 'ImportPreloader' in str(f)])")
        == 1
    )
    first.run("import cortexgrid_nb as cg\ncg.connect(simulate=[8]);")
    wait_until_imported("pandas")

    third = kernels()
    third.run(
        "%load_ext cortexgrid_nb\nimport sys, cortexgrid_nb as cg\ncg.connect(); before = 'mlflow' in sys.modules"
    )
    assert third.value("before, hasattr(sys.modules['mlflow'], 'start_run')") == (False, True)

    # This kernel has not connected. sklearn sets environment variables on import, which must not restart the server.
    second = kernels()
    second.run("%load_ext cortexgrid_nb")
    assert not second.value("'mlflow' in __import__('sys').modules")
    second.run("import os\nos.environ['SKLEARN_WORKING_MEMORY'] = '77'\nimport sklearn")
    wait_until_imported("sklearn")
    second.run("""
        %%cortexgrid_serve modules --as served
        import sys
        class Modules:
            def run(self):
                imported = sorted(sys.modules.keys() & {"pandas", "sklearn", "torch"})
                return imported, sys.modules["sklearn"].get_config()["working_memory"]
    """)
    assert second.value("list(served.client.run())") == [["pandas", "sklearn"], 77]
