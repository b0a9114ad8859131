"""Starts Ray workers by forking a process that has already imported Ray and the models' libraries.

Importing is most of the time that a replica takes to start. The server runs no model code and touches no
card, and each fork hosts one actor. The raylet runs this file as its worker command, so it imports little
and nothing of this package at the top.
"""

import json
import os
import socket
import sys

SOCKET_VARIABLE = "CORTEXGRID_FORK_SOCKET"
USER_HOME_VARIABLE = "CORTEXGRID_USER_HOME"
CONTEXT_OPTION = "--serialized-runtime-env-context="
ALWAYS = ("ray.serve._private.replica", "ray.serve._private.controller", "cortexgrid_nb.runtime.controller.actor")
# Importing these starts no thread that a fork would lose. Any other library is imported by the replica.
FORK_SAFE = (
    "PIL",
    "numpy",
    "pandas",
    "scipy",
    "sentence_transformers",
    "sklearn",
    "tokenizers",
    "torch",
    "transformers",
)


def _connect() -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(os.environ[SOCKET_VARIABLE])
    return connection


def _send(connection: socket.socket, request: object, descriptors: list[int]) -> None:
    socket.send_fds(connection, [b"."], descriptors)
    connection.sendall(json.dumps(request).encode() + b"\n")


def preload(modules: list[str]) -> None:
    """Have the server import these before its next fork."""
    try:
        with _connect() as connection:
            _send(connection, {"preload": [name for name in modules if name.partition(".")[0] in FORK_SAFE]}, [])
    except (OSError, KeyError):
        pass  # without a server, workers start the slow way


def start_worker(arguments: list[str]) -> None:
    """Stand in for the worker until it ends: the raylet watches this process."""
    os.environ["HOME"] = os.environ[USER_HOME_VARIABLE]
    contexts = [json.loads(a.removeprefix(CONTEXT_OPTION)) for a in arguments if a.startswith(CONTEXT_OPTION)]
    if not any(context.get("env_vars") or context.get("command_prefix") for context in contexts):
        plain = [a for a in arguments if not a.startswith((CONTEXT_OPTION, "--language="))]
        try:
            with _connect() as connection:
                _send(connection, {"argv": plain, "environ": dict(os.environ)}, [0, 1, 2])
                if connection.recv(1):
                    connection.recv(1)
                    return
        except OSError:
            pass
    setup = os.path.join(os.path.dirname(arguments[0]), "setup_worker.py")
    os.execv(sys.executable, [sys.executable, setup, *arguments])


def serve(listener: socket.socket) -> None:
    import gc
    import signal

    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    stamps: dict[str, int] = {}
    _import(ALWAYS, stamps)
    while True:
        gc.freeze()  # a collection would write to, and so copy, every page that the forks share
        connection, _ = listener.accept()
        _, descriptors, _, _ = socket.recv_fds(connection, 1, 3)
        with connection, connection.makefile("rb") as lines:
            request = json.loads(lines.readline() or "{}")
            if _is_stale(stamps):
                os.set_inheritable(listener.fileno(), True)
                for descriptor in descriptors:
                    os.close(descriptor)
                os.execv(sys.executable, sys.orig_argv)
            _import(request.get("preload", ()), stamps)
            if "argv" in request and not _holds_a_card() and os.fork() == 0:
                listener.close()
                _become_worker(connection, descriptors, request["argv"], request["environ"])
        for descriptor in descriptors:
            os.close(descriptor)


def _import(modules: "tuple[str, ...] | list[str]", stamps: dict[str, int]) -> None:
    import contextlib
    import importlib

    if new := [name for name in modules if name not in sys.modules]:
        for name in new:
            with contextlib.suppress(Exception):  # the replica imports it again, and reports the error
                importlib.import_module(name)
        for name, module in list(sys.modules.items()):
            if "." not in name and name not in sys.stdlib_module_names and (file := vars(module).get("__file__")):
                with contextlib.suppress(OSError):
                    stamps.setdefault(file, os.stat(file).st_mtime_ns)


def _is_stale(stamps: dict[str, int]) -> bool:
    """Whether a package has been upgraded or removed since it was imported."""
    try:
        return any(os.stat(file).st_mtime_ns != stamp for file, stamp in stamps.items())
    except OSError:
        return True


def _holds_a_card() -> bool:
    """A child cannot use CUDA if some import has already started it."""
    import psutil

    folder = f"/proc/{os.getpid()}/fd"
    links = [os.path.realpath(f"{folder}/{name}") for name in os.listdir(folder)] if psutil.LINUX else []
    return any(link.startswith("/dev/nvidia-uvm") for link in links)


def _become_worker(connection: socket.socket, descriptors: list[int], argv: list[str], environ: dict[str, str]) -> None:
    import runpy
    import signal
    import threading

    os.setpgid(0, 0)  # the raylet ends a worker's whole group
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for target, descriptor in enumerate(descriptors):
        os.dup2(descriptor, target)
        os.close(descriptor)
    os.environ.update(environ)
    # These were seeded on import, and every replica would draw the same numbers.
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.seed()
    connection.sendall(b".")

    def end_with_stand_in() -> None:
        connection.recv(1)
        os._exit(1)

    threading.Thread(target=end_with_stand_in, daemon=True).start()
    sys.argv = argv
    try:
        runpy.run_path(argv[0], run_name="__main__")
    finally:
        os._exit(0)


if __name__ == "__main__":
    del sys.path[0]  # this directory's modules must not shadow others
    if sys.argv[1] == "--serve":
        serve(socket.socket(fileno=int(sys.argv[2])))
    else:
        start_worker(sys.argv[1:])
