"""A job as a progress bar, which a thread keeps up to date until the job ends."""

import html
import threading

import ipywidgets as widgets
from IPython.display import display

from cortexgrid_nb.calling.jobs import Job
from cortexgrid_nb.errors import CortexGridError
from cortexgrid_nb.records import JobPhase, JobStatus

POLL_INTERVAL_S, ERROR_INTERVAL_S = 0.5, 5
BAR_STYLES = {JobPhase.SUCCEEDED: "success", JobPhase.FAILED: "danger", JobPhase.CANCELLED: "warning"}


def show_job_bar(job: Job, status: JobStatus) -> None:
    bar, label, is_closed = widgets.FloatProgress(max=1), widgets.HTML(), threading.Event()
    box = widgets.HBox([bar, label])
    box.observe(lambda change: is_closed.set() if change.new is None else None, "comm")

    def render(status: JobStatus) -> None:
        fraction = (status.completed or 0) / status.total if status.total else 0
        bar.value = 1 if status.phase.is_final else fraction
        bar.bar_style, label.value = BAR_STYLES.get(status.phase, ""), html.escape(str(status))

    def poll(status: JobStatus) -> None:
        interval_s = POLL_INTERVAL_S
        while not (status.phase.is_final or is_closed.wait(interval_s)):
            try:
                render(status := job.status())
                interval_s = POLL_INTERVAL_S
            except CortexGridError as error:
                label.value, interval_s = html.escape(f"{status} ({error})"), ERROR_INTERVAL_S

    render(status)
    display(box._repr_mimebundle_() | {"text/plain": str(status)}, raw=True)
    threading.Thread(target=poll, args=(status,), name="job bar", daemon=True).start()
