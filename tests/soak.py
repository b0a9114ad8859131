"""Random deploys, edits, calls, jobs and reservations over 20 models on a temporary grid, with a kill every 30 s.

python tests/soak.py [SECONDS]
"""

import contextlib
import os
import random
import sys
import tempfile
import threading
import time
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
from support import Notebook, find_grid_processes, find_overcommitted_gpus, wait_until

import cortexgrid_nb as cg
from cortexgrid_nb.local import control
from cortexgrid_nb.local.home import Home
from cortexgrid_nb.store.cache import remove_tree

VICTIMS = [
    "ServeReplica:soak",
    "ray::GridController",
    "ServeReplica:soak",
    "ray::ServeController",
    "ray::GridGateway",
    "bin/haproxy",
    "ray::GridRouter",
]
CLASS = """
class Model:
    def __init__(self, suffix):
        self.setup = [suffix, {}]
    def run(self):
        return [*self.setup, {}]
    def append_line(self, path: str, line: str):
        with open(path, "a") as file:
            print(line, file=file)
        return line
"""
HUNG_S = 120
GPU_COUNT = 4


class Soak:
    def __init__(self, home, nb):
        self.home, self.nb, self.grid = home, nb, cg.connect(simulate="12,24,2x24")
        self.grid.configure(idle_after_s=0.5, turn_after_s=5)
        self.counts, self.stopped = Counter(), threading.Event()
        # For each model, the responses of the versions that were requested, and the index of the last that succeeded.
        self.requested, self.serving, self.handles = {f"m{n}": [] for n in range(20)}, {}, {}
        self.jobs, self.job_log = {}, home.path.with_name("jobs.txt")

    def deploy_model(self, name, rng):
        requested = self.requested[name]
        setup = requested[-1][1] + (rng.random() < 0.3) if requested else 0
        requested.append([name, setup, len(requested)])
        cls, size = self.nb.define_class(CLASS.format(*requested[-1][1:])), (3, 6, 8, 11)[int(name[1:]) % 4]
        self.handles[name] = self.grid.deploy(cls, f"soak/{name}", vram_gb=size, timeout=HUNG_S, watch=id)
        self.serving[name] = requested[-1][2]

    def edit_model(self, rng):
        with self.count_outcome("deploys"):
            self.deploy_model(rng.choice(list(self.requested)), rng)

    def call_model(self, rng):
        name = f"m{min(int(rng.expovariate(0.2)), 19)}"
        oldest = self.serving[name]
        with self.count_outcome("calls"):
            response = self.handles[name].client.run()
            assert response in self.requested[name][oldest:], (response, oldest)

    def submit_job(self, rng):
        line, client = uuid.uuid4().hex, self.handles[rng.choice(list(self.handles))].client
        with self.count_outcome("jobs"):
            self.jobs[line] = client.append_line.submit(str(self.job_log), line)

    def reserve_memory(self, rng):
        with self.count_outcome("reservations"), self.grid.reserve(vram_gb=rng.choice([6, 20]), timeout=HUNG_S):
            self.stopped.wait(3)

    def check_jobs(self):
        """Each accepted job has run once, or has failed with a reason and run at most once."""
        wait_until(lambda: not self.grid.controller.get_view().jobs, HUNG_S)
        run_counts = Counter(self.job_log.read_text().split())
        assert max(run_counts.values()) == 1
        for line, job in self.jobs.items():
            status = job.status()
            self.counts[f"jobs that {status.phase}"] += 1
            if status.phase == "succeeded":
                assert (job.result(), run_counts[line]) == (line, 1)
            else:
                assert "may have run" in status.error or (status.error and not run_counts[line]), status

    def check_gpus(self, _):
        with self.count_outcome("checks"):
            assert not find_overcommitted_gpus(self.grid)

    def kill_process(self, rng):
        for process in rng.sample(
            found := find_grid_processes(self.home, VICTIMS[self.counts["kills"] % len(VICTIMS)]), bool(found)
        ):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.counts["kills"] += 1

    @contextlib.contextmanager
    def count_outcome(self, what):
        """A kill may fail a call, with a cause. It may not hang it."""
        started = time.monotonic()
        try:
            yield
            self.counts[what] += 1
        except (cg.ServiceError, cg.ModelDeployFailed) as error:
            self.counts[f"failed {what}"] += 1
            print(f"{what}: {error}")
        assert time.monotonic() < started + HUNG_S, what

    def repeat_action(self, work, every_s, seed):
        rng = random.Random(seed)
        try:
            while not self.stopped.wait(every_s):
                work(rng)
        finally:
            self.stopped.set()

    def measure_footprint(self):
        """With every model paused: processes, MiB of memory, MiB of disk."""
        for handle in self.handles.values():
            handle.pause(unload=True)
        run = self.home.read()
        processes = control.find_processes(run)
        disk_bytes = 0
        for path in (*self.home.path.rglob("*"), *Path(run.scratch).rglob("*")):
            with contextlib.suppress(FileNotFoundError):  # an exited replica's output file is being removed
                disk_bytes += path.stat().st_size if path.is_file() else 0
        memory = sum(process.memory_full_info().pss for process in processes)
        print(dict(Counter(process.name() for process in processes)))
        # A lease's probe leaves a worker that Ray reuses. With its launcher that is two processes.
        idle_count = len(find_grid_processes(self.home, "ray::IDLE"))
        assert idle_count <= GPU_COUNT
        return len(processes) - 2 * idle_count, memory // 2**20, disk_bytes // 2**20

    def run(self, seconds):
        for name in self.requested:
            self.deploy_model(name, random.Random(0))
        before = self.measure_footprint()
        loops = [(self.edit_model, 1), (self.check_gpus, 0.2), (self.kill_process, 30), *[(self.call_model, 0.05)] * 3]
        loops += [(self.submit_job, 0.5), (self.reserve_memory, 10)]
        with ThreadPoolExecutor(len(loops)) as pool:
            running = [
                pool.submit(self.repeat_action, work, every_s, seed) for seed, (work, every_s) in enumerate(loops)
            ]
            self.stopped.wait(seconds)
            self.stopped.set()
        for loop in running:
            loop.result()
        self.check_jobs()
        wait_until(lambda: all(model.settled for model in self.grid.controller.get_view().models.values()))
        for name, handle in self.handles.items():
            assert handle.client.run() in self.requested[name][self.serving[name] :]
        after = self.measure_footprint()
        print(dict(self.counts), f"processes, MiB of memory and of disk: {before} before, {after} after", sep="\n")
        assert after[0] <= before[0]
        assert after[1] <= before[1] + 300
        assert after[2] <= before[2] + seconds / 4


if __name__ == "__main__":
    directory = Path(tempfile.mkdtemp())
    os.environ["CORTEXGRID_HOME"] = str(directory / "home")
    try:
        with Notebook(directory / "notebook") as nb:
            Soak(Home(), nb).run(float(sys.argv[1]) if sys.argv[1:] else 600)
    finally:
        control.stop_grid(Home())
        remove_tree(directory)
