"""The buttons and the tabs of a deployment's panel."""

import time
from collections.abc import Callable
from typing import Any

import ipywidgets as widgets

from cortexgrid_nb.client.deployment import Deployment
from cortexgrid_nb.notebook.render import render
from cortexgrid_nb.notebook.widgets.chat_box import ChatBox
from cortexgrid_nb.notebook.widgets.elements import TailView, TextField
from cortexgrid_nb.notebook.widgets.fields import parse_number_field
from cortexgrid_nb.notebook.widgets.history_tabs import KeysTab, VersionsTab
from cortexgrid_nb.notebook.widgets.panel import Action, Panel, create_row, set_visible
from cortexgrid_nb.notebook.widgets.snippets import render_snippets
from cortexgrid_nb.notebook.widgets.try_form import TryForm
from cortexgrid_nb.protocol.openai import CHAT_PATH
from cortexgrid_nb.protocol.schemas import ModelView
from cortexgrid_nb.records import ServingPhase

TAB_TITLES = ("Try it", "Logs", "Requests", "Code", "Versions", "Keys")
REFRESH_INTERVAL_S = 2
MAX_REQUEST_ROWS = 100


class DeploymentControls:
    def __init__(self, panel: Panel, deployment: Deployment) -> None:
        self._panel, self._deployment = panel, deployment
        self._model: ModelView | None = None
        self._shown_replica_count = 0
        self._loaded_keys: dict[Callable[[ModelView], None], object] = {}
        self._logs = TailView(value=render("deployment.logs", ""), pauses=True)
        self._snippets, self._requests = widgets.HTML(), widgets.HTML()
        self._requests.add_class("cg-scroll")
        self._try_form, self._chat = TryForm(panel, deployment), ChatBox(deployment)
        self._versions, self._keys = VersionsTab(panel, deployment), KeysTab(panel, deployment)
        set_visible(self._chat.box, False)
        try_tab = widgets.VBox([self._chat.box, self._try_form.box])
        self.tabs = widgets.Tab(
            [try_tab, self._logs, self._requests, self._snippets, self._versions.box, self._keys.box]
        )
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
        self._enable = panel.create_button("Enable", deployment.enable)
        self._rollback = panel.create_button("Roll back", deployment.rollback)
        self._replica_count = TextField(placeholder="replicas", layout={"width": "56px"})
        scale = panel.create_form_button("Scale to", self._prepare_scale)
        self._replica_count.on_submit = scale.click
        restart_question = f"Restart {deployment.ref}? Calls that are running will fail."
        restart = panel.create_confirmed_button("Restart", lambda: restart_question, deployment.restart)
        undeploy = panel.create_confirmed_button(
            "Undeploy",
            lambda: f"Stop serving {deployment.ref}?",
            deployment.undeploy,
            {"Force, and end its calls": lambda: deployment.undeploy(force=True)},
        )
        buttons = (self._pause, self._resume, self._enable, self._pin, self._unpin, self._rollback, scale)
        return create_row(*buttons, self._replica_count, restart, undeploy)

    def _prepare_scale(self) -> Action:
        count = parse_number_field("Replicas", "num_replicas", self._replica_count.value.strip())
        return lambda: self._deployment.scale(count)

    def _on_tab_change(self) -> None:
        with self._panel.lock:
            for load in (self._versions.load_contents, self._keys.load_contents, self._load_requests):
                self._loaded_keys.pop(load, None)
            if self._model:
                self._render_tabs(self._model)

    def _render_buttons(self, model: ModelView) -> None:
        is_stopped = model.phase in (ServingPhase.PAUSED, ServingPhase.FAILED)
        visibility = {self._pause: not is_stopped, self._pin: not model.pinned}
        visibility |= {self._unpin: model.pinned, self._rollback: model.rollback_version is not None}
        visibility |= {self._enable: model.is_disabled, self._resume: is_stopped and not model.is_disabled}
        for button, is_visible in visibility.items():
            set_visible(button, is_visible)
        self._rollback.description = f"Roll back to version {model.rollback_version}"
        if model.num_replicas != self._shown_replica_count:
            self._replica_count.value, self._shown_replica_count = str(model.num_replicas), model.num_replicas

    def _render_tabs(self, model: ModelView) -> None:
        """What needs a request is loaded off the poller's thread, and only while its tab is open."""
        release, title = model.release or model.newest, TAB_TITLES[self.tabs.selected_index or 0]
        if release is None:
            return
        self._load_if_changed(self._load_endpoints, model, release.bundle)
        loaders = {"Versions": self._versions.load_contents, "Keys": self._keys.load_contents}
        if title == "Logs":
            self._load_if_changed(self._load_logs, model, model.log_count)
        elif load := (loaders | {"Requests": self._load_requests}).get(title):
            # Keys, versions and stored requests change without a trace in the model's view.
            self._load_if_changed(load, model, (release.id, model.failure, time.monotonic() // REFRESH_INTERVAL_S))
        set_visible(self._chat.box, CHAT_PATH in release.openai_paths)
        self._try_form.fill_example()
        if title == "Code":
            arguments = self._try_form.get_snippet_arguments()
            self._snippets.value = render_snippets(self._deployment, release, self._try_form.endpoint, *arguments)

    def _load_if_changed(self, load: Callable[[ModelView], None], model: ModelView, key: object) -> None:
        if self._loaded_keys.get(load) != key and self._panel.run_in_background(load, model):
            self._loaded_keys[load] = key

    def _load_endpoints(self, model: ModelView) -> None:
        if release := model.release or model.newest:
            endpoints = self._panel.grid.registry.get_manifest(release.bundle).endpoints
            with self._panel.lock:
                self._try_form.set_endpoints(endpoints)
                self._try_form.fill_example()

    def _load_logs(self, _: ModelView) -> None:
        self._logs.value = render("deployment.logs", self._deployment.logs())

    def _load_requests(self, model: ModelView) -> None:
        records = self._panel.grid.history.list_last_requests(model.ref, MAX_REQUEST_ROWS)
        self._requests.value = render("deployment.requests", records, MAX_REQUEST_ROWS)
