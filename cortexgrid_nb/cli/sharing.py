"""The commands that manage a deployed model, keys, jobs, reservations and nodes. Each calls the Python API."""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from cortexgrid_nb.cli.serving import UsageError, find_grid
from cortexgrid_nb.records import ModelRef, Records
from cortexgrid_nb.runtime.parent_watch import create_parent_watch

if TYPE_CHECKING:
    from cortexgrid_nb.client.deployment import Deployment

type Command = Callable[[argparse.Namespace], int]

MODEL_COMMANDS: dict[str, tuple[str, Callable[["Deployment", Any], None]]] = {
    "pause": ("release a model's GPU", lambda s, o: s.pause(unload=o.unload, force=o.force, timeout=o.timeout)),
    "resume": ("resume a model now, or try a failed one again", lambda s, o: s.resume(o.timeout)),
    "restart": ("replace a model's processes", lambda s, o: s.restart(o.timeout)),
    "rollback": ("serve an earlier version", lambda s, o: s.rollback(o.timeout, version=o.version)),
    "scale": ("set a model's maximum number of replicas", lambda s, o: s.scale(o.num_replicas)),
    "pin": ("never pause a model for another", lambda s, o: s.pin(o.duration)),
    "unpin": ("let the scheduler pause a model again", lambda s, o: s.unpin()),
    "disable": ("pause a model, and refuse its calls", lambda s, o: s.disable(o.timeout)),
    "enable": ("accept a disabled model's calls again", lambda s, o: s.enable()),
}


def add_commands(add_command: Callable[[str, Command], argparse.ArgumentParser]) -> None:
    parsers = {name: add_command(name, _create_model_command(name)) for name in MODEL_COMMANDS}
    for parser in parsers.values():
        parser.add_argument("name", metavar="FAMILY[/SUFFIX[/RUN_NAME]]")
    commands = {"keys": manage_keys, "jobs": manage_jobs, "usage": print_usage, "reserve": run_in_reservation}
    parsers |= {name: add_command(name, command) for name, command in (commands | {"drain": drain_node}).items()}
    for name in ("pause", "resume", "restart", "rollback", "disable", "drain", "reserve"):
        parsers[name].add_argument("--timeout", type=float, default=300, metavar="SECONDS", help="default 300")
    for name in ("pause", "drain"):
        parsers[name].add_argument("--force", action="store_true", help="end running jobs")
    for name in ("keys", "jobs", "usage"):
        parsers[name].add_argument("--json", action="store_true", help="print the list as JSON")
    parsers["pause"].add_argument("--unload", action="store_true", help="also end its process")
    parsers["rollback"].add_argument("--version", type=int, help="default: the one served before")
    parsers["scale"].add_argument("num_replicas", type=int, metavar="N")
    parsers["pin"].add_argument("--duration", help="such as 30m or 4h; default: until `unpin`")
    parsers["keys"].add_argument("action", nargs="?", choices=["list", "create", "revoke"], default="list")
    parsers["keys"].add_argument("name", nargs="?", metavar="NAME")
    parsers["keys"].add_argument("--model", action="append", help="a name or pattern; default: your own models")
    parsers["keys"].add_argument("--expires-in", metavar="DURATION")
    parsers["keys"].add_argument("--max-concurrency", type=int, metavar="N")
    parsers["jobs"].add_argument("action", nargs="?", choices=["list", "status", "result", "cancel"], default="list")
    parsers["jobs"].add_argument("name", nargs="?", metavar="ID", help="for `list`, a model")
    parsers["usage"].add_argument("--since", help="a duration such as 7d, or an ISO 8601 time")
    parsers["drain"].add_argument("name", metavar="NODE")
    parsers["drain"].add_argument("--undo", action="store_true", help="place models on it again")
    parsers["reserve"].add_argument("--vram-gb", type=float, default=0, metavar="N")
    parsers["reserve"].add_argument("--num-gpus", type=float, default=0, metavar="N")
    parsers["reserve"].add_argument("--duration", default="4h", help="default 4h")
    parsers["reserve"].add_argument("--node", help="default: any node of this machine")
    parsers["reserve"].add_argument("arguments", nargs=argparse.REMAINDER, metavar="-- COMMAND ...")


def _create_model_command(name: str) -> Command:
    def run_command(options: argparse.Namespace) -> int:
        MODEL_COMMANDS[name][1](served := find_grid().deployment(options.name), options)
        status = served.status()
        print(f"{served.ref}: {status.phase}, {status.message.splitlines()[-1]}")
        return 0

    run_command.__doc__ = MODEL_COMMANDS[name][0]
    return run_command


def _print_records(records: Records[Any], options: argparse.Namespace) -> None:
    print(json.dumps(records.to_rows(), indent=2, default=str) if options.json else repr(records))


def _require_name(options: argparse.Namespace) -> str:
    if not options.name:
        raise UsageError(
            f"`{options.command} {options.action}` needs {'a NAME' if options.command == 'keys' else 'an ID'}"
        )
    return str(options.name)


def manage_keys(options: argparse.Namespace) -> int:
    """list, create or revoke named keys"""
    if options.action == "create":
        limits = {"expires_in": options.expires_in, "max_concurrency": options.max_concurrency}
        print(find_grid().create_key(_require_name(options), options.model, **limits))
    elif options.action == "revoke":
        find_grid().revoke_key(_require_name(options))
    else:
        _print_records(find_grid().list_keys(), options)
    return 0


def manage_jobs(options: argparse.Namespace) -> int:
    """list jobs; print one's status, or its result as JSON or bytes; or cancel it"""
    grid = find_grid()
    if options.action == "list":
        ref = ModelRef.parse(options.name) if options.name else None
        if not (statuses := grid.controller.list_jobs(ref)) and ref:
            grid.deployment(options.name)  # raises NotFound for a mistyped name
        _print_records(Records(statuses), options)
    elif options.action == "result":
        from cortexgrid_nb.runtime.replica.http.results import to_json

        result = grid.get_job(_require_name(options)).result()
        sys.stdout.buffer.write(result if isinstance(result, bytes) else to_json(result) + b"\n")
    else:
        print(getattr(grid.get_job(_require_name(options)), options.action)())
    return 0


def print_usage(options: argparse.Namespace) -> int:
    """print GPU time, requests and tokens by model and owner"""
    _print_records(find_grid().get_usage(options.since), options)
    return 0


def drain_node(options: argparse.Namespace) -> int:
    """move the models off a node, and place nothing there"""
    if options.undo:
        find_grid().undrain_node(options.name)
    else:
        find_grid().drain_node(options.name, force=options.force, timeout=options.timeout)
    print(f"{options.name} {'takes models again' if options.undo else 'is drained'}.")
    return 0


def run_in_reservation(options: argparse.Namespace) -> int:
    """run a command on GPU memory that the grid keeps free for it"""
    if not (arguments := options.arguments[options.arguments[:1] == ["--"] :]):
        raise UsageError("give the command after `--`, as in `reserve --vram-gb 20 -- python train.py`")
    if not shutil.which(arguments[0]):
        raise UsageError(f"{arguments[0]!r} is not an executable, or not on PATH")
    keywords = {name: getattr(options, name) for name in ("vram_gb", "num_gpus", "duration", "node", "timeout")}
    with find_grid().reserve(**keywords) as reservation:
        print(repr(reservation)[1:-1], file=sys.stderr, flush=True)
        environment = os.environ | {"CUDA_VISIBLE_DEVICES": ",".join(reservation.gpu_uuids)}
        with subprocess.Popen(arguments, env=environment, preexec_fn=create_parent_watch(signal.SIGTERM)) as process:
            # A terminal sends SIGINT to the command too, which may still save a checkpoint.
            handlers = {signal.SIGINT: lambda *_: None, signal.SIGTERM: lambda *_: process.terminate()}
            previous_handlers = {number: signal.signal(number, handler) for number, handler in handlers.items()}
            try:
                code = process.wait()
            finally:
                for number, handler in previous_handlers.items():
                    signal.signal(number, handler)
    return code if code >= 0 else 128 - code
