"""The tabs of the deployment panel that list a model's versions and its keys."""

from functools import partial
from typing import Any

import ipywidgets as widgets

from cortexgrid_nb.client.deployment import Deployment
from cortexgrid_nb.notebook.figures import find_failed_version
from cortexgrid_nb.notebook.render import render
from cortexgrid_nb.notebook.widgets.elements import SecretView, TextField
from cortexgrid_nb.notebook.widgets.panel import Panel, create_row, set_visible
from cortexgrid_nb.protocol.schemas import ModelView
from cortexgrid_nb.records import Records, RegistryPhase


def _set_options(dropdown: Any, options: list[tuple[str, Any]], default: Any) -> bool:
    """Keep the user's choice while it exists. Return whether the options changed."""
    if list(dropdown.options) == options:
        return False
    chosen, values = dropdown.value, [value for _, value in options]
    dropdown.options = options
    dropdown.value = next((value for value in (chosen, default, *values) if value in values), None)
    return True


class VersionsTab:
    def __init__(self, panel: Panel, deployment: Deployment) -> None:
        self._deployment, self._served_version = deployment, 0
        self._failed_version: int | None = None
        self._parts = (deployment.family, deployment.suffix, deployment.run_name)
        self._dropdown, self._differences = widgets.Dropdown(layout={"width": "auto"}), widgets.HTML()
        self._deploy_button = panel.create_form_button(
            "Deploy", lambda: partial(deployment.rollback, version=self._dropdown.value)
        )
        self._dropdown.observe(lambda _: panel.run_in_background(lambda: self._show_differences()), "value")
        self.box = widgets.VBox([create_row(self._dropdown, self._deploy_button), self._differences])

    def load_contents(self, model: ModelView) -> None:
        source = (model.newest and model.newest.source) or model.ref
        self._parts = (source.family, source.suffix, source.run_name)
        self._served_version = served = model.release.version if model.release else 0
        self._failed_version = failed = find_failed_version(model)
        options = [
            (render("deployment.version_label", saved, served, failed), saved.version)
            for saved in self._deployment.grid.model_versions(*self._parts)
            if saved.phase is RegistryPhase.READY
        ]
        if _set_options(self._dropdown, options, served):
            self._show_differences()

    def _show_differences(self) -> None:
        version, served = self._dropdown.value, self._served_version
        self._deploy_button.description = (
            f"{'Retry' if version == self._failed_version else 'Deploy'} version {version}"
        )
        set_visible(self._deploy_button, version not in (None, served))
        changes = (
            self._deployment.grid.diff_versions(*self._parts, served, version) if served and version else Records()
        )
        if version == self._dropdown.value:
            self._differences.value = render("deployment.differences", changes, served, version) if served else ""


class KeysTab:
    def __init__(self, panel: Panel, deployment: Deployment) -> None:
        self._panel, self._deployment = panel, deployment
        self._table, self._dropdown = widgets.HTML(), widgets.Dropdown(layout={"width": "160px"})
        question = f"Replace the key of {deployment.ref}? Callers that have the old one will be refused."
        rotate = panel.create_confirmed_button("Rotate the model's key", lambda: question, self._rotate_key)
        self._revoke_button = panel.create_confirmed_button(
            "Revoke", lambda: f"Revoke the key {self._dropdown.value} for every model?", self._revoke_key
        )
        rotate.add_class("cg-right")
        self._name, self._secret = TextField(placeholder="Name of a new key", layout={"width": "160px"}), SecretView()
        create = panel.create_form_button("Create key", lambda: partial(self._create_key, self._name.value.strip()))
        self._name.on_submit = create.click
        rows = [create_row(self._dropdown, self._revoke_button), create_row(self._name, create, rotate)]
        self.box = widgets.VBox([self._table, *rows, self._secret])

    def load_contents(self, _: Any = None) -> None:
        view, all_keys = self._deployment.get_view(), self._deployment.grid.list_keys()
        keys = Records(key for key in all_keys if view and key.matches_model(view.ref, view.owner))
        self._table.value = render("deployment.keys", keys)
        _set_options(self._dropdown, [(key.name, key.name) for key in keys], None)
        for widget in (self._dropdown, self._revoke_button):
            set_visible(widget, keys)

    def _create_key(self, name: str) -> None:
        key = self._deployment.grid.create_key(name, models=[str(self._deployment.ref)])
        self._secret.show_secret(f"The key {name}, for this model only. Copy it now: it is not shown again.", key)
        self._name.value = ""
        self.load_contents()

    def _rotate_key(self) -> None:
        self._deployment.rotate_key()
        self._panel.show_message("The model has a new key; Code shows how to read it.")

    def _revoke_key(self) -> None:
        self._deployment.grid.revoke_key(self._dropdown.value)
        self._secret.show_secret("", "")
        self.load_contents()
