"""A panel with a Deploy button, and the rollout's progress below it."""

import contextlib
from abc import abstractmethod
from collections.abc import Callable
from functools import partial

import ipywidgets as widgets

from cortexgrid_nb.client.grid import Grid
from cortexgrid_nb.client.rollout import Rollout
from cortexgrid_nb.errors import CortexGridError
from cortexgrid_nb.notebook.widgets.deployment_panel import DeploymentPanel
from cortexgrid_nb.notebook.widgets.panel import Panel, close_widget, set_visible
from cortexgrid_nb.protocol.schemas import GridView

type StartRollout = Callable[[Callable[[Rollout], None]], None]
"""Deploys, and gives the rollout to its argument first."""


class Launcher(Panel):
    def __init__(self, grid: Grid) -> None:
        super().__init__(grid)
        self.view = grid.controller.get_view()
        self.deploy_button = self.create_form_button(
            "Deploy", lambda: partial(self._deploy_model, self.prepare_rollout()), style="primary"
        )
        self.cancel_button = self.create_button(
            "Cancel", lambda: self._rollout.cancelled.set() if self._rollout else None
        )
        set_visible(self.cancel_button, False)
        self.progress = widgets.VBox(layout={"margin": "10px 0 0"})
        self.deployment_panel: DeploymentPanel | None = None
        self._rollout: Rollout | None = None

    @abstractmethod
    def prepare_rollout(self) -> StartRollout:
        """Read the fields. What is typed later has no effect on this deploy."""

    def render_view(self, view: GridView) -> None:
        self.view = view
        if self.deployment_panel:
            self.deployment_panel.render_view(view)

    def _deploy_model(self, start_rollout: StartRollout) -> None:
        self._rollout = None
        try:
            with contextlib.suppress(KeyboardInterrupt):
                start_rollout(self._watch_rollout)
        except CortexGridError:
            if self._rollout is None:  # otherwise the steps show it
                raise
        finally:
            set_visible(self.cancel_button, False)

    def _watch_rollout(self, rollout: Rollout) -> None:
        with self.lock:
            previous_panel, self._rollout = self.deployment_panel, rollout
            self.deployment_panel = DeploymentPanel(rollout.deployment, rollout, show_error=True)
            self.deployment_panel.lock, self.deployment_panel.on_change = self.lock, lambda: self.on_change()
            self.progress.children = [self.deployment_panel.box]
            set_visible(self.cancel_button, True)
            if previous_panel:
                close_widget(previous_panel.box)
