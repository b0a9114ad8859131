"""The tabs of the deployment panel that list a model's versions and its keys."""

from typing import Any

import ipywidgets as widgets

from cortexgrid_nb.client.deployment import Deployment
from cortexgrid_nb.notebook.render import render
from cortexgrid_nb.notebook.widgets.panel import Panel, create_row, set_visible
from cortexgrid_nb.protocol.schemas import ModelView
from cortexgrid_nb.records import Records, RegistryPhase


class VersionsTab:
    def __init__(self, panel: Panel, deployment: Deployment) -> None:
        self._deployment, self._served_version = deployment, 0
        self._parts = (deployment.family, deployment.suffix, deployment.run_name)
        self._dropdown, self._differences = widgets.Dropdown(layout={"width": "auto"}), widgets.HTML()
        self._deploy_button = panel.create_button("Deploy", lambda: deployment.rollback(version=self._dropdown.value))
        self._dropdown.observe(lambda _: panel.run_in_background(self._show_differences), "value")
        self.box = widgets.VBox([create_row(self._dropdown, self._deploy_button), self._differences])

    def load_contents(self, model: ModelView) -> None:
        source = (model.newest and model.newest.source) or model.ref
        self._parts = (source.family, source.suffix, source.run_name)
        self._served_version = model.release.version if model.release else 0
        versions = self._deployment.grid.model_versions(*self._parts)
        self._dropdown.options = [
            (render("deployment.version_label", saved, self._served_version), saved.version)
            for saved in versions
            if saved.phase is RegistryPhase.READY
        ]
        numbers = [number for _, number in self._dropdown.options]
        self._dropdown.value = self._served_version if self._served_version in numbers else next(iter(numbers), None)
        self._show_differences()

    def _show_differences(self) -> None:
        version, served = self._dropdown.value, self._served_version
        self._deploy_button.description = f"Deploy version {version}"
        set_visible(self._deploy_button, version not in (None, served))
        changes = (
            self._deployment.grid.diff_versions(*self._parts, served, version) if served and version else Records()
        )
        if version == self._dropdown.value:
            self._differences.value = render("deployment.differences", changes, served, version)


class KeysTab:
    def __init__(self, panel: Panel, deployment: Deployment) -> None:
        self._deployment = deployment
        self._table, self._dropdown = widgets.HTML(), widgets.Dropdown(layout={"width": "160px"})
        self._panel = panel
        question = f"Replace the key of {deployment.ref}? Callers that have the old one will be refused."
        rotate = panel.create_confirmed_button("Rotate the model's key", lambda: question, self._rotate_key)
        self._revoke_button = panel.create_confirmed_button(
            "Revoke", lambda: f"Revoke the key {self._dropdown.value} for every model?", self._revoke_key
        )
        rotate.add_class("cg-right")
        hint = widgets.HTML(render("deployment.key_hint", deployment.ref))
        self.box = widgets.VBox([self._table, create_row(self._dropdown, self._revoke_button, rotate), hint])

    def load_contents(self, _: Any = None) -> None:
        view, all_keys = self._deployment.get_view(), self._deployment.grid.list_keys()
        keys = Records(key for key in all_keys if view and key.matches_model(view.ref, view.owner))
        self._table.value = render("deployment.keys", keys)
        self._dropdown.options = [key.name for key in keys]
        self._dropdown.index = 0 if keys else None
        for widget in (self._dropdown, self._revoke_button):
            set_visible(widget, keys)

    def _rotate_key(self) -> None:
        self._deployment.rotate_key()
        self._panel.message_widget.value = render("parts.note", "The model has a new key; Code shows how to read it.")

    def _revoke_key(self) -> None:
        self._deployment.grid.revoke_key(self._dropdown.value)
        self.load_contents()
