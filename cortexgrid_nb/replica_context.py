"""What `cg.load_model`, `cg.model_config` and `cg.get_secret` act on inside a replica."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Protocol


class ReplicaContext(Protocol):
    reserved_vram_mib: int
    """What the model has reserved on each of its GPUs; 0 if it states no amount or has no GPU."""
    report_progress: Callable[[float, float | None], None]

    def add_hook(self, kind: str, callback: Callable[[], object]) -> None:
        """Call `callback` with the class's own hooks of `kind`: on_stop, on_suspend, on_resume or health_check."""

    def report_fault(self, message: str) -> None:
        """Have the replica replaced. Any thread may call this."""

    def create_environment(self, requirements: Sequence[str]) -> Path:
        """Return a virtual environment that has these packages, and none of the node's."""

    def load_model(self, family: str, suffix: str, run_name: str) -> Path: ...

    def model_config(self, family: str, suffix: str, run_name: str) -> dict[str, str]: ...

    def get_secret(self, name: str) -> str: ...

    def locate_model(self, name: str) -> tuple[str, str]:
        """Return the URL and the present key of another model."""


_context: ReplicaContext | None = None


def get_replica_context() -> ReplicaContext | None:
    """Return None outside a replica."""
    return _context


def report_progress(completed: float, total: float | None = None) -> None:
    """In a job, set the progress that its status shows; raise Conflict if it was cancelled. Elsewhere, do nothing."""
    if _context:
        _context.report_progress(float(completed), None if total is None else float(total))


def set_replica_context(context: ReplicaContext | None) -> None:
    global _context
    _context = context
