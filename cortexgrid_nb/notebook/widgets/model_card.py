"""A saved model: its versions, its requirements and config to edit, and buttons to deploy and delete it."""

import contextlib
import threading
import time
from collections.abc import Callable
from functools import partial

import ipywidgets as widgets

from cortexgrid_nb.client.grid import Grid
from cortexgrid_nb.client.rollout import Rollout
from cortexgrid_nb.errors import CortexGridError
from cortexgrid_nb.notebook.figures import find_failed_version
from cortexgrid_nb.notebook.render import render
from cortexgrid_nb.notebook.widgets.fields import Edits, ModelFields
from cortexgrid_nb.notebook.widgets.launcher import Launcher, StartRollout
from cortexgrid_nb.notebook.widgets.panel import create_row, set_visible
from cortexgrid_nb.notebook.widgets.saved_model import deploy_with_edits, save_edits
from cortexgrid_nb.protocol.schemas import GridView
from cortexgrid_nb.records import Records, RegistryPhase, SavedModel

REFRESH_INTERVAL_S = 2


class ModelCard(Launcher):
    """The card of the newest version follows later ones. That of an older version stays with it."""

    def __init__(self, grid: Grid, saved: SavedModel) -> None:
        super().__init__(grid)
        self._saved, self._parts = saved, (saved.family, saved.suffix, saved.run_name)
        newest = grid.registry.find_ready_version(saved.ref)
        is_older = newest and saved.version < newest.version and saved.phase is RegistryPhase.READY
        self._version = saved.version if is_older else None
        self._versions, self._heading = widgets.HTML(), widgets.HTML()
        self._fields = ModelFields(lambda: self.show_message(""))
        self._refresh_lock = threading.Lock()
        save = self.create_form_button("Save", lambda: partial(self._save_edits, self._fields.read_edits()))
        set_visible(save, not is_older)
        subject = f"version {saved.version}" if is_older else "every version"
        delete = self.create_confirmed_button("Delete", lambda: f"Delete {subject} of {saved.ref}?", self._delete_model)
        buttons = create_row(self.deploy_button, self.cancel_button, save, delete)
        self._editor = widgets.VBox([self._heading, self._fields.box, buttons])
        self.box = widgets.VBox([self._versions, self._editor, self.message_box, self.progress])
        self._fields.set_values({}, {})
        self._refresh_versions()

    def prepare_rollout(self) -> StartRollout:
        edits = self._fields.read_edits()

        def start_rollout(watch: Callable[[Rollout], None]) -> None:
            deploy_with_edits(self.grid, self._saved.ref, edits, watch, version=self._version)
            if self._version is None:
                self._fields.mark_saved(edits)
            self._refresh_versions()

        return start_rollout

    def render_view(self, view: GridView) -> None:
        super().render_view(view)
        self._render_versions()
        if time.monotonic() > self._refreshed_at + REFRESH_INTERVAL_S:
            self.run_in_background(self._refresh_versions)

    def render_snapshot(self) -> tuple[str, str]:
        rollout_html = self.deployment_panel.render_snapshot()[0] if self.deployment_panel else ""
        return self._versions.value + rollout_html, repr(self._registry_state[0])

    def _save_edits(self, edits: Edits) -> None:
        save_edits(self.grid, self._saved.ref, edits)
        self._fields.mark_saved(edits)
        self._refresh_versions()
        self.show_message("Saved.")

    def _delete_model(self) -> None:
        self.grid.delete_model(*self._parts, version=self._version)
        self._refresh_versions()

    def _refresh_versions(self) -> None:
        with self._refresh_lock:
            self._refreshed_at = time.monotonic()
            versions, metrics = self.grid.model_versions(*self._parts), {}
            own_versions = [saved for saved in versions if self._version in (None, saved.version)]
            shown = own_versions[0] if own_versions else self._saved
            with contextlib.suppress(CortexGridError):  # its run may have been deleted
                metrics = self.grid.get_run_metrics(shown)
            if ready := next((saved for saved in own_versions if saved.phase is RegistryPhase.READY), None):
                self._fields.follow_values(vars(ready.requirements), self.grid.registry.read_contents(ready).config)
                purpose = "not the newest: edits are not saved" if self._version else "for the next deploy"
                self._heading.value = render("parts.label", f"Version {ready.version}, {purpose}")
            self._registry_state = (shown, versions if own_versions else Records[SavedModel](), metrics)
            set_visible(self._editor, own_versions)
        self._render_versions()

    def _render_versions(self) -> None:
        with self.lock:
            deployed, shown = self.view.models.get(str(self._saved.ref)), self._registry_state[0]
            self._versions.value = render("deployment.saved", *self._registry_state, deployed)
            has_failed = deployed is not None and find_failed_version(deployed) == shown.version
            self.deploy_button.description = "Retry" if has_failed else "Deploy"
            self.follow_state((shown.version, deployed and deployed.newest and deployed.newest.id))
