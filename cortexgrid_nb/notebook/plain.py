"""Plain text, for terminals, scripts and notebooks that run without a browser."""

import threading
import time

from cortexgrid_nb.client.grid import Grid
from cortexgrid_nb.client.rollout import Rollout
from cortexgrid_nb.notebook import figures
from cortexgrid_nb.protocol.schemas import GridView
from cortexgrid_nb.records import format_gib, format_size
from cortexgrid_nb.store.store import TransferCallback

PROGRESS_INTERVAL_S = 2.0
"""The minimum time between two progress lines of one step."""


class ProgressPrinter:
    """Prints a line when a step ends, and progress lines while a step is slow."""

    def __init__(self) -> None:
        self._finished_step_count = 0
        self._last_output = (time.monotonic(), "")
        self._lock = threading.Lock()

    def __call__(self, rollout: Rollout) -> None:
        with self._lock:
            for step in rollout.steps[self._finished_step_count :]:
                if step.seconds is None:
                    if time.monotonic() > self._last_output[0] + PROGRESS_INTERVAL_S and step.detail not in (
                        "",
                        self._last_output[1],
                    ):
                        self._print_line(f"{step.name:<7} ... {step.detail}", step.detail)
                    return
                self._finished_step_count += 1
                self._print_line(f"{step.name:<7} {'failed' if step.failed else step.detail} ({step.seconds:.1f} s)")
            if rollout.is_finished and rollout.dry_run and rollout.manifest and rollout.preview:
                print(
                    *(
                        f"  {name} ({kind}, {size})"
                        for name, kind, size in figures.list_bundle_contents(rollout.manifest)
                    ),
                    sep="\n",
                )
                print(f"{rollout.preview!r}\nDry run: nothing was stored or deployed.")

    def _print_line(self, line: str, detail: str = "") -> None:
        print(line, flush=True)
        self._last_output = (time.monotonic(), detail)


def create_transfer_printer(model_name: str) -> TransferCallback:
    printed_at = time.monotonic()

    def report(transferred_bytes: int, total_bytes: int) -> None:
        nonlocal printed_at
        if time.monotonic() > printed_at + PROGRESS_INTERVAL_S:
            printed_at = time.monotonic()
            print(
                f"{model_name}: {format_size(transferred_bytes)} of {format_size(total_bytes)} transferred", flush=True
            )

    return report


def format_phase(phase: str, message: str) -> str:
    last_line = message.splitlines()[-1]
    return last_line if last_line.startswith(phase.replace("_", " ")) else f"{phase}, {last_line}"


def format_grid(grid: Grid, view: GridView) -> str:
    lines = [f"{'Local grid' if grid.is_local else 'Grid'} at {grid.serve_url}"]
    for tier in figures.create_tiers(view.snapshot):
        for gpu in tier.gpus:
            allocations = ", ".join(f"{block.name} ({format_gib(block.mib)})" for block in gpu.blocks) or "free"
            allocations += "; drained" if gpu.is_drained else ""
            lines.append(
                f"  {gpu.name}, {format_gib(tier.gpu_memory_mib)}{', simulated' * tier.simulated}: {allocations}"
            )
    lines += [f"  {name}: {format_phase(model.phase, model.message)}" for name, model in sorted(view.models.items())]
    return "\n".join(lines if view.models else [*lines, "  no model is deployed"])
