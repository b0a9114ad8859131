"""The commands that deploy, inspect and remove models, for scripts and CI."""

import argparse
import dataclasses
import importlib
import json
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cortexgrid_nb.cli.cluster import describe_membership, describe_missing_grid
from cortexgrid_nb.errors import InvalidRequest, NotFound, ServiceError
from cortexgrid_nb.local import control
from cortexgrid_nb.local.home import Home
from cortexgrid_nb.notebook import options as magic_options
from cortexgrid_nb.records import DiskUsage, ModelRef, Records, format_size
from cortexgrid_nb.store.store import Store

if TYPE_CHECKING:
    from cortexgrid_nb.client.grid import Grid

DEPLOY_USAGE = "cortexgrid-nb deploy FILE.py:CLASS|SOURCE FAMILY[/SUFFIX[/RUN_NAME]] [options]"
NOTEBOOK_OPTIONS = ("--as", "--class", "--panel")


class UsageError(InvalidRequest):
    """The command line is wrong."""


def deploy_model(options: argparse.Namespace) -> int:
    """deploy a class from a file, or a Hugging Face or MLflow model, with the options of the magic"""
    from cortexgrid_nb.client.connection import get_last_grid
    from cortexgrid_nb.notebook.plain import ProgressPrinter
    from cortexgrid_nb.registry.sources import HUB_SCHEME, is_mlflow_uri, parse_source

    words = options.extra_arguments
    if {"-h", "--help"} & set(words):
        parser = magic_options.create_parser(excluded_flags=NOTEBOOK_OPTIONS)
        parser.usage, parser.description = DEPLOY_USAGE, None
        print(parser.format_help())
        return 0
    try:
        has_command = any(word.partition("=")[0] == "--command" for word in words)
        if len(words) < 2 or words[0].startswith("-"):
            raise InvalidRequest(f"usage: {DEPLOY_USAGE}")
        if flags := [word for word in words if word.partition("=")[0] in NOTEBOOK_OPTIONS]:
            raise InvalidRequest(f"{flags[0]} applies only in a notebook")
        source = None if has_command and words[1].startswith("-") else words[0]
        arguments = magic_options.parse_words(words[1:] if source else words)
        if "weights" in arguments:
            parse_source(arguments["weights"])
        model: Any = None
        if source:
            is_model = is_mlflow_uri(source) or source.startswith(HUB_SCHEME) or Path(source).expanduser().is_dir()
            model = parse_source(source) if is_model or has_command else _import_class(source)
    except InvalidRequest as error:
        raise UsageError(str(error)) from None
    wait = not arguments.pop("no_wait", False)
    get_last_grid().deploy(
        model, **arguments, wait=wait, watch=lambda rollout: setattr(rollout, "listener", ProgressPrinter())
    )
    return 0


def _import_class(target: str) -> Any:
    """Import the file as a module, so that its `if __name__ == "__main__"` block does not run."""
    filename, _, class_name = target.rpartition(":")
    path = Path(filename).expanduser().resolve()
    if path.suffix != ".py" or "." in path.stem or not class_name.isidentifier():
        raise InvalidRequest(
            f"{target!r} is neither FILE.py:CLASS nor a model's directory or its hf://, models:/ or runs:/ URI"
        )
    if not path.is_file():
        raise InvalidRequest(f"{filename} does not exist (looked for {path})")
    root, parts = path.parent, [] if path.stem == "__init__" else [path.stem]
    while (root / "__init__.py").is_file():
        root, parts = root.parent, [root.name, *parts]
    sys.path.insert(0, str(root))
    module = importlib.import_module(".".join(parts))
    if Path(getattr(module, "__file__", None) or "").resolve() != path:
        raise InvalidRequest(f"{filename} has the name of the module {module.__name__}, which is in use; rename it")
    if not isinstance(cls := getattr(module, class_name, None), type):
        names = [name for name, value in vars(module).items() if isinstance(value, type)]
        raise InvalidRequest(f"{filename} has no class {class_name}; it has {', '.join(names) or 'none'}")
    return cls


def print_logs(options: argparse.Namespace) -> int:
    """print a model's output and errors"""
    from cortexgrid_nb.client.connection import find_existing_grid
    from cortexgrid_nb.client.history import History

    ref, grid = ModelRef.parse(options.name), find_existing_grid()
    history = grid.history if grid else History(Store(str(Home().store)), None)
    lines = history.read_logs(ref, max(options.lines, 1))
    if not lines:
        _require_grid(grid).deployment(options.name)
    for line in history.follow_logs(ref, options.lines) if options.follow else lines if options.lines > 0 else ():
        print(line, flush=True)
    return 0


def print_key(options: argparse.Namespace) -> int:
    """print a model's key, for a shell variable"""
    grid = find_grid()
    print(grid.controller.get_key(grid.deployment(options.name).ref))
    return 0


def undeploy_model(options: argparse.Namespace) -> int:
    """stop serving a model; its versions are kept"""
    from cortexgrid_nb.client.deployment import Deployment
    from cortexgrid_nb.store.documents import get_record_key

    ref, grid = ModelRef.parse(options.name), find_grid()
    try:
        has_record = grid.store.backend.get_info(get_record_key(ref))  # a damaged one is not listed as deployed
        served = Deployment(grid, ref) if has_record else grid.deployment(options.name)
    except NotFound:
        if not options.missing_ok:
            raise
        print(f"{ref} is not deployed.")
    else:
        served.undeploy(force=options.force, timeout=options.timeout)
        print(f"Undeployed {ref}.")
    return 0


def print_status(options: argparse.Namespace) -> int:
    """show the GPUs, the deployed models and what uses the disk"""
    from cortexgrid_nb.client.connection import find_existing_grid
    from cortexgrid_nb.notebook.plain import format_grid

    grid, membership = find_existing_grid(), describe_membership()
    is_running = bool(grid or control.find_active_run(control.find_cluster_home(Home())))
    if options.json:
        description = _describe_grid(grid) if grid else {"running": is_running}
        print(json.dumps(description | ({"membership": membership} if membership else {}), indent=2))
        return 0 if is_running else 1
    if membership:
        print(membership, flush=True)
    if grid:
        print(format_grid(grid, grid.controller.get_view()), flush=True)
        if usage := _read_disk_usage(grid):
            print("Disk", *map(_format_usage, usage), sep="\n")
    elif is_running or not membership:
        print(describe_missing_grid())
    return 0 if is_running else 1


def collect_garbage(options: argparse.Namespace) -> int:
    """free what no version and no deployment uses"""
    from cortexgrid_nb.client.connection import find_existing_grid
    from cortexgrid_nb.registry.models import Registry
    from cortexgrid_nb.runtime.node.disk import inspect_disk

    file_count, size_bytes, home = 0, 0, Home()
    if grid := find_existing_grid():
        file_count, size_bytes = grid.gc(options.keep_last)
    elif home.registry.exists():
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        with home.acquire_ownership():  # no controller may start while this process edits the deployments' records
            store = Store(str(home.store))
            file_count, size_bytes = Registry(home.mlflow_uri, store, home.cache).gc(options.keep_last)
            disk = inspect_disk(str(home.cache), store, trim=True)
        file_count, size_bytes = file_count + disk.freed_file_count, size_bytes + disk.freed_bytes
    elif describe_membership():
        raise ServiceError(describe_missing_grid())
    print(f"Freed {format_size(size_bytes)} in {file_count} files.")
    return 0


def find_grid() -> "Grid":
    """Return the grid that is configured or running."""
    from cortexgrid_nb.client.connection import find_existing_grid

    return _require_grid(find_existing_grid())


def _require_grid(grid: "Grid | None") -> "Grid":
    if grid is None:
        raise ServiceError(describe_missing_grid())
    return grid


def _describe_grid(grid: "Grid") -> dict[str, Any]:
    view = grid.controller.get_view()
    models = [
        {
            "name": name,
            "phase": model.phase,
            "message": model.message,
            "url": grid.router_url + model.ref.route,
            "version": model.release.version if model.release else None,
            "owner": model.owner,
            "replicas": [dataclasses.asdict(replica) for replica in model.replicas],
            "usage": dataclasses.asdict(model.usage),
        }
        for name, model in sorted(view.models.items())
    ]
    nodes = [
        {"name": n.name, "gpu_count": n.gpu_count, "gpu_memory_mib": n.gpu_memory_mib} for n in view.snapshot.nodes
    ]
    disk = _read_disk_usage(grid).to_rows()
    return {"running": True, "serve_url": grid.serve_url, "nodes": nodes, "models": models, "disk": disk}


def _read_disk_usage(grid: "Grid") -> Records[DiskUsage]:
    """A node that has just stopped cannot be inspected, and that is when the rest of the status is needed."""
    try:
        return grid.get_disk_usage()
    except ServiceError as error:
        print(f"Disk usage is unavailable: {error}", file=sys.stderr)
        return Records()


def _format_usage(usage: DiskUsage) -> str:
    versions = (
        f" in {usage.version_count} version{'s' if usage.version_count > 1 else ''}" if usage.version_count else ""
    )
    return f"  {usage.location}, {usage.name}: {format_size(usage.size_bytes)}{versions}"
