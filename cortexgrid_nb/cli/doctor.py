"""Checks each service that a grid needs, from here and from its nodes."""

import itertools
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from urllib.parse import urlsplit

from cortexgrid_nb.cli.cluster import describe_membership, describe_missing_grid
from cortexgrid_nb.cli.findings import Finding
from cortexgrid_nb.cli.gpu_check import check_gpus
from cortexgrid_nb.client.bootstrap import check_ray
from cortexgrid_nb.client.connection import find_existing_grid, get_last_grid
from cortexgrid_nb.client.grid import Grid
from cortexgrid_nb.errors import CortexGridError
from cortexgrid_nb.local.home import Home
from cortexgrid_nb.local.layout import describe_nodes, detect_nodes, list_visible_gpus
from cortexgrid_nb.protocol.dashboard import Dashboard
from cortexgrid_nb.protocol.schemas import PROTOCOL, NodeCheck
from cortexgrid_nb.records import ServingPhase, format_gib, redact_credentials


def run_checks(with_gpu: bool = False) -> Iterator[Finding]:
    """`with_gpu` starts the local grid if there is no grid."""
    for finding in itertools.chain(_check_services(), check_gpus(get_last_grid()) if with_gpu else ()):
        yield replace(finding, text=redact_credentials(finding.text))


def _check_services() -> Iterator[Finding]:
    home, grid = Home(), find_existing_grid()
    if membership := describe_membership():
        yield Finding("note", "cluster", membership)
    if grid is None or grid.is_local:
        yield from (
            Finding("note", f"GPU {gpu.uuid}", f"not used: {gpu.error}") for gpu in list_visible_gpus() if gpu.error
        )
    if grid is None:
        yield Finding("ok", "this machine", describe_nodes(detect_nodes()))
        yield Finding("note", "grid", describe_missing_grid())
        return
    if grid.is_local:
        yield Finding("ok", "local grid", f"running in {home.path}")
    else:
        dashboard = Dashboard(grid.ray_url)
        yield _run_check(
            "Ray", lambda: f"{check_ray(dashboard)} at {dashboard.url}", lambda: dashboard.request("GET", "/api/jobs/")
        )
    yield _run_check("MLflow", lambda: grid.mlflow_uri, lambda: next(grid.registry.versions.list_all(), None))
    yield _run_check("store", lambda: grid.store.uri, grid.store.check_access)
    try:
        yield from _check_cluster(grid)
    except CortexGridError as error:
        yield Finding("FAIL", "controller", f"{error}. cg.connect() starts it where there is none")


def _run_check(subject: str, summary: Callable[[], str], probe: Callable[[], object]) -> Finding:
    try:
        probe()
        return Finding("ok", subject, summary())
    except CortexGridError as error:
        return Finding("FAIL", subject, str(error))


def _check_cluster(grid: Grid) -> Iterator[Finding]:
    info = grid.controller.hello()
    python = ".".join(map(str, info.python))
    if info.protocol != PROTOCOL:
        yield Finding("FAIL", "controller", "it is from another release of cortexgrid-nb; cg.connect() upgrades it")
        return
    yield Finding("ok", "controller", f"at {grid.serve_url}, on Ray {info.ray} and Python {python}")
    if info.python != sys.version_info[:2]:
        yield Finding("note", "Python", f"the cluster runs {python}, so only code whose source is known can be bundled")
    check, view = grid.controller.check_grid(), grid.controller.get_view()
    for message in check.unreadable_documents.values():
        yield Finding("FAIL", "store", f"{message}. Deploy, undeploy or configure again to replace it")
    for node_check in check.nodes:
        yield from _check_node(node_check)
    yield Finding("ok", "tiers", ", ".join(map(format_gib, grid.vram_tiers())) or "no GPU")
    for node in view.snapshot.nodes:
        if node.gpu_count and not node.labelled:
            hint = "does not advertise vram_mib; `cortexgrid-nb node-args` prints the flags"
            yield Finding("note", f"node {node.name}", hint)
    for name, model in view.models.items():
        if call := model.long_call:
            yield Finding("note", f"model {name}", f"{call}; restart() ends it\n{call.stack}".strip())
        elif model.phase in (ServingPhase.UNHEALTHY, ServingPhase.FAILED):
            yield Finding("note", f"model {name}", f"{model.phase}: {model.message.splitlines()[-1]}")
    grid.controller.switch_to_router()
    if urlsplit(grid.router_url).port != info.router_port:
        hint = f"open port {info.router_port} of the head to this machine for several times the requests per second"
        yield Finding("note", "speed", f"calls pass another proxy before the router; {hint}")


def _check_node(check: NodeCheck) -> Iterator[Finding]:
    subject = f"node {check.name}"
    if check.store_error:
        hint = (
            "If the node is running, give its `cortexgrid-nb join` or `ray start` "
            "the store's credentials and AWS_ENDPOINT_URL, and install boto3"
        )
        yield Finding("FAIL", subject, f"{check.store_error}. {hint}")
    else:
        yield Finding("ok", subject, "reads the store")
    yield from (Finding("note", subject, error) for error in check.gpu_errors)
    if check.checkpoint_error:
        yield Finding("note", subject, f"a paused model that holds GPU memory is unloaded: {check.checkpoint_error}")
    elif check.checkpoint_error is not None:
        yield Finding("ok", subject, "can suspend a model that holds GPU memory")
