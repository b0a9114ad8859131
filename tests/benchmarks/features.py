"""Features that have no peer, through Python, HTTP and the command line."""

import subprocess
import sys
import time
import timeit
from pathlib import Path

import numpy as np
import requests
from support import Notebook, call_repeatedly
from support.gguf_models import write_gguf_model

import cortexgrid_nb as cg
from cortexgrid_nb.local import control
from cortexgrid_nb.local.home import Home

CLASS = """
import time
class Model:
    def echo(self, x):
        return x
    def sleep(self):
        time.sleep(0.1)
"""


def run_command(*arguments):
    subprocess.run([Path(sys.executable).with_name("cortexgrid-nb"), *arguments], check=True, capture_output=True)


def measure_features(directory):
    home = Home(directory / "home")
    try:
        with Notebook(directory / "notebook") as nb:
            nb.run(f"%env CORTEXGRID_HOME={home.path}")
            grid, cls = cg.connect(simulate=[24]), nb.define_class(CLASS)
            for description, action in iterate_actions(grid, cls, directory):
                yield "features", "time", description, timeit.repeat(action, number=1, repeat=3)
            yield from measure_scaling(grid, cls)
    finally:
        control.stop_grid(home)


def iterate_actions(grid, cls, directory):
    served, array = grid.deploy(cls, "model", vram_gb=20), np.zeros(100 * 2**20, "u1")

    def run_job_over_http():
        headers = served.headers | {"Prefer": "respond-async"}
        path = requests.post(f"{served.url}/echo", json={"x": 1}, headers=headers).headers["Location"]
        assert requests.get(f"{grid.serve_url}{path}/result?wait=10", headers=served.headers).json() == 1

    def displace_model():
        grid.reserve(vram_gb=20).release()
        served.resume()

    yield "a small job, from `submit` to its result", lambda: served.client.echo.submit(1).result()
    yield "the same over HTTP", run_job_over_http
    yield "a job with 100 MiB each way", lambda: served.client.echo.submit(array).result()
    yield "200 small jobs", lambda: [job.result() for job in [served.client.echo.submit(n) for n in range(200)]]
    yield "reserve a model's GPU, release it, and resume the model", displace_model
    yield "`restart()`", served.restart
    yield "`get_usage()`", grid.get_usage
    yield "create and revoke a key", lambda: (grid.create_key("key"), grid.revoke_key("key"))
    for line in ("status", "jobs", "pause model", "reserve --vram-gb 20 -- true"):
        yield f"`cortexgrid-nb {line}`", lambda line=line: run_command(*line.split())
    weights, command = write_gguf_model(directory / "tiny.gguf"), "llama-server -m {weights} --port {port}"
    yield (
        "deploy and undeploy a tiny model on `llama-server`",
        lambda: grid.deploy(weights, "llama", command=command).undeploy(),
    )


def measure_scaling(grid, cls):
    for side, minimum in (("4 replicas", None), ("`--min-replicas 1`", 1)):
        served = grid.deploy(cls, "scaled", num_replicas=4, min_replicas=minimum)
        with call_repeatedly(served.client.sleep, threads=8) as results:
            time.sleep(10)
            count = len(results)
            time.sleep(5)
            yield "scaling", side, "calls a second, after 10 s", [(len(results) - count) / 5]
        served.undeploy()
