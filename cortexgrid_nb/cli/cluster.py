"""The commands that make this machine part of a lab's cluster."""

import argparse
import contextlib
import os
import shlex

from cortexgrid_nb.errors import NotFound, ServiceError, StoreError
from cortexgrid_nb.local import cluster, control
from cortexgrid_nb.local.home import Home, Run
from cortexgrid_nb.local.layout import describe_nodes

STORE_VARIABLES = ("AWS_ENDPOINT_URL",)


def start_head(options: argparse.Namespace) -> int:
    """start a cluster's head on this machine, and print how to join and use it"""
    run = cluster.start_head(options.store, options.host, options.simulate, print)
    assert run.head is not None
    variables = cluster.create_client_variables(Home().get_head_home(), run, run.head)
    is_s3 = run.head.store.startswith("s3://")
    store_variables = {name: os.environ[name] for name in STORE_VARIABLES if is_s3 and name in os.environ}
    join_variables = store_variables | {cluster.TOKEN_VARIABLE: variables[cluster.TOKEN_VARIABLE]}
    condition = "with the store's credentials" if is_s3 else "with the store's directory mounted"
    print(f"\nOn each other GPU machine, {condition}:\n")
    print("   ", *_format_assignments(join_variables), "cortexgrid-nb join", run.head.address)
    print(f"\nFor each kernel, {condition} (these values control the cluster; share them privately):\n")
    print(*(f"    export {line}" for line in _format_assignments(variables | store_variables)), sep="\n")
    return 0


def join_cluster(options: argparse.Namespace) -> int:
    """add this machine and its GPUs to a cluster"""
    cluster.join_cluster(options.address, options.simulate, print)
    print(describe_membership())
    return 0


def prepare_stop(home: Home, run: Run, *, force: bool, timeout: float) -> None:
    """Raise Conflict for a running job. Drain a node, or save the history. A grid that does not respond just stops."""
    from cortexgrid_nb.client.deployment import Deadline
    from cortexgrid_nb.client.maintenance import drain_node

    with contextlib.suppress(ServiceError, NotFound, StoreError):
        if run.member and not force:
            deadline = Deadline(timeout)
            for node_id in run.member.node_ids:
                drain_node(control.create_controller_client(home, run), node_id, deadline, force=False, until_exit=True)
        elif not run.member:
            (controller := control.create_controller_client(home, run)).save_history()
            if not force:
                controller.check_no_running_jobs("stopping the grid")


def describe_membership() -> str:
    """Return an empty text if this machine has never been part of a cluster."""
    home = control.find_cluster_home(Home())
    if not (run := home.read()):
        return ""
    description = f"{run.describe_role()}, with {describe_nodes(run.nodes)}"
    if control.find_active_run(home):
        return f"This machine is {description}."
    if control.find_supervisor(run):
        return f"This machine is reconnecting as {description}; see {home.log}."
    return f"This machine was {description}; `{home.format_command('head' if run.head else 'join')}` starts it again."


def describe_missing_grid() -> str:
    """Say how to get a grid, when none is configured or running."""
    home = control.find_cluster_home(Home())
    if (run := home.read()) and control.find_supervisor(run):
        return f"No cluster is configured. {control.EXPORT_HINT}." if run.member else "The head is still starting."
    if run and run.head:
        return f"No grid is running; `{home.format_command('head')}` starts this machine's cluster again."
    return f"No local grid is running; `{home.format_command('up')}` starts it."


def _format_assignments(variables: dict[str, str]) -> list[str]:
    return [f"{name}={shlex.quote(value)}" for name, value in variables.items()]
