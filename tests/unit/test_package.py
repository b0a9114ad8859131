"""The package's surface."""

import ast
import builtins
import importlib.metadata
import subprocess
import sys
import tomllib
import traceback
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import cortexgrid_nb as cg
from cortexgrid_nb import api


def test_every_exported_name_exists_and_every_shortcut_is_exported():
    assert all(getattr(cg, name) for name in cg.__all__)
    assert {name for name in vars(api) if hasattr(cg.Grid, name) and name[0] != "_"} <= set(cg.__all__)


def test_model_error_is_instance_of_builtin_type():
    for name, kind in vars(builtins).items():
        if isinstance(kind, type) and issubclass(kind, BaseException):
            error = cg.ModelError.create(name, "why", "where")
            assert str(error) == f"{name}: why\nwhere"
            assert traceback.format_exception_only(error)[-1].endswith("where\n")
    assert isinstance(cg.ModelError.create("FileNotFoundError", ""), OSError)


def test_every_imported_distribution_is_declared():
    root = Path(__file__).parents[2]
    project = tomllib.loads((root / "pyproject.toml").read_text())["project"]
    declared = {canonicalize_name(Requirement(text).name) for text in project["dependencies"]}
    imported = set()
    for path in (root / "cortexgrid_nb").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom) and not getattr(node, "level", 0):
                names = [node.module] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]
                imported |= {name.partition(".")[0] for name in names}
    providers = importlib.metadata.packages_distributions()
    optional = {Requirement(text).name.replace("-", "_") for text in project["optional-dependencies"]["torch"]}
    for module in imported - sys.stdlib_module_names - {"cortexgrid_nb"} - optional:
        assert declared & set(map(canonicalize_name, providers[module])), module


def test_importing_loads_no_large_library():
    script = """
import sys, IPython
IPython.InteractiveShell.instance().run_line_magic("load_ext", "cortexgrid_nb")
import cortexgrid_nb as cg
cg.serve.batch, cg.connect
print({"ray", "mlflow", "boto3", "pandas", "numpy", "ipywidgets"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
