"""Starts Ray workers by forking a process that has already imported Ray and the models' libraries.

Importing is most of the time that a replica takes to start. The server runs no model code and touches no
GPU, and each fork runs one actor. This file is also the command that starts each worker, so it imports little
and nothing of this package at the top.
"""

import json
import os
import socket
import sys

TYPE_CHECKING = False  # importing `typing` would delay every worker
if TYPE_CHECKING:
    import subprocess
    from collections.abc import Callable, Mapping
    from typing import Any

SOCKET_VARIABLE = "CORTEXGRID_FORK_SOCKET"
USER_ENVIRONMENT_VARIABLE = "CORTEXGRID_USER_ENVIRONMENT"
"""The user's own values, as JSON, of the variables that were overridden for Ray's daemons."""
NODE_CACHE_VARIABLE = "CORTEXGRID_NODE_CACHE"
WORKER_VARIABLE = "CORTEXGRID_WORKER"
"""What a replica's process needs, as JSON: `imports`, and its `overlay` of packages within the node's `cache`."""
RAYLET_PID_VARIABLE = "RAY_RAYLET_PID"
RAYLET_POLL_INTERVAL_S = 2
RAYLET_OPTION = "--raylet-name="
CONTEXT_OPTION = "--serialized-runtime-env-context="
BASE_MODULES = (
    "cortexgrid_nb.runtime.actors.launch",
    # Every replica imports these on first use.
    "anyio._backends._asyncio",
    "pyarrow.json",
    "pydantic.dataclasses",
    "pydantic.v1",
    "threadpoolctl",
    "uvicorn.lifespan.off",
    "uvicorn.protocols.http.auto",
    "uvicorn.protocols.websockets.auto",
)
# Importing these starts no thread that a fork would lose. Any other library is imported by the replica.
LARGE_LIBRARIES = ("pandas", "sentence_transformers", "sklearn", "torch", "transformers")
FORK_SAFE = (*LARGE_LIBRARIES, "PIL", "numpy", "scipy", "tokenizers")


def _connect(path: str) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(path)
    return connection


def _send_request(connection: socket.socket, request: object, descriptors: list[int]) -> None:
    socket.send_fds(connection, [b"."], descriptors)
    connection.sendall(json.dumps(request).encode() + b"\n")


def restore_user_environment() -> None:
    for name, value in json.loads(os.environ.get(USER_ENVIRONMENT_VARIABLE, "{}")).items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def get_node_cache(default: str) -> str:
    return os.path.expanduser(os.environ.get(NODE_CACHE_VARIABLE) or default)


def preload_modules(modules: list[str], environment: "dict[str, str] | None") -> None:
    """Make the server import these before its next fork, under the deploying kernel's environment variables."""
    try:
        with _connect(os.environ[SOCKET_VARIABLE]) as connection:
            _send_request(connection, {"preload": modules, "variables": environment}, [])
    except (OSError, KeyError):
        pass  # without a server, workers start a new interpreter


def start_server(listener: socket.socket) -> "subprocess.Popen[bytes]":
    import subprocess

    return subprocess.Popen(
        [sys.executable, __file__, "--serve", str(listener.fileno())],
        stdin=subprocess.DEVNULL,
        pass_fds=[listener.fileno()],
        start_new_session=True,
        # Asking whether CUDA is available must not initialize it before a fork.
        env=os.environ | {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"},
    )


def start_worker(arguments: list[str]) -> None:
    """The worker command of a raylet that this package has started. Its supervisor runs the server."""
    restore_user_environment()
    contexts = (json.loads(a.removeprefix(CONTEXT_OPTION)) for a in arguments if a.startswith(CONTEXT_OPTION))
    context: dict[str, Any] = next(contexts, {})
    variables = context.get("env_vars") or {}
    has_own_command = context.get("command_prefix") or context.get("py_executable", sys.executable) != sys.executable
    if has_own_command or variables.keys() - {WORKER_VARIABLE}:
        setup = os.path.join(os.path.dirname(arguments[0]), "setup_worker.py")
        os.execv(sys.executable, [sys.executable, setup, *arguments])
    os.environ.update(variables)
    plain_arguments = [a for a in arguments if not a.startswith((CONTEXT_OPTION, "--language="))]
    _run_worker(plain_arguments, lambda: _connect(os.environ[SOCKET_VARIABLE]))


def start_replica(arguments: list[str]) -> None:
    """The `py_executable` of a replica on someone else's Ray. The first on each node starts the server."""
    path = next(a.removeprefix(RAYLET_OPTION) for a in arguments if a.startswith(RAYLET_OPTION)) + ".fork"

    def connect_or_start_server() -> socket.socket:
        import fcntl

        with open(f"{path}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            try:
                return _connect(path)
            except ConnectionRefusedError:
                os.unlink(path)
            except FileNotFoundError:
                pass
            with socket.socket(socket.AF_UNIX) as listener:
                listener.bind(path)
                os.chmod(path, 0o600)  # whoever connects can run code
                listener.listen()
                start_server(listener)
                return _connect(path)

    _run_worker(arguments, connect_or_start_server)


def _run_worker(arguments: list[str], connect: "Callable[[], socket.socket]") -> None:
    """Run until the worker ends, because the raylet watches this process."""
    needs = json.loads(os.environ.get(WORKER_VARIABLE, "{}"))
    overlay = os.path.join(get_node_cache(needs["cache"]), needs["overlay"]) if needs else ""
    try:
        if os.path.isdir(overlay) and os.listdir(overlay):  # its packages must precede every import
            os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [overlay, os.environ.get("PYTHONPATH")]))
        else:
            with connect() as connection:
                request = {"argv": arguments, "environ": dict(os.environ), "preload": needs.get("imports", [])}
                _send_request(connection, request, [0, 1, 2])
                if connection.recv(1):
                    connection.recv(1)
                    return
    except OSError:
        pass
    os.execv(sys.executable, [sys.executable, *arguments])


def _select_import_variables(environment: "Mapping[str, str]") -> dict[str, str]:
    """These choose the release of this package, and Serve's settings."""
    return {name: value for name, value in environment.items() if name.startswith(("PYTHONPATH", "RAY_SERVE_"))}


def _accept_connection(listener: socket.socket) -> socket.socket:
    """A server that a replica has started has no supervisor, and ends with the raylet."""
    import select

    raylet_pid = os.environ.get(RAYLET_PID_VARIABLE)
    while raylet_pid and not select.select([listener], [], [], RAYLET_POLL_INTERVAL_S)[0]:
        if not os.path.exists(f"/proc/{raylet_pid}/exe"):
            sys.exit()
    return listener.accept()[0]


def run_server(listener: socket.socket) -> None:
    import gc
    import signal

    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    restore_user_environment()
    import_variables = _select_import_variables(os.environ)
    modification_times: dict[str, int] = {}
    _import_modules(BASE_MODULES, modification_times)

    from cortexgrid_nb.bundle.manifest import Manifest
    from cortexgrid_nb.gpu.cuda import has_cuda_context
    from cortexgrid_nb.runtime.environment import TrackedEnvironment
    from cortexgrid_nb.store.store import get_adapter
    from cortexgrid_nb.store.tree import Tree

    for kind in (Manifest, Tree):  # every replica would build these validators
        get_adapter(kind)
    environment = TrackedEnvironment()
    while True:
        gc.freeze()  # a collection would write to, and so copy, every page that the forks share
        connection = _accept_connection(listener)
        _, descriptors, _, _ = socket.recv_fds(connection, 1, 3)
        with connection, connection.makefile("rb") as lines:
            request = json.loads(lines.readline() or "{}")
            has_supervisor = RAYLET_PID_VARIABLE not in os.environ
            if not has_supervisor and _select_import_variables(request.get("environ", {})) != import_variables:
                return  # after an upgrade; the next replica starts a new server
            # A library that has read a variable on import would keep its old value in every fork.
            # One that it has set on import, here as in the kernel, already has the new value.
            variables, present = request.get("variables"), os.environ.copy()
            names = environment.apply_variables(variables) if variables else ()
            has_stale_variable = any(present.get(name) != variables.get(name) for name in names)
            if has_stale_variable or _has_stale_module(modification_times):
                os.set_inheritable(listener.fileno(), True)
                for descriptor in descriptors:
                    os.close(descriptor)
                os.environ[USER_ENVIRONMENT_VARIABLE] = "{}"
                os.execv(sys.executable, sys.orig_argv)
            fork_safe_modules = [name for name in request.get("preload", ()) if name.partition(".")[0] in FORK_SAFE]
            _import_modules(fork_safe_modules, modification_times)
            if "argv" in request and not has_cuda_context(os.getpid()) and os.fork() == 0:  # a child could not use CUDA
                listener.close()
                _become_worker(connection, descriptors, request["argv"], request["environ"])
        for descriptor in descriptors:
            os.close(descriptor)


def _import_modules(modules: "tuple[str, ...] | list[str]", modification_times: dict[str, int]) -> None:
    import contextlib
    import importlib

    if new := [name for name in modules if name not in sys.modules]:
        for name in new:
            with contextlib.suppress(Exception):  # the replica imports it again, and reports the error
                importlib.import_module(name)
        if threadpoolctl := sys.modules.get("threadpoolctl"):
            threadpoolctl.ThreadpoolController()  # it caches the native libraries, for which each replica would search
        for name, module in list(sys.modules.items()):
            if "." not in name and name not in sys.stdlib_module_names and (file := vars(module).get("__file__")):
                with contextlib.suppress(OSError):
                    modification_times.setdefault(file, os.stat(file).st_mtime_ns)


def _has_stale_module(modification_times: dict[str, int]) -> bool:
    """Whether a package has been upgraded or removed since it was imported."""
    try:
        return any(os.stat(file).st_mtime_ns != time for file, time in modification_times.items())
    except OSError:
        return True


def _become_worker(connection: socket.socket, descriptors: list[int], argv: list[str], environ: dict[str, str]) -> None:
    import runpy
    import signal
    import threading

    from cortexgrid_nb.runtime.ray_adapter.internals import reread_visible_devices

    os.setpgid(0, 0)  # the raylet ends a worker's whole group
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for target, descriptor in enumerate(descriptors):
        os.dup2(descriptor, target)
        os.close(descriptor)
    os.environ.clear()
    os.environ.update(environ)
    reread_visible_devices()
    # These were seeded on import, and every replica would draw the same numbers.
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.seed()
    connection.sendall(b".")

    def exit_with_parent_worker() -> None:
        connection.recv(1)
        os._exit(1)

    threading.Thread(target=exit_with_parent_worker, daemon=True).start()
    sys.argv = argv
    try:
        runpy.run_path(argv[0], run_name="__main__")
    finally:
        os._exit(0)


if __name__ == "__main__":
    if not sys.flags.safe_path:
        del sys.path[0]  # this directory's modules must not shadow others
    if sys.argv[1] == "--serve":
        run_server(socket.socket(fileno=int(sys.argv[2])))
    elif sys.argv[1] == "--replica":
        start_replica(sys.argv[2:])
    else:
        start_worker(sys.argv[1:])
