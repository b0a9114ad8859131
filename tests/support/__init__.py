"""Notebooks, in this process and in real kernels, and ways to wait."""

import ast
import atexit
import contextlib
import os
import subprocess
import sys
import textwrap
import time
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest


def skip_unless(condition, reason):
    """CI installs everything, so there a skip would hide a test that no longer runs."""
    if not condition:
        (pytest.fail if os.environ.get("CORTEXGRID_TEST_ALL") else pytest.skip)(reason)


def download_from_hub(model, *patterns):
    """The directory of a Hugging Face model's files."""
    from huggingface_hub import snapshot_download

    try:
        return snapshot_download(model, allow_patterns=list(patterns))
    except Exception as error:
        return skip_unless(False, f"the Hugging Face hub cannot be reached: {type(error).__name__}")


def wait_until(condition, timeout=120, what=None):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what() if what else condition}"
        time.sleep(0.02)
    return result


def map_in_threads(work, items):
    items = list(items)
    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(work, items))


@contextlib.contextmanager
def call_repeatedly(call, threads=2, limit_s=540):
    """Calls `call` in the background. Gives the list of (start time, result or exception)."""
    results, running, deadline = [], True, time.monotonic() + limit_s

    def loop():
        while running and time.monotonic() < deadline:
            started = time.monotonic()
            try:
                results.append((started, call()))
            except Exception as error:
                results.append((started, error))
            time.sleep(0.003)  # a pace, so that two cores have time for the grid as well

    with ThreadPoolExecutor(threads) as pool:
        for _ in range(threads):
            pool.submit(loop)
        try:
            yield results
        finally:
            running = False


def list_errors(results):
    return [result for _, result in results if isinstance(result, Exception)]


class Notebook:
    """A fresh IPython shell in this process, with a directory of its own."""

    def __init__(self, directory):
        self.directory = Path(directory)

    def __enter__(self):
        from IPython.core.interactiveshell import InteractiveShell
        from traitlets.config import Config

        self.directory.mkdir(parents=True, exist_ok=True)
        self._before = sys.modules["__main__"], os.getcwd(), dict(os.environ)
        os.chdir(self.directory)
        sys.path.insert(0, str(self.directory))
        config = Config({"HistoryManager": {"enabled": False}})
        self.shell = InteractiveShell.instance(config=config, colors="nocolor")
        self.shell.showtraceback = lambda *args, **kwargs: None
        self.run("%load_ext cortexgrid_nb\nimport cortexgrid_nb as cg")
        return self

    def __exit__(self, *_):
        atexit.unregister(self.shell.atexit_operations)  # it runs a full garbage collection for each shell
        type(self.shell).clear_instance()
        sys.modules["__main__"] = self._before[0]
        os.chdir(self._before[1])
        sys.path.remove(str(self.directory))
        for name, module in list(sys.modules.items()):
            if str(getattr(module, "__dict__", {}).get("__file__")).startswith(str(self.directory)):
                del sys.modules[name]

    def write(self, files):
        for name, text in files.items():
            (self.directory / name).parent.mkdir(parents=True, exist_ok=True)
            (self.directory / name).write_text(textwrap.dedent(text))

    def run(self, cell):
        result = self.shell.run_cell(textwrap.dedent(cell).lstrip("\n"), store_history=True)
        result.raise_error()
        return result.result

    def serve(self, line, body):
        """Run a `%%cortexgrid_serve` cell, and return its Deployment."""
        self.run(f"%%cortexgrid_serve {line} --as served\n{textwrap.dedent(body).lstrip()}")
        return self["served"]

    def define_class(self, cell):
        self.run(cell)
        return self[[n.name for n in ast.parse(textwrap.dedent(cell)).body if isinstance(n, ast.ClassDef)][-1]]

    def __getitem__(self, name):
        return self.shell.user_ns[name]


class CellError(Exception):
    pass


class Kernel:
    """A real ipykernel. With `browser`, it is told that a person is there, as JupyterLab does."""

    def __init__(self, directory, environment, command_prefix=()):
        from jupyter_client.manager import KernelManager

        # Over TCP, Jupyter picks ports before the kernel binds them, so kernels that start at once can collide.
        self.directory, self.manager = directory, KernelManager(transport="ipc", ip=f"/tmp/kernel-{uuid.uuid4().hex}")
        self.manager.kernel_spec.argv[:1] = [*command_prefix, sys.executable]
        self.manager.start_kernel(cwd=str(directory), env=os.environ | environment)
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(120)

    def start(self, cell, browser=False):
        self._request = self.client.execute(textwrap.dedent(cell).lstrip("\n"), allow_stdin=browser)

    def finish(self):
        """What the cell printed. Its other outputs are in `messages`."""
        self.messages = []
        while True:
            message = self.client.get_iopub_msg(timeout=300)
            if message["parent_header"].get("msg_id") == self._request:
                if message["content"].get("execution_state") == "idle":
                    break
                self.messages.append(message)
        while (reply := self.client.get_shell_msg(timeout=30))["parent_header"]["msg_id"] != self._request:
            pass
        printed = "".join(m["content"]["text"] for m in self.messages if m["msg_type"] == "stream")
        if reply["content"]["status"] != "ok":
            content = reply["content"]
            raise CellError(f"{content['ename']}: {content['evalue']}", printed, content["traceback"])
        return printed

    def run(self, cell, browser=False):
        self.start(cell, browser)
        return self.finish()

    def value(self, expression):
        return ast.literal_eval(self.run(f"print(repr(({expression})))").splitlines()[-1])

    def stop(self):
        self.client.stop_channels()
        self.manager.shutdown_kernel(now=True)


@contextlib.contextmanager
def run_ray_driver(home, script):
    """Runs a script as someone else's Ray program on a local grid, and keeps it alive. Gives its last line."""
    from cortexgrid_nb.local.environment import create_ray_environment

    start = f"import ray\nray.init({home.read().ray_address!r}, _node_ip_address='127.0.0.1', log_to_driver=False)"
    code = f"{start}\n{textwrap.dedent(script)}\nprint('\\0', flush=True)\nimport sys; sys.stdin.read()"
    environment = create_ray_environment(home.path / "ray-home", home.token)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", code], env=environment, **pipes) as process:
        lines = [""]
        try:
            while (line := process.stdout.readline()) != "\0\n":
                assert line, "the driver failed"
                lines.append(line.strip())
        except BaseException:
            process.kill()
            raise
        yield lines[-1]


def filter_processes(predicate):
    """Leaves out a process that exits meanwhile, or that may not be inspected."""
    processes = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if predicate(process):
                processes.append(process)
    return processes


def kill_until_none(list_processes):
    """A process may start another before it is killed."""
    while processes := list_processes():
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


def wait_until_exited(replica_pid):
    """A call that reaches a replica, or a child that has its sockets, while it exits is lost."""

    def has_sockets(process):
        is_alive = process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
        return is_alive and os.getpgid(process.pid) == replica_pid

    wait_until(lambda: not filter_processes(has_sockets))


def find_grid_processes(home, *words):
    """The processes of this local grid whose command lines hold all the words."""
    from cortexgrid_nb.local import control

    found = []
    for process in control.find_processes(home.read()):
        with contextlib.suppress(psutil.Error):
            if all(word in " ".join(process.cmdline()) for word in words):
                found.append(process)
    return found


def find_overcommitted_gpus(grid):
    """From the GPUs that Ray gave each replica, and what its model asked for."""
    reserved_gib, sizes = Counter(), {}
    view = grid.controller.get_view()
    for reservation in view.reservations:
        for gpu_id in reservation.gpu_ids if reservation.is_ready else ():
            reserved_gib[reservation.node_name, gpu_id] += reservation.requirements.vram_gb / len(reservation.gpu_ids)
    for model in view.models.values():
        for replica in model.replicas:
            for gpu_id in replica.gpu_ids:
                reserved_gib[replica.node_name, gpu_id] += model.newest.requirements.vram_gb / len(replica.gpu_ids)
                sizes[replica.node_name, gpu_id] = replica.vram_mib / 1024
    return {gpu_id: gib for gpu_id, gib in reserved_gib.items() if gib > sizes.get(gpu_id, gib)}
