"""Static output, from views made by hand."""

import importlib.util
import random
from dataclasses import replace
from datetime import datetime
from types import SimpleNamespace

import pytest
from support import skip_unless
from support.snapshots import NOW, SnapshotBuilder, create_requirements, generate_grid

import cortexgrid_nb as cg
from cortexgrid_nb.bundle.build import build_bundle
from cortexgrid_nb.notebook import figures
from cortexgrid_nb.notebook.presenter import NotebookPresenter
from cortexgrid_nb.notebook.render import render
from cortexgrid_nb.notebook.widgets.grid_panel import render_grid_regions
from cortexgrid_nb.placement.preview import preview_placement
from cortexgrid_nb.protocol.schemas import AllocationInterval, Event, GridView, ModelView, ReservationView, Usage
from cortexgrid_nb.records import ModelRef, Records, RequestRecord
from cortexgrid_nb.store.documents import Release

MARKUP = "<script>alert(1)</script>"
GRID = SimpleNamespace(is_local=False, serve_url="http://head:8000")


def create_model_view(name, phase="running", message="ready", peak=None):
    release = Release("id", 1, "", "", "", None, {}, create_requirements(16), False)
    return ModelView(
        ref=ModelRef.parse(name),
        owner="owner",
        phase=cg.ServingPhase(phase),
        message=message,
        release=release,
        usage=Usage(peak_vram_mib=peak),
    )


def create_grid_view(builder, message="ready"):
    models = {name: create_model_view(name, message=message) for name in builder.running}
    models |= {pending.model: create_model_view(pending.model, "waiting", message) for pending in builder.pending}
    intervals = tuple(
        AllocationInterval(allocation.model, allocation.assignment, NOW - 60)
        for allocation in builder.allocations
        if allocation.model
    )
    return GridView(
        revision="",
        now=NOW,
        python=(3, 14),
        snapshot=builder.snapshot,
        models=models,
        events=(Event(NOW, "m", "failed", message),),
        intervals=intervals,
    )


def test_quantities_in_the_model_list_do_not_wrap():
    view = create_grid_view(SnapshotBuilder(node=24).add_running("m", "node", 6), "paused for other; idle 0 s")
    assert "paused for other; idle\xa00\xa0s" in render("grid.models", view)


def test_diff_marks_changed_lines_and_escapes_them():
    html = render("parts.diff", f"--- f\n+++ f\n@@ -1 +1 @@\n-old\n+{MARKUP}")
    assert (html.count("cg-dim"), html.count("cg-bad"), html.count("cg-good")) == (3, 1, 1)
    assert "<script" not in html


def test_text_from_cluster_is_escaped(monkeypatch):
    monkeypatch.setattr("cortexgrid_nb.presentation._presenter", NotebookPresenter())
    builder = SnapshotBuilder(**{MARKUP: 24}).add_running("m", MARKUP, 6).add_pending("w", 20)
    status = cg.ServingStatus("a", "b", "c", cg.ServingPhase.FAILED, MARKUP, "")
    pages = ["".join(render_grid_regions(GRID, create_grid_view(builder, MARKUP), live=live)) for live in (True, False)]
    pages += [record._repr_html_() for record in (status, Records([status]))]
    pages.append(preview_placement(builder.snapshot, NOW, create_requirements(1), 1, "new")._repr_html_())
    for page in pages:
        assert "<script" not in page
        assert "&lt;script&gt;" in page


def test_bars_are_to_scale_and_show_real_use():
    view = replace(create_grid_view(SnapshotBuilder(a=12, b=24).add_running("m", "a", 3)), used_mib={"a": {0: 1536}})
    gpus = render_grid_regions(GRID, view, live=True)[1]
    assert 'class="cg-bar" style="width:50.0%"' in gpus
    assert 'style="width:25.0%;' in gpus
    assert "3 of 12 GiB, 1.5 used" in gpus


def test_large_grid_is_rendered_compactly():
    builder = generate_grid(random.Random(0), 70, 300, 5)
    assert sum(node.gpu_count for node in builder.nodes.values()) >= 100
    assert len(builder.running) >= 200
    _, gpus, *_, timeline, _ = render_grid_regions(GRID, create_grid_view(builder), live=True)
    assert "cg-many" in gpus
    assert timeline.count("cg-lanes") == figures.MAX_TIMELINE_GPUS


def test_sizing_hint():
    sizes = [12 * 1024, 24 * 1024]
    assert (
        figures.format_sizing_hint(create_model_view("m", peak=9318), sizes)
        == "reserved 16 GiB, peak 9.1: a 12 GiB GPU would do"
    )
    assert "raise --vram-gb" in figures.format_sizing_hint(create_model_view("m", peak=20_000), sizes)
    assert figures.format_sizing_hint(create_model_view("m"), sizes) == ""


def test_records_print_as_aligned_rows():
    statuses = [
        cg.ServingStatus("a", "b", "c", cg.ServingPhase.FAILED, "one\ntwo", "u"),
        cg.ServingStatus("classifier", "b", "c", cg.ServingPhase.RUNNING, "ready", "u", 12),
    ]
    assert repr(Records(statuses)).splitlines() == [
        "    family suffix run_name   phase  message url version",
        r"         a      b        c  failed one\ntwo   u        ",
        "classifier      b        c running    ready   u      12",
    ]
    assert repr(Records()) == "[]"


def test_long_history_shows_its_ends_to_the_second(monkeypatch):
    monkeypatch.setattr("cortexgrid_nb.presentation._presenter", NotebookPresenter())
    record = RequestRecord(datetime(2027, 1, 2, 3, 4, 5).astimezone(), "caller", "run", 1, 200, 1, 0)
    html = Records([record] * 3000)._repr_html_()
    assert (html.count("03:04:05"), "2,940 more rows" in html) == (60, True)


def test_logs_have_no_escape_codes_or_bind_warnings():
    warning = "WARNING 2027-01-02 app id -- Failed to start HTTP server on port 30000: in use. Retrying..."
    assert render("deployment.logs", f"\x1b[1;32mloaded\x1b[0m\n{warning}").strip() == '<pre class="">loaded</pre>'


def test_long_name_in_a_reason_is_not_cut():
    name = "/".join(["a" * 60, "b" * 60, "c" * 60])
    assert name in render(
        "grid.models", create_grid_view(SnapshotBuilder(n=24).add_running("m", "n", 6), f"paused for {name}")
    )


@pytest.mark.heavy
@pytest.mark.parametrize(("statement", "warning_count"), [("pass", 1), ("net.eval()", 0)])
def test_bundle_warns_of_training_mode(nb, statement, warning_count):
    skip_unless(importlib.util.find_spec("torch"), "torch is not installed; it is in the `torch` extra")
    cls = nb.define_class(f"""
        import torch
        net = torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.Dropout())
        {statement}
        class Model:
            def run(self, x):
                return net(x)
    """)
    assert sum("`net` is in training mode" in text for text in build_bundle(cls).warnings) == warning_count


def test_chat_models_panel_plots_tokens_a_second():
    samples = [figures.UsageSample(time, Usage(tokens_per_second=rate), 0) for time, rate in ((0, 0), (2, 41.5))]
    assert [(plot.title, plot.latest) for plot in figures.create_plots(samples)] == [("tokens a second", "41.5")]


def test_waiting_reservation_is_listed_with_its_reason():
    view = create_grid_view(SnapshotBuilder(node=24).add_pending("reservation", 20))
    fields = {"node_name": "", "gpu_ids": (), "gpu_uuids": (), "expires_at": None}
    reservation = ReservationView(
        id="1", owner="ada", requirements=create_requirements(20), is_ready=False, reason="m is busy", **fields
    )
    view = replace(view, models={}, reservations=(reservation,))
    assert "m is busy" in "".join(render_grid_regions(GRID, view, live=True))
