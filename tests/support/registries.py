"""Helpers for tests of the registry."""

import os
import subprocess
import sys
import uuid
from pathlib import Path

PRELUDE = """
import sys, time, pathlib
from cortexgrid_nb.registry.models import Registry
from cortexgrid_nb.store.store import Store
from programs.doubler import Doubler
registry = Registry(sys.argv[1], Store(sys.argv[2]), pathlib.Path(sys.argv[3]))
"""


def start_script(registry, tmp_path, script, prefix=()):
    arguments = [registry.versions.uri, registry.store.uri, tmp_path / uuid.uuid4().hex / "cache"]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    command = [*prefix, sys.executable, "-c", PRELUDE + script, *arguments]
    return subprocess.Popen(command, cwd=tmp_path, env=environment, stdout=subprocess.PIPE, text=True)


def read_directory(directory):
    return {str(p.relative_to(directory)): p.read_bytes() if p.is_file() else None for p in directory.rglob("*")}


def list_blobs(registry):
    return {key: size for key, size, _ in registry.store.backend.list_objects("blobs/")}
