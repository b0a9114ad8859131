"""The `cortexgrid-nb` command. `%cortexgrid ARGS` runs the same commands."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from cortexgrid_nb.cli import cluster, serving, sharing
from cortexgrid_nb.errors import CortexGridError, InvalidRequest, WaitTimeout
from cortexgrid_nb.local import control
from cortexgrid_nb.local.home import Home
from cortexgrid_nb.local.layout import describe_nodes, detect_nodes, format_node_arguments
from cortexgrid_nb.store.cache import remove_tree

EXIT_CODES: dict[type, int] = {serving.UsageError: 2, WaitTimeout: 3}


def run_demo(_: argparse.Namespace) -> int:
    """serve a small model on a temporary grid, call it, and clean up"""
    home = Home(tempfile.mkdtemp(prefix="cortexgrid-demo-"))
    try:
        control.start_grid(home, "12,24", lambda text: print(text.partition(" It outlives")[0], flush=True))
        environment = os.environ | {"CORTEXGRID_HOME": str(home.path)}
        return subprocess.call([sys.executable, "-P", "-m", "cortexgrid_nb.cli.demo"], env=environment)
    finally:
        control.stop_grid(home)
        remove_tree(home.path)
        print("Removed the temporary grid.")


def open_lab(options: argparse.Namespace) -> int:
    """open JupyterLab on a copy of the tutorials; other options go to JupyterLab"""
    package, target = Path(__file__).parents[1], Path(options.dir).expanduser().absolute()
    source = package / "tutorials" if (package / "tutorials").is_dir() else package.parent / "notebooks"
    target.mkdir(parents=True, exist_ok=True)
    for notebook in source.glob("*.ipynb"):
        if not (target / notebook.name).exists():  # a copy may hold the user's edits
            shutil.copyfile(notebook, target / notebook.name)
    start = "--LabApp.default_url=/lab/tree/01-quickstart.ipynb"
    os.chdir(target)
    os.execv(sys.executable, [sys.executable, "-m", "jupyterlab", start, *options.extra_arguments])


def start_grid(options: argparse.Namespace) -> int:
    """start the local grid"""
    run = control.start_grid(Home(), options.simulate, print)
    print(f"Serving at {run.serve_url} with {describe_nodes(run.nodes)}.")
    return 0


def stop_grid(options: argparse.Namespace) -> int:
    """stop the local grid, or this machine's part of a cluster; the models are kept"""
    messages = []
    for home in (Home(), control.find_cluster_home(Home())):
        if run := control.find_active_run(home):
            cluster.prepare_stop(home, run, force=options.force, timeout=options.timeout)
        if control.stop_grid(home) and (run := home.read()):
            outcome = "move to other nodes" if run.member else "are restored at the next start"
            messages.append(
                f"Stopped {'the local grid' if run.is_local else run.describe_role()}. Its models {outcome}."
            )
    print("\n".join(messages) or "No local grid is running.")
    return 0


def run_doctor(options: argparse.Namespace) -> int:
    """check each service, version and credential"""
    from cortexgrid_nb.cli.doctor import run_checks

    failed = False
    for finding in run_checks(options.gpu):
        print(f"{finding.status:<5} {finding.subject}: {finding.text}", flush=True)
        failed |= finding.status == "FAIL"
    return int(failed)


def print_node_arguments(_: argparse.Namespace) -> int:
    """print the `ray start` flags for this machine's GPUs"""
    if not (nodes := detect_nodes()):
        raise InvalidRequest("NVML finds no GPU here; a node without one needs no flags")
    print("\n".join(format_node_arguments(nodes)))
    return 0


COMMANDS = {
    "demo": run_demo,
    "lab": open_lab,
    "up": start_grid,
    "head": cluster.start_head,
    "join": cluster.join_cluster,
    "down": stop_grid,
    "deploy": serving.deploy_model,
    "logs": serving.print_logs,
    "key": serving.print_key,
    "undeploy": serving.undeploy_model,
    "status": serving.print_status,
    "doctor": run_doctor,
    "node-args": print_node_arguments,
    "gc": serving.collect_garbage,
}


def create_parser(program: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(program, description="Serve notebook classes on Ray.", allow_abbrev=False)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add_command(name: str, command: sharing.Command) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=command.__doc__, allow_abbrev=False, add_help=name != "deploy")
        subparser.set_defaults(run=command)
        return subparser

    parsers = {name: add_command(name, command) for name, command in COMMANDS.items()}
    sharing.add_commands(add_command)
    parsers["down"].add_argument("--force", action="store_true", help="end running jobs, and wait for no request")
    parsers["down"].add_argument("--timeout", type=float, default=300, metavar="SECONDS", help="for a node's drain")
    for name in ("up", "head", "join"):
        parsers[name].add_argument(
            "--simulate", metavar="12,24,2x80", help="nodes to simulate, in GiB per GPU; '' for none"
        )
    parsers["head"].add_argument("--store", metavar="URI", help="s3://BUCKET/PREFIX, or a shared directory")
    parsers["head"].add_argument("--host", help="this machine's name or IP; default: that of its default route")
    parsers["join"].add_argument("address", nargs="?", metavar="ADDRESS", help="as `head` prints it")
    parsers["lab"].add_argument("--dir", default="cortexgrid-tutorials", help="the directory for the copy")
    for name in ("logs", "key", "undeploy"):
        parsers[name].add_argument("name", metavar="FAMILY[/SUFFIX[/RUN_NAME]]")
    parsers["logs"].add_argument("-n", "--lines", type=int, default=200, metavar="N", help="default 200")
    parsers["logs"].add_argument("-f", "--follow", action="store_true", help="then print each new line")
    parsers["undeploy"].add_argument("--force", action="store_true", help="do not wait for requests in flight")
    parsers["undeploy"].add_argument("--timeout", type=float, default=300, metavar="SECONDS", help="default 300")
    parsers["undeploy"].add_argument("--missing-ok", action="store_true", help="succeed if it is not deployed")
    parsers["doctor"].add_argument("--gpu", action="store_true", help="also deploy, suspend and resume a small model")
    parsers["status"].add_argument("--json", action="store_true", help="print one JSON object")
    parsers["gc"].add_argument(
        "--keep-last", type=int, metavar="N", help="first delete all but each model's newest N and served versions"
    )
    return parser


def run_command(arguments: Sequence[str] | None, program: str) -> int:
    parser = create_parser(program)
    options, extra_arguments = parser.parse_known_args(arguments)
    if extra_arguments and options.command not in ("lab", "deploy"):
        parser.error(f"unrecognized arguments: {' '.join(extra_arguments)}")
    options.extra_arguments = extra_arguments
    return int(options.run(options))


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        return run_command(arguments, "cortexgrid-nb")
    except CortexGridError as error:
        print(f"cortexgrid-nb: {error}", file=sys.stderr)
        return EXIT_CODES.get(type(error), 1)
    except BrokenPipeError:  # the reader has left, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except KeyboardInterrupt:
        return 130
