"""Decides how each object is displayed: as a live panel in a browser, otherwise as static output.

Imports are deferred, so that `%load_ext` loads neither the client nor the widgets.
"""

import contextlib
import importlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

from cortexgrid_nb.errors import CortexGridError, InvalidRequest
from cortexgrid_nb.presentation import Presenter
from cortexgrid_nb.records import SavedModel
from cortexgrid_nb.replica_context import get_replica_context

PHASE_TIMEOUT_S = 3


def _get_shell() -> Any:
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None


def _has_browser() -> bool:
    """nbconvert and similar tools use a kernel too, but set `allow_stdin` to false."""
    kernel = getattr(_get_shell(), "kernel", None)
    return kernel is not None and bool(kernel.get_parent().get("content", {}).get("allow_stdin"))


def _read_phases(models: list[SavedModel]) -> list[str]:
    """Return each model's serving phase; "" if it is not deployed, or if its grid does not respond."""
    from cortexgrid_nb.client.connection import get_source_grid

    try:
        phases = get_source_grid(models[0]).controller.list_phases(PHASE_TIMEOUT_S)
    except CortexGridError:
        phases = {}
    return [phases.get(str(saved.ref), "") for saved in models]


class NotebookPresenter(Presenter):
    def prepare_displays(self) -> None:
        if _has_browser():
            from cortexgrid_nb.notebook.render import compile_templates

            importlib.import_module("cortexgrid_nb.notebook.widgets.deployment_panel")
            compile_templates()

    def report_progress(self, text: str) -> None:
        print(text, flush=True)

    def create_transfer_reporter(self, model_name: str) -> Callable[[int, int], None]:
        from cortexgrid_nb.notebook.plain import create_transfer_printer

        return create_transfer_printer(model_name)

    @contextlib.contextmanager
    def show_progress_bar(self, label: str, total: int | None) -> Iterator[Callable[[int], object]]:
        if get_replica_context():
            yield lambda count: None
            return
        from tqdm import notebook, std

        bar_type: Any = notebook.tqdm if _has_browser() else std.tqdm
        with bar_type(desc=label, total=total, delay=1, disable=False if _has_browser() else None) as bar:
            yield bar.update

    def render_html(self, record: object) -> str:
        from cortexgrid_nb.notebook.render import render, render_record

        models = [item for item in record if isinstance(item, SavedModel)] if isinstance(record, list) else []
        if models and len({saved.ref for saved in models}) == len(models):
            return render("parts.standalone", render("parts.saved_models", models, _read_phases(models)))
        return render_record(record)

    def watch_rollout(self, rollout: Any) -> None:
        if not _has_browser():
            from cortexgrid_nb.notebook.plain import ProgressPrinter

            rollout.listener = ProgressPrinter()
            return
        from cortexgrid_nb.notebook.widgets.deployment_panel import DeploymentPanel
        from cortexgrid_nb.notebook.widgets.panel import Frame

        Frame(DeploymentPanel(rollout.deployment, rollout), f"rollout {rollout.deployment.ref}")

    def show_object(self, value: Any) -> None:
        from IPython.display import display

        from cortexgrid_nb.client.connection import get_source_grid
        from cortexgrid_nb.client.grid import Grid
        from cortexgrid_nb.notebook.plain import format_grid
        from cortexgrid_nb.notebook.render import render
        from cortexgrid_nb.notebook.widgets.deployment_panel import DeploymentPanel, render_deployment_snapshot
        from cortexgrid_nb.notebook.widgets.grid_panel import GridPanel, render_grid_regions
        from cortexgrid_nb.notebook.widgets.model_card import ModelCard
        from cortexgrid_nb.notebook.widgets.panel import Frame

        try:
            if _has_browser() and isinstance(value, SavedModel):
                Frame(ModelCard(get_source_grid(value), value), f"saved {value.ref}")
            elif _has_browser():
                Frame(GridPanel(value) if isinstance(value, Grid) else DeploymentPanel(value), repr(value))
            elif isinstance(value, SavedModel):
                display({"text/html": self.render_html(value), "text/plain": repr(value)}, raw=True)
            else:
                if isinstance(value, Grid):
                    view = value.controller.get_view()
                    body, text = "".join(render_grid_regions(value, view, live=False)), format_grid(value, view)
                else:
                    body, text = render_deployment_snapshot(value, value.get_view(), None)
                display({"text/html": render("parts.standalone", body), "text/plain": text}, raw=True)
        except CortexGridError as error:
            print(f"{value!r}\n{error}")

    def show_job(self, job: Any) -> None:
        if not _has_browser():
            return super().show_job(job)
        from cortexgrid_nb.notebook.widgets.job_bar import show_job_bar

        return show_job_bar(job, job.status())

    def show_deploy_panel(self, grid: Any, cls: type | None = None, options: dict[str, Any] | None = None) -> None:
        if not _has_browser():
            raise InvalidRequest("the deploy panel needs a notebook in a browser; here, call grid.deploy")
        from cortexgrid_nb.notebook.widgets.deploy_form import DeployForm
        from cortexgrid_nb.notebook.widgets.panel import Frame

        Frame(DeployForm(grid, _get_shell().user_ns, cls, options or {}), "deploy panel")
