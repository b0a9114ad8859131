"""The local grid's start, its idle cost, and cells that have no peer."""

import contextlib
import os
import shutil
import time
import timeit

import psutil
from serving import GRID_CELL, GridSide, start_kernel

from cortexgrid_nb.local import control
from cortexgrid_nb.local.home import Home

IDLE_WINDOW_S = 5
CONNECT_CELL = "import cortexgrid_nb as cg\ngrid = cg.connect(simulate=[12, 24])"


def measure_other_waits(directory):
    for index in range(5):
        yield from (("alone", "time", *row) for row in measure_first_start(directory, Home(directory / f"new{index}")))
    home = Home(directory / "home")
    try:
        with start_kernel(directory, CORTEXGRID_HOME=str(home.path)) as kernel:
            side = GridSide(kernel)
            rows = measure_restarts(side, home), measure_unchanged_cells(side), measure_idle_grid(side, home)
            yield from (("alone", "time", *row) for group in rows for row in group)
    finally:
        control.stop_grid(home)


def measure_first_start(directory, home):
    try:
        with start_kernel(directory, CORTEXGRID_HOME=str(home.path)) as kernel:
            side = GridSide(kernel)
            load_s, start_s = side.time_cell("%load_ext cortexgrid_nb"), side.time_cell(CONNECT_CELL)
    finally:
        control.stop_grid(home)
    yield "`%load_ext`", [load_s]
    yield "start a local grid of two nodes for the first time", [start_s]


def measure_restarts(side, home):
    side.time_cell(f"%load_ext cortexgrid_nb\n{CONNECT_CELL}")
    for _ in range(3):
        control.stop_grid(home)
        yield "start it again", [side.time_cell(CONNECT_CELL)]


def measure_unchanged_cells(side):
    side.kernel.run("open('large.bin', 'wb').write(np.random.bytes(2**30))\nlarge = np.random.rand(25 * 2**20)")
    for description, options, body in [
        ("1 GiB of weights", "--weights large.bin", "x"),
        ("a 200 MiB value", "", "large[x]"),
    ]:
        cell = GRID_CELL.format(name="m", options=options, init="pass", edit=0, body=body)
        side.time_cell(cell)
        os.sync()  # or each later write would wait for that of the weights
        yield f"run an unchanged cell with {description}", [side.time_cell(cell) for _ in range(8)][1:]
        side.remove_model("m")
    hashing = "timeit.repeat(lambda: __import__('hashlib').sha256(large).digest(), number=1)"
    yield "one hash pass over that value", side.kernel.value(hashing)


def measure_scale(directory):
    home = Home(directory / "home")
    try:
        with start_kernel(directory, CORTEXGRID_HOME=str(home.path)) as kernel:
            (side := GridSide(kernel)).time_cell(f"%load_ext cortexgrid_nb\n{CONNECT_CELL}")
            rows = measure_large_weights(side, directory), measure_crowded_edits(side)
            yield from (("alone", "time", *row) for group in rows for row in group)
    finally:
        control.stop_grid(home)


def measure_large_weights(side, directory):
    side.time_deploy("m", "trivial")
    with (path := directory / "huge.bin").open("wb") as file:
        file.writelines(os.urandom(2**26) for _ in range(48))
    os.sync()

    def copy_and_read():
        shutil.copy(path, directory / "copy.bin").read_bytes()

    yield "copy 3 GiB of weights, and read the copy", [timeit.timeit(copy_and_read, number=1)]
    (directory / "copy.bin").unlink()
    cell = GRID_CELL.format(name="huge", options=f"--weights {path}", init="weights.read_bytes()", edit=0, body="x")
    yield "deploy a class that reads them", [side.time_cell(cell)]
    side.remove_model("huge")
    os.sync()


def measure_crowded_edits(side):
    """The other models are unloaded."""
    side.kernel.run("class Small:\n    def run(self):\n        pass")
    for start, count in [(1, 33), (33, 300)]:
        for index in range(start, count):
            side.kernel.run(f"unload(grid.deploy(Small, 'other{index}'))")
        yield f"edit a method, with {count} models deployed", [side.time_deploy("m", "trivial") for _ in range(7)]


def measure_cpu_percent(processes):
    def read_cpu_seconds():
        used_s = {}
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):  # an unloaded replica may still have been exiting
                used_s[process] = sum(process.cpu_times()[:2])
        return used_s

    before = read_cpu_seconds()
    time.sleep(IDLE_WINDOW_S)
    return 100 * sum(used_s - before[process] for process, used_s in read_cpu_seconds().items()) / IDLE_WINDOW_S


def measure_idle_grid(side, home):
    kernel = side.kernel
    kernel.run("class Small:\n    def run(self):\n        pass")
    deploy = "for index in range({}):\n    {}(grid.deploy(Small, f'idle{{index}}', vram_gb=4))"
    for description, count, pause in [
        ("50 unloaded", "50", "unload"),
        ("50 unloaded and 10 paused", "50, 60", "cg.Deployment.pause"),
    ]:
        kernel.run(deploy.format(count, pause))
        if pause == "unload":
            side.time_cell("grid")
        time.sleep(IDLE_WINDOW_S)
        processes = [*control.find_processes(home.read()), psutil.Process(kernel.manager.provisioner.pid)]
        percentages = [measure_cpu_percent(processes) for _ in range(3)]
        yield f"% of a core when idle, with an open dashboard and {description} models", percentages
    for description, cell in [
        ("draw a preview, with 60 models deployed", "grid.preview(cg.ModelRequirements(vram_gb=8))"),
        ("draw the list of models", "cg.list_models()"),
    ]:
        for _ in range(25):  # one sample at a time, so that two revisions alternate
            yield description, [side.time_cell(cell)]
