"""The live grid: GPUs, queue, models, jobs, reservations, timeline and events."""

import ipywidgets as widgets

from cortexgrid_nb.client.grid import Grid
from cortexgrid_nb.notebook.plain import format_grid
from cortexgrid_nb.notebook.render import render
from cortexgrid_nb.notebook.widgets.panel import Panel
from cortexgrid_nb.protocol.schemas import GridView

SCROLLED_REGIONS = (2, 5)
"""The indexes of the queue and of the list of models."""


def render_grid_regions(grid: Grid, view: GridView, *, live: bool) -> list[str]:
    return [
        render("grid.head", grid, view),
        render("grid.gpus", view, live),
        render("grid.queue", view, live),
        render("grid.suspended", view),
        render("parts.label", "Models"),
        render("grid.models", view) if live else render("parts.scrolled", render("grid.models", view)),
        render("grid.jobs", view, live),
        render("grid.reservations", view),
        render("grid.calls", view),
        render("grid.timeline", view) if live else "",
        render("grid.events", view),
    ]


class GridPanel(Panel):
    def __init__(self, grid: Grid) -> None:
        super().__init__(grid)
        self._view = grid.controller.get_view()
        self._regions = [widgets.HTML(html) for html in render_grid_regions(grid, self._view, live=True)]
        # The widget scrolls, not its content, which each update replaces.
        for index in SCROLLED_REGIONS:
            self._regions[index].add_class("cg-scroll")
        self.box = widgets.VBox([*self._regions, self.message_box])

    def render_view(self, view: GridView) -> None:
        self._view = view
        for region, html in zip(self._regions, render_grid_regions(self.grid, view, live=True), strict=True):
            region.value = html

    def render_snapshot(self) -> tuple[str, str]:
        return "".join(render_grid_regions(self.grid, self._view, live=False)), format_grid(self.grid, self._view)
