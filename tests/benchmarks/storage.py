"""Weights into and out of MinIO."""

import contextlib
import functools
import os
import shutil
import timeit
import uuid

from serving import start_kernel
from support.servers import S3

from cortexgrid_nb.store.cache import remove_tree

SHAPES = {"1 file of 2 GiB": (1, 2**31), "2,000 files of 8 KiB": (2000, 8192)}


def write_files(directory, count, size):
    directory.mkdir()
    block = os.urandom(min(size, 2**24))
    for number in range(count):
        with (directory / str(number)).open("wb") as file:
            for _ in range(size // len(block)):
                file.write(uuid.uuid4().bytes + block[16:])
    os.sync()


def measure_seconds(function):
    elapsed_s = timeit.timeit(function, number=1)
    os.sync()
    return elapsed_s


def time_boto3(client, source, target):
    names = os.listdir(source)
    target.mkdir()
    up = measure_seconds(lambda: [client.upload_file(source / name, "models", f"plain/{name}") for name in names])
    down = measure_seconds(lambda: [client.download_file("models", f"plain/{name}", target / name) for name in names])
    for name in names:
        client.delete_object(Bucket="models", Key=f"plain/{name}")
    return up, down


def time_registry(kernel, source, target):
    kernel.run(f"""
        from pathlib import Path
        from cortexgrid_nb.registry.models import Registry
        from cortexgrid_nb.store.store import Store
        class Model:
            def __init__(self, weights): ...
            def run(self): ...
        registry = Registry("sqlite:///mlflow.db", Store("s3://models/grid"), Path({str(target)!r}, "cache"))
        registry.list_models()
    """)
    up = measure_seconds(lambda: kernel.run(f"registry.import_model({str(source)!r}, Model, 'm', 'a')"))
    down = measure_seconds(lambda: kernel.run("registry.load_model('m', 'a', 'imported')"))
    kernel.run("registry.delete_model('m', 'a', 'imported')\nregistry.gc()")
    return up, down


def measure_transfers(directory, sources=None):
    """`sources` maps titles to the revisions' directories. Without it, this one is compared with boto3."""
    assert shutil.which("minio"), "minio is not on PATH"
    with S3(directory / "s3") as s3, contextlib.ExitStack() as stack:
        sides = {} if sources else {"boto3, file by file": functools.partial(time_boto3, s3.client)}
        for title, path in (sources or {"cortexgrid_nb": ""}).items():
            (own_directory := directory / str(len(sides))).mkdir()
            kernel = stack.enter_context(start_kernel(own_directory, PYTHONPATH=str(path), **s3.variables))
            sides[title] = functools.partial(time_registry, kernel)
        for shape, (count, size) in SHAPES.items():
            times = {side: [] for side in sides}
            write_files(source := directory / "source", count, size)
            for _ in range(3):
                for side, runs in times.items():
                    runs.append(sides[side](source, target := directory / "target"))
                    remove_tree(target)
            remove_tree(source)
            for side, runs in times.items():
                yield "storage", side, f"save {shape}", [up for up, _ in runs]
                yield "storage", side, f"load {shape}", [down for _, down in runs]
