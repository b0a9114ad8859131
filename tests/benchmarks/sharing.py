"""Twelve models on a GPU that holds six, under skewed traffic, with and without suspension."""

import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

from support import Notebook

import cortexgrid_nb as cg
from cortexgrid_nb.local import control
from cortexgrid_nb.local.home import Home

MODEL_COUNT, REQUEST_COUNT, REQUESTS_PER_SECOND = 12, 150, 3


def measure_latencies(models):
    """Open loop: Poisson arrivals, and the model of rank n is called 1/n as often as the first."""
    rng = random.Random(0)

    def time_call(served):
        started_at = time.perf_counter()
        served.client.run()
        return time.perf_counter() - started_at

    with ThreadPoolExecutor(64) as pool:
        futures = []
        for served in rng.choices(models, [1 / rank for rank in range(1, MODEL_COUNT + 1)], k=REQUEST_COUNT):
            futures.append(pool.submit(time_call, served))
            time.sleep(rng.expovariate(REQUESTS_PER_SECOND))
    return [future.result() for future in futures]


def measure_sharing(directory):
    home = Home(directory / "home")
    try:
        with Notebook(directory / "notebook") as nb:
            nb.run(f"%env CORTEXGRID_HOME={home.path}")
            grid, cls = cg.connect(simulate=[24]), nb.define_class("class Model:\n    def run(self):\n        pass")
            for side, suspend_ram_gb in (("`suspend_ram_gb=0`", 0), ("suspension", 16)):
                grid.configure(suspend_ram_gb=suspend_ram_gb)
                models = [grid.deploy(cls, f"m{index}", vram_gb=4) for index in range(MODEL_COUNT)]
                for served in reversed(models):
                    served.client.run()
                latencies = measure_latencies(models)
                percentiles = statistics.quantiles(latencies, n=100, method="inclusive")
                for name, value in (
                    ("median", percentiles[49]),
                    ("90th percentile", percentiles[89]),
                    ("99th percentile", percentiles[98]),
                ):
                    yield "sharing", side, name, [value]
    finally:
        control.stop_grid(home)
