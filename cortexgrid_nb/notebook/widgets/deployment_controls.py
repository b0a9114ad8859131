"""The buttons and the tabs of a deployment's panel."""

import os
import shlex
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ipywidgets as widgets

from cortexgrid_nb.calling.curl import KEY_VARIABLE, create_curl_command
from cortexgrid_nb.client.deployment import Deployment
from cortexgrid_nb.notebook.render import render
from cortexgrid_nb.notebook.widgets.chat_box import ChatBox
from cortexgrid_nb.notebook.widgets.history_tabs import KeysTab, VersionsTab
from cortexgrid_nb.notebook.widgets.panel import Panel, create_row, set_visible
from cortexgrid_nb.notebook.widgets.try_form import TryForm
from cortexgrid_nb.protocol.openai import CHAT_PATH
from cortexgrid_nb.protocol.schemas import ModelView
from cortexgrid_nb.records import ServingPhase, redact_credentials

TAB_TITLES = ("Try it", "Logs", "Code", "Versions", "Keys")


def format_key_command(deployment: Deployment) -> str:
    """Return a shell line that sets the key's variable, so that the key itself is never displayed or saved."""
    grid = deployment.grid
    if grid.is_local:
        settings = {"HOME": str(Path(grid.store.uri).parent)} if "CORTEXGRID_HOME" in os.environ else {}
    else:
        settings = {
            "RAY_URL": grid.ray_url,
            "SERVE_URL": grid.serve_url,
            "MLFLOW_URI": grid.mlflow_uri,
            "STORE": grid.store.uri,
        }
    words = [f"CORTEXGRID_{name}={shlex.quote(redact_credentials(value))}" for name, value in settings.items()]
    words.append(shlex.join([str(Path(sys.executable).with_name("cortexgrid-nb")), "key", str(deployment.ref)]))
    return f"{KEY_VARIABLE}=$({' '.join(words)})"


class DeploymentControls:
    def __init__(self, panel: Panel, deployment: Deployment) -> None:
        self._panel, self._deployment = panel, deployment
        self._model: ModelView | None = None
        self._shown_replica_count = 0
        self._loaded_keys: dict[Callable[[ModelView], None], object] = {}
        self._logs, self._snippets = widgets.HTML(render("deployment.logs", "")), widgets.HTML()
        self._try_form, self._chat = TryForm(panel, deployment), ChatBox(panel, deployment)
        self._versions, self._keys = VersionsTab(panel, deployment), KeysTab(panel, deployment)
        set_visible(self._chat.box, False)
        try_tab = widgets.VBox([self._chat.box, self._try_form.box])
        self.tabs = widgets.Tab([try_tab, self._logs, self._snippets, self._versions.box, self._keys.box])
        for index, title in enumerate(TAB_TITLES):
            self.tabs.set_title(index, title)
        self.tabs.observe(lambda _: self._on_tab_change(), "selected_index")
        self.buttons = self._create_buttons()

    def render_model(self, model: ModelView | None, *, is_deploying: bool) -> None:
        self._model = model
        set_visible(self.tabs, model)
        set_visible(self.buttons, model and not is_deploying)
        if model:
            self._render_buttons(model)
            self._render_tabs(model)

    def _create_buttons(self) -> Any:
        panel, deployment = self._panel, self._deployment
        self._pause, self._resume = (
            panel.create_button("Pause", deployment.pause),
            panel.create_button("Resume", deployment.resume),
        )
        self._pin, self._unpin = (
            panel.create_button("Pin", deployment.pin),
            panel.create_button("Unpin", deployment.unpin),
        )
        self._rollback = panel.create_button("Roll back", deployment.rollback)
        self._replica_count = widgets.BoundedIntText(1, min=1, max=999, layout={"width": "56px"})
        scale = panel.create_button("Scale to", lambda: deployment.scale(self._replica_count.value))
        restart_question = f"Restart {deployment.ref}? Calls that are running will fail."
        restart = panel.create_confirmed_button("Restart", lambda: restart_question, deployment.restart)
        undeploy = panel.create_confirmed_button(
            "Undeploy", lambda: f"Stop serving {deployment.ref}?", deployment.undeploy
        )
        buttons = (self._pause, self._resume, self._pin, self._unpin, self._rollback, scale)
        return create_row(*buttons, self._replica_count, restart, undeploy)

    def _on_tab_change(self) -> None:
        with self._panel.lock:
            for load in (self._versions.load_contents, self._keys.load_contents):
                self._loaded_keys.pop(load, None)
            if self._model:
                self._render_tabs(self._model)

    def _render_buttons(self, model: ModelView) -> None:
        is_stopped = model.phase in (ServingPhase.PAUSED, ServingPhase.FAILED)
        visibility = {self._pause: not is_stopped, self._resume: is_stopped, self._pin: not model.pinned}
        visibility |= {self._unpin: model.pinned, self._rollback: model.rollback_version is not None}
        for button, is_visible in visibility.items():
            set_visible(button, is_visible)
        self._rollback.description = f"Roll back to version {model.rollback_version}"
        if model.num_replicas != self._shown_replica_count:
            self._replica_count.value = self._shown_replica_count = model.num_replicas

    def _render_tabs(self, model: ModelView) -> None:
        """What needs a request is loaded off the poller's thread, and only while its tab is open."""
        release, title = model.release or model.newest, TAB_TITLES[self.tabs.selected_index or 0]
        if release is None:
            return
        self._load_if_changed(self._load_endpoints, model, release.bundle)
        if title == "Logs":
            self._load_if_changed(self._load_logs, model, model.log_count)
        elif title in ("Versions", "Keys"):
            self._load_if_changed(
                (self._versions if title == "Versions" else self._keys).load_contents, model, release.id
            )
        set_visible(self._chat.box, CHAT_PATH in release.openai_paths)
        arguments, endpoint = self._try_form.fill_example(), self._try_form.endpoint
        if title == "Code":
            key_command = "" if release.public else format_key_command(self._deployment)
            curl_command = endpoint and create_curl_command(
                self._deployment.url, endpoint, arguments, public=release.public
            )
            self._snippets.value = render(
                "deployment.snippets", self._deployment, endpoint, key_command, curl_command, release.openai_paths
            )

    def _load_if_changed(self, load: Callable[[ModelView], None], model: ModelView, key: object) -> None:
        if self._loaded_keys.get(load) != key and self._panel.run_in_background(load, model):
            self._loaded_keys[load] = key

    def _load_endpoints(self, model: ModelView) -> None:
        if release := model.release or model.newest:
            endpoints = self._panel.grid.get_manifest(release.bundle).endpoints
            with self._panel.lock:
                self._try_form.set_endpoints(endpoints)
                self._try_form.fill_example()

    def _load_logs(self, _: ModelView) -> None:
        self._logs.value = render("deployment.logs", self._deployment.logs())
