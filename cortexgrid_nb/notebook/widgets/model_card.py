"""A saved model: its versions, its requirements and config to edit, and buttons to deploy and delete it."""

import contextlib
from collections.abc import Callable

import ipywidgets as widgets

from cortexgrid_nb.client.grid import Grid
from cortexgrid_nb.client.rollout import Rollout
from cortexgrid_nb.errors import CortexGridError, NotFound
from cortexgrid_nb.notebook.render import render
from cortexgrid_nb.notebook.widgets.fields import ModelFields
from cortexgrid_nb.notebook.widgets.launcher import Launcher
from cortexgrid_nb.notebook.widgets.panel import create_row, set_visible
from cortexgrid_nb.notebook.widgets.saved_model import deploy_with_edits, load_fields, save_edits
from cortexgrid_nb.protocol.schemas import GridView
from cortexgrid_nb.records import SavedModel


class ModelCard(Launcher):
    def __init__(self, grid: Grid, saved: SavedModel) -> None:
        super().__init__(grid)
        self._saved, self._parts = saved, (saved.family, saved.suffix, saved.run_name)
        self._versions, self._fields = widgets.HTML(), ModelFields()
        with contextlib.suppress(NotFound):
            load_fields(grid, saved.ref, self._fields)
        save = self.create_button("Save", self._save_edits)
        delete = self.create_confirmed_button(
            "Delete", lambda: f"Delete every version of {saved.ref}?", self._delete_model
        )
        heading = widgets.HTML(render("parts.label", "For the next deploy"))
        buttons = create_row(self.deploy_button, self.cancel_button, save, delete)
        self._editor = widgets.VBox([heading, self._fields.box, buttons])
        self.box = widgets.VBox([self._versions, self._editor, self.message_box, self.progress])
        self._refresh_versions()

    def start_rollout(self, watch: Callable[[Rollout], None]) -> None:
        deploy_with_edits(self.grid, self._saved.ref, self._fields, watch)
        self._refresh_versions()

    def render_view(self, view: GridView) -> None:
        previous, deployed = (other.models.get(str(self._saved.ref)) for other in (self.view, view))
        super().render_view(view)
        if (previous and (previous.phase, previous.release)) != (deployed and (deployed.phase, deployed.release)):
            self._render_versions()

    def render_snapshot(self) -> tuple[str, str]:
        rollout_html = self.deployment_panel.render_snapshot()[0] if self.deployment_panel else ""
        return self._versions.value + rollout_html, repr(self._saved)

    def _save_edits(self) -> None:
        save_edits(self.grid, self._saved.ref, self._fields)
        self._refresh_versions()
        self.message_widget.value = render("parts.note", "Saved.")

    def _delete_model(self) -> None:
        self.grid.delete_model(*self._parts)
        self._refresh_versions()

    def _refresh_versions(self) -> None:
        versions, metrics = self.grid.model_versions(*self._parts), {}
        newest = versions[0] if versions else self._saved
        with contextlib.suppress(CortexGridError):  # its run may have been deleted
            metrics = self.grid.get_run_metrics(newest)
        self._registry_state = (newest, versions, metrics)
        self._render_versions()
        set_visible(self._editor, versions)

    def _render_versions(self) -> None:
        with self.lock:
            deployed = self.view.models.get(str(self._saved.ref))
            self._versions.value = render("deployment.saved", *self._registry_state, deployed)
