"""`doctor --gpu`: deploys, suspends, resumes and compares a small model on the grid's GPUs."""

import contextlib
import time
from collections.abc import Callable, Iterator

from cortexgrid_nb.cli.findings import Finding
from cortexgrid_nb.client.grid import Grid
from cortexgrid_nb.errors import CortexGridError
from cortexgrid_nb.records import ModelRef, format_gib
from cortexgrid_nb.servers.gpu_probe import PROBE_MIB, GPUProbe

NAME = "cortexgrid-doctor/gpu"
TIMEOUT_S = 120


def check_gpus(grid: Grid) -> Iterator[Finding]:
    if not grid.vram_tiers():
        yield Finding("FAIL", "GPU", "the grid has no GPU")
    for has_child in (False, True) if grid.vram_tiers() else ():
        subject = f"{PROBE_MIB} MiB in {'a child process' if has_child else 'the replica'}"
        try:
            yield _check_suspension(grid, subject, has_child=has_child)
        except CortexGridError as error:
            yield Finding("FAIL", subject, str(error))
        finally:
            ref = ModelRef.parse(NAME)
            with contextlib.suppress(CortexGridError):
                grid.undeploy_model(ref.family, ref.suffix, ref.run_name)
                grid.delete_model(ref.family, ref.suffix, ref.run_name)


def _measure_call[T](function: Callable[[], T]) -> tuple[T, str]:
    started_at = time.perf_counter()
    return function(), f"{time.perf_counter() - started_at:.2f} s"


def _check_suspension(grid: Grid, subject: str, *, has_child: bool) -> Finding:
    config = {"child": str(has_child).lower()}
    served, deploy_time = _measure_call(
        lambda: grid.deploy(GPUProbe, NAME, vram_gb=1, config=config, timeout=TIMEOUT_S, watch=lambda _: None)
    )
    client, view = served.create_client(timeout=TIMEOUT_S), served.get_view()
    pid, placement = client.get_pid(), served.placements()[0]
    _, pause_time = _measure_call(lambda: served.pause(timeout=TIMEOUT_S))
    pause_message = served.status().message
    resumed_pid, resume_time = _measure_call(client.get_pid)
    if not client.compare_memory():
        return Finding("FAIL", subject, "the GPU's memory differed after a resume")
    gpu = f"{placement.node_name}, {format_gib(placement.vram_mib)} GPU, {view.vram_mib if view else 0} MiB measured"
    times = f"deploy {deploy_time}, pause {pause_time}, resume {resume_time} ({gpu})"
    if resumed_pid != pid:
        return Finding("note", subject, f"it cannot be suspended here: {pause_message}; {times}")
    return Finding("ok", subject, f"equal after a resume; {times}")
