"""The interface through which the core reports progress and displays its objects. The core renders nothing."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any


class Presenter:
    """The default implementation displays nothing. `notebook.presenter` installs the one that users see."""

    def prepare_displays(self) -> None:
        """Load what the first display needs. It is called while this process has nothing else to do."""

    def report_progress(self, text: str) -> None:
        """Display one line about a slow step."""

    def create_transfer_reporter(self, model_name: str) -> Callable[[int, int], None]:
        """Return a callback that receives the transferred and the total number of bytes."""
        return lambda transferred_bytes, total_bytes: None

    def show_progress_bar(self, label: str, total: int | None) -> AbstractContextManager[Callable[[int], object]]:
        """Return a context whose value receives the number of further items that have finished."""
        return nullcontext(lambda count: None)

    def watch_rollout(self, rollout: Any) -> None:
        """Attach a listener to a `Rollout` that is about to start."""

    def render_html(self, record: object) -> str | None:
        """Return the HTML form of a record, or None to make IPython use `repr`."""
        return None

    def show_object(self, value: Any) -> None:
        """Display a `Grid`, a `Deployment` or a `SavedModel`."""
        print(repr(value))

    def show_job(self, job: Any) -> None:
        print(job.status())

    def show_deploy_panel(self, grid: Any, cls: type | None = None, options: dict[str, Any] | None = None) -> None:
        """Display the deploy form."""


_presenter = Presenter()


def get_presenter() -> Presenter:
    return _presenter


def set_presenter(presenter: Presenter) -> None:
    global _presenter
    _presenter = presenter
