"""One deployment: its rollout steps, its replicas, its traffic and its controls."""

import time
from collections import deque
from dataclasses import replace

import ipywidgets as widgets

from cortexgrid_nb.client.deployment import Deployment
from cortexgrid_nb.client.rollout import Rollout, Step
from cortexgrid_nb.notebook import figures
from cortexgrid_nb.notebook.plain import format_phase
from cortexgrid_nb.notebook.render import render
from cortexgrid_nb.notebook.widgets.deployment_controls import DeploymentControls
from cortexgrid_nb.notebook.widgets.panel import Panel, call_later
from cortexgrid_nb.notebook.widgets.poller import RENDER_INTERVAL_S
from cortexgrid_nb.protocol.schemas import GridView, ModelView

SAMPLE_INTERVAL_S = 2
MAX_SAMPLES = 300
CONTROLS_DELAY_S, SLOW_DEPLOY_S = 0.2, 2.0
"""Creating the controls takes longer than an in-place update, so they follow a deploy unless it is slow."""


def follow_serve_step(step: Step, rollout: Rollout, model: ModelView | None) -> Step:
    """Return the Serve step of a deploy that did not wait, as it stands in `model`."""
    assert rollout.release is not None
    seconds, release_id = time.monotonic() - step.started_at, rollout.release.id
    if model and model.failure and model.failure.release.id == release_id:
        return replace(step, seconds=seconds, failed=True, detail=model.failure.message)
    is_current = bool(model and model.release and model.release.id == release_id)
    if model and ((is_current and not model.settled) or (model.candidate and model.candidate.id == release_id)):
        return replace(step, seconds=None, detail=model.message.splitlines()[-1])
    if is_current:
        return replace(step, seconds=seconds, detail=rollout.deployment.url)
    return replace(step, seconds=seconds, is_warning=True, detail="replaced or undeployed before it was seen ready")


def render_deployment_snapshot(
    deployment: Deployment, model: ModelView | None, rollout: Rollout | None, serve_step: Step | None = None
) -> tuple[str, str]:
    html = render("deployment.head", deployment, model, rollout)
    if rollout:
        html += render("deployment.steps", rollout, False, serve_step) + render("deployment.plan", rollout)
    status = deployment.create_status(model)
    text = f"{deployment.ref}: {format_phase(status.phase, status.message)}\n{deployment.url}"
    return html + render("deployment.replicas", model), text


class DeploymentPanel(Panel):
    def __init__(self, deployment: Deployment, rollout: Rollout | None = None, *, show_error: bool = False) -> None:
        """`show_error` is for a rollout whose exception no cell will print."""
        super().__init__(deployment.grid)
        self._deployment, self._rollout, self._show_error = deployment, rollout, show_error
        self._model = None if rollout else deployment.get_view()
        self._gpu_sizes_mib: list[int] = []
        self._samples: deque[figures.UsageSample] = deque(maxlen=MAX_SAMPLES)
        self._rendered_at = 0.0
        self._serve_step: Step | None = None
        """It replaces the last step of a rollout that has ended before its model started."""
        self._controls: DeploymentControls | None = None
        regions = [widgets.HTML() for _ in range(5)]
        self._head, self._steps, self._plan, self._replicas, self._usage = regions
        self.box = widgets.VBox([*regions, self.message_box])
        if rollout:
            rollout.listener = self._on_rollout_progress
            self._render_regions()
            call_later(SLOW_DEPLOY_S, self._add_controls)
        else:
            self._add_controls()

    def render_view(self, view: GridView) -> None:
        rollout = self._rollout
        if not (rollout and rollout.viewed_at > view.now):
            self._model = model = view.models.get(str(self._deployment.ref))
            if rollout and self._serve_step and self._serve_step.seconds is None:
                self._serve_step = follow_serve_step(self._serve_step, rollout, model)
            self.follow_state(
                model and (model.phase, model.newest and model.newest.id, model.num_replicas, model.callers)
            )
        self._gpu_sizes_mib = sorted({node.gpu_memory_mib for node in view.snapshot.nodes if node.gpu_count})
        if self._model and (not self._samples or view.now >= self._samples[-1].time + SAMPLE_INTERVAL_S):
            self._samples.append(figures.UsageSample(view.now, self._model.usage, self._model.vram_mib))
        self._render_regions()

    def render_snapshot(self) -> tuple[str, str]:
        return render_deployment_snapshot(self._deployment, self._model, self._rollout, self._serve_step)

    def _add_controls(self) -> None:
        with self.lock:
            if self._controls is None and self.box.comm is not None:  # the cell may have been run again
                self._controls = controls = DeploymentControls(self, self._deployment)
                self._render_regions()
                *regions, message_box = self.box.children
                self.box.children = [*regions, controls.buttons, message_box, controls.tabs]

    def _on_rollout_progress(self, rollout: Rollout) -> None:
        """Render from the cell's own thread, since not every front end shows what other threads send."""
        with self.lock:
            self._model = rollout.view or self._model
            if rollout.is_finished and rollout.release and (rollout.has_timed_out or not rollout.options.wait):
                self._serve_step = replace(rollout.steps[-1], seconds=None)
            if rollout.is_finished or time.monotonic() > self._rendered_at + RENDER_INTERVAL_S:
                self._render_regions()
                self.on_change()
            if rollout.is_finished:
                call_later(CONTROLS_DELAY_S, self._add_controls)

    def _render_regions(self) -> None:
        deployment, rollout = self._deployment, self._rollout
        model = None if rollout and rollout.dry_run else self._model
        self._rendered_at = time.monotonic()
        self._head.value = render("deployment.head", deployment, model, rollout)
        if rollout:
            self._steps.value = render("deployment.steps", rollout, self._show_error, self._serve_step)
            self._plan.value = render("deployment.plan", rollout)
        self._replicas.value = render("deployment.replicas", model)
        hint = figures.format_sizing_hint(model, self._gpu_sizes_mib) if model else ""
        self._usage.value = render("deployment.usage", model, hint, figures.create_plots(self._samples))
        if self._controls:
            self._controls.render_model(model, is_deploying=rollout is not None and not rollout.is_finished)
