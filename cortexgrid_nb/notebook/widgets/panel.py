"""The base class of panels, and the frame that displays one in a cell's output."""

import itertools
import threading
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import ipywidgets as widgets
from IPython.core.getipython import get_ipython
from IPython.display import display

from cortexgrid_nb.client.grid import Grid
from cortexgrid_nb.errors import CortexGridError
from cortexgrid_nb.notebook.render import render
from cortexgrid_nb.notebook.widgets import poller
from cortexgrid_nb.protocol.schemas import GridView

MAX_OPEN_PANELS = 20
CLOSE_DELAY_S = 1.0
"""The cell that is run again does not wait for the previous panel's widgets to close."""
WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"
STATE_DELAY_S = 1.0
"""The poller shows a failed action's own effect up to this long after its error."""
NOTICE_DURATION_S = 8.0

type Action = Callable[[], object]


class Panel(ABC):
    """A region is an HTML widget. Writing one resets its selection and scroll, so each holds one section;
    ipywidgets sends nothing when the value is the same."""

    box: Any

    def __init__(self, grid: Grid) -> None:
        self.grid = grid
        self.lock = threading.RLock()
        self.message_widget, self._confirmation = widgets.HTML(), widgets.HBox()
        self._confirmation.add_class("cg-confirmation")
        self.message_box = widgets.VBox([self._confirmation, self.message_widget])
        self._running_actions: set[object] = set()
        self._state: object = None
        self._failed_action: object = None
        self._message_time, self._is_error_shown = 0.0, False
        self.on_change: Callable[[], None] = lambda: None
        """Called after a change that did not come from the poller."""

    @abstractmethod
    def render_view(self, view: GridView) -> None: ...

    @abstractmethod
    def render_snapshot(self) -> tuple[str, str]:
        """Return the panel as HTML and as text. Both depend only on the state, not on the time."""

    def show_message(self, text: str, *, is_error: bool = False) -> None:
        html = render("parts.text", text, True) if is_error else render("parts.note", text)
        self.message_widget.value, self._message_time = html, time.monotonic()
        self._is_error_shown = is_error

    def follow_state(self, state: object) -> None:
        """Remove the question and the message, if they were about an earlier `state`, or were only a notice."""
        age_s, has_changed = time.monotonic() - self._message_time, state != self._state
        self._state = state
        if has_changed:
            self._dismiss_confirmation()
        if (has_changed and age_s > STATE_DELAY_S) or (not self._is_error_shown and age_s > NOTICE_DURATION_S):
            self.message_widget.value = ""

    def run_in_background[*Ts](self, action: Callable[[*Ts], object], *arguments: *Ts) -> bool:
        """Run `action` on a thread, and show its error. Return False, starting nothing, if it is still running."""

        def run_action() -> None:
            try:
                action(*arguments)
                if self._failed_action == action and self._is_error_shown:
                    self._failed_action, self.message_widget.value = None, ""
            except CortexGridError as error:
                self._failed_action = action
                self.show_message(str(error), is_error=True)
            finally:
                self._running_actions.discard(action)
                self.on_change()

        if action in self._running_actions:
            return False
        self._running_actions.add(action)
        threading.Thread(target=run_action, daemon=True).start()
        return True

    def create_button(self, description: str, action: Action, *, style: str = "") -> Any:
        """It is disabled while its action runs."""
        return self.create_form_button(description, lambda: action, style=style)

    def create_form_button(self, description: str, prepare: Callable[[], Action], *, style: str = "") -> Any:
        """`prepare` reads the fields before any later keystroke is handled, and returns the action."""
        button = widgets.Button(description=description, button_style=style)

        def run_action(action: Action) -> None:
            try:
                action()
            finally:
                button.disabled = False

        def on_click(_: object) -> None:
            if button.disabled:
                return
            self.message_widget.value = ""
            try:
                action = prepare()
            except CortexGridError as error:
                self.show_message(str(error), is_error=True)
                return
            button.disabled = True
            self._dismiss_confirmation()
            self.run_in_background(lambda: run_action(action))

        button.on_click(on_click)
        return button

    def create_confirmed_button(
        self, description: str, ask: Callable[[], str], action: Action, alternatives: dict[str, Action] | None = None
    ) -> Any:
        """The confirmation is another button in another row, so a double click cannot reach it."""
        button = widgets.Button(description=description)

        def show_confirmation(_: object) -> None:
            self._dismiss_confirmation()
            question, self.message_widget.value = ask(), ""

            def create_choice(label: str, choice: Action) -> Any:
                return self.create_button(label, lambda: ask() == question and choice(), style="danger")

            choices = {f"Yes, {description.lower()}": action} | (alternatives or {})
            self._confirmation.children = [
                widgets.HTML(render("parts.question", question)),
                *itertools.starmap(create_choice, choices.items()),
                self.create_button("No", lambda: None),
            ]

        button.on_click(show_confirmation)
        return button

    def _dismiss_confirmation(self) -> None:
        children, self._confirmation.children = self._confirmation.children, []
        for child in children:
            close_widget(child)


def call_later(delay_s: float, function: Callable[[], None]) -> None:
    timer = threading.Timer(delay_s, function)
    timer.daemon = True
    timer.start()


def create_row(*children: Any) -> Any:
    box = widgets.HBox(children)
    box.add_class("cg-row")
    return box


def set_visible(widget: Any, visible: object) -> None:
    widget.layout.display = None if visible else "none"


def close_widget(widget: Any) -> None:
    """ipywidgets keeps every widget, layout and style until it is closed."""
    for child in (*getattr(widget, "children", ()), getattr(widget, "layout", None), getattr(widget, "style", None)):
        if isinstance(child, widgets.Widget):
            close_widget(child)
    widget.close()


class Frame:
    """A panel in a cell, as two outputs: the widget, and a static snapshot that replaces it without a kernel."""

    def __init__(self, panel: Panel, subject: str) -> None:
        self._panel, self._id = panel, uuid.uuid4().hex[:12]
        shell: Any = get_ipython()
        self._cell_id = shell.kernel.get_parent().get("metadata", {}).get("cellId") if shell else None
        self._subject = subject
        self._outage, self._reload_note = widgets.HTML(), widgets.HTML()
        self._opened_view_count, self._snapshot_time = 0, ""
        self._root = widgets.VBox(
            [widgets.HTML(render("parts.live_style", self._id)), self._outage, panel.box, self._reload_note],
            _view_count=0,
        )
        for name in ("cg", "cg-frame", f"cg-live-{self._id}"):
            self._root.add_class(name)
        self._root.observe(self._on_view_count_change, "_view_count")
        self._last_snapshot = panel.render_snapshot()
        self._handle = display(self._get_snapshot_bundle(), raw=True, display_id=True)
        reference = {"version_major": 2, "version_minor": 0, "model_id": self._root.model_id}
        display({WIDGET_VIEW: reference, "text/plain": ""}, raw=True)
        panel.on_change = self._update_snapshot
        poller.add_listener(panel.grid, self._render_view)
        _register_frame(self)

    def close(self) -> None:
        poller.remove_listener(self._panel.grid, self._render_view)
        with self._panel.lock:
            self._panel.on_change = lambda: None
            self._root.close()
            self._panel.box.close()
        call_later(CLOSE_DELAY_S, self._close_widgets)

    def _close_widgets(self) -> None:
        with self._panel.lock:
            close_widget(self._root)

    def _on_view_count_change(self, change: Any) -> None:
        """Its output was cleared or its tab closed; or it is shown again."""
        self._opened_view_count += change["new"] > change["old"]
        # After the first page reload, JupyterLab no longer routes updates to the snapshot.
        if self._opened_view_count > 1 and not self._reload_note.value:
            self._reload_note.value = render("parts.reload_note", self._snapshot_time)
        (poller.add_listener if change["new"] else poller.remove_listener)(self._panel.grid, self._render_view)

    def _render_view(self, view: GridView | None, outage: poller.Outage | None) -> None:
        with self._panel.lock:
            if self._root.comm is None:
                return
            self._outage.value = render("parts.stale", outage.age_s, outage.error) if outage else ""
            (self._root.add_class if outage else self._root.remove_class)("cg-stale")
            if view and not outage:
                self._panel.render_view(view)
                self._update_snapshot()

    def _update_snapshot(self) -> None:
        with self._panel.lock:
            if self._handle and (snapshot := self._panel.render_snapshot()) != self._last_snapshot:
                self._last_snapshot = snapshot
                self._handle.update(self._get_snapshot_bundle(), raw=True)

    def _get_snapshot_bundle(self) -> dict[str, str]:
        html, text = self._last_snapshot
        self._snapshot_time = time.strftime("%Y-%m-%d %H:%M:%S")
        return {
            "text/html": render("parts.snapshot", self._id, html, self._snapshot_time),
            "text/plain": text,
        }


_open_frames: list[Frame] = []


def _register_frame(frame: Frame) -> None:
    """A front end that does not name its cells gets one panel for each subject."""
    events = get_ipython().events  # type: ignore[union-attr]
    if _on_cell_start not in events.callbacks["pre_run_cell"]:
        events.register("pre_run_cell", _on_cell_start)
    _close_frames(lambda other: other._cell_id is None and other._subject == frame._subject)
    _open_frames.append(frame)
    _close_frames(lambda other: other in _open_frames[:-MAX_OPEN_PANELS])


def _on_cell_start(info: Any) -> None:
    _close_frames(lambda frame: frame._cell_id is not None and frame._cell_id == info.cell_id)


def _close_frames(predicate: Callable[[Frame], bool]) -> None:
    for frame in list(filter(predicate, _open_frames)):
        _open_frames.remove(frame)
        frame.close()
