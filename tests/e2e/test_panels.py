"""The panels, in JupyterLab and Chromium, on a real grid."""

import os
import re
import subprocess

import nbformat
import pytest
from PIL import Image
from playwright.sync_api import expect
from support import find_grid_processes, wait_until
from support.lab import START, click_button, get_field, get_live_panel, get_phase_badge

import cortexgrid_nb as cg

GREETER = """%%cortexgrid_serve {line}
class Greeter:
    def __init__(self):
        while os.path.exists("{gate}"):
            time.sleep(0.01)
    def greet(self, name: str, times: int = 1):
        print("greeting", name)
        return f"hello {{name}}" * times
"""
TOOLS = """%%cortexgrid_serve tools --as served
import pandas, PIL.Image, typing
class Tools:
    def add(self, a_long_parameter_name: list[int]):
        return sum(a_long_parameter_name) + {version}
    def echo(self, choice: typing.Literal["1", "2"], text: str):
        return [choice, text]
    def count(self, limit: int):
        yield from range(limit)
        raise ValueError("after the last")
    def table(self, size: int):
        return pandas.DataFrame({{"text": ["<b>cell</b>"] * size}})
    def mirror(self, image: PIL.Image.Image):
        return image
    @cg.serve.chat
    def talk(self, messages):
        yield from ("you said ", messages[-1]["content"])
"""


def test_cell_panel_shows_progress_cancels_and_controls_the_model(grid, lab, open_tab):
    (gate := lab[1].directory / "gate").touch()
    tab = open_tab(GREETER.format(line="greeter --vram-gb 4", gate=gate))
    panel = get_live_panel(tab.start(1))
    expect(panel).to_contain_text("running Greeter.__init__")
    expect(get_phase_badge(panel)).to_have_text("deploying")
    expect(panel).to_contain_text("sim-1, GPU 0 (12 GiB, simulated)")
    tab.command("notebook:interrupt-kernel")
    expect(panel).to_contain_text("Cancelled")
    wait_until(lambda: grid.list_deployed_models() == [])

    gate.unlink()
    tab.finish()
    expect(tab.cell(1).locator('[data-mime-type="application/vnd.jupyter.stderr"]')).to_have_text(
        "KeyboardInterrupt: Cancelled. Whatever was deployed before is as it was."
    )
    panel = get_live_panel(tab.run(1))
    expect(get_phase_badge(panel)).to_have_text("running")
    name = panel.locator(".widget-text", has_text="name").locator("input")
    name.press_sequentially("<img src=x")
    grid.deployment("greeter").pin()
    expect(panel).to_contain_text("pinned")
    tab.page.keyboard.type(">")
    expect(name).to_have_value("<img src=x>")
    click_button(panel, "Pause")
    expect(get_phase_badge(panel)).to_have_text("paused")
    click_button(panel, "Call")
    expect(panel).to_contain_text("hello <img src=x>")
    panel.get_by_text("Logs").click()
    expect(panel).to_contain_text("greeting <img src=x>")
    expect(panel.locator("img")).to_have_count(0)
    panel.get_by_role("button", name="Undeploy").dblclick()
    expect(panel).to_contain_text("Stop serving greeter/default/tester?")
    assert grid.deployment("greeter").phase == "running"
    click_button(panel, "Yes, undeploy")
    expect(get_phase_badge(panel)).to_have_text("not deployed")


def test_deploy_panel_and_model_card(grid, lab, open_tab):
    (gate := lab[1].directory / "gate").touch()
    model_card_cell = "cg.model_registry_status('clicked', 'default', 'tester')"
    tab = open_tab(
        GREETER.format(line="clicked --vram-gb 4 --panel --as served", gate=gate),
        model_card_cell,
        "",
        "cg.list_models()",
    )
    panel = get_live_panel(tab.run(1))
    chosen_tier = panel.locator(".cg-tier", has_text="chosen").first
    expect(chosen_tier).to_contain_text("12 GiB")
    assert grid.list_deployed_models() == []
    get_field(panel, "VRAM, GiB").fill("18.3")
    expect(chosen_tier).to_contain_text("24 GiB")
    expect(panel).to_contain_text(line := "%%cortexgrid_serve clicked --as served --class Greeter --vram-gb 18.3")
    click_button(panel, "Deploy")
    expect(panel).to_contain_text("running Greeter.__init__")
    click_button(panel, "Cancel")
    expect(panel).to_contain_text("Cancelled")
    gate.unlink()
    click_button(panel, "Deploy")
    expect(get_phase_badge(panel)).to_have_text("running")
    expect(panel.locator(".cg-summary:visible")).to_have_count(1)
    served = grid.deployment("clicked")
    assert served.placements()[0].vram_mib == 24 * 1024
    tab.set_source(3, line)
    expect(tab.run(3)).to_contain_text("nothing changed")

    parts = ("clicked", "default", "tester")
    grid.set_model_requirements(*parts, cg.ModelRequirements(vram_gb=0.2))
    grid.set_model_config(*parts, {"prompt": "two\nlines", "tone": "cold"})
    grid.deploy_model(*parts, 2, wait=True, public=True)
    panel = get_live_panel(tab.run(2))
    expect(panel).to_contain_text("serving version")
    expect(panel.locator("textarea").first).to_have_value("two\nlines")
    grid.set_model_requirements(*parts, cg.ModelRequirements(vram_gb=0.2, ram_gb=1))  # while the card is open
    grid.set_model_config(*parts, {"prompt": "two\nlines", "tone": "cold", "newer": "kept"})
    panel.get_by_role("button", name="Remove").first.click()
    expect(panel.locator("textarea")).to_have_count(1)
    panel.locator("textarea").fill("warm")
    get_field(panel, "VRAM, GiB").fill("99")
    click_button(panel, "Deploy")
    expect(panel).to_contain_text("needs 99 GiB on one GPU")
    assert grid.model_config(*parts)["tone"] == "cold"
    get_field(panel, "VRAM, GiB").fill("0.2")
    click_button(panel, "Deploy")
    wait_until(lambda: grid.model_config(*parts) == {"tone": "warm", "newer": "kept"})
    view = served.get_view()
    assert (view.release.requirements, view.release.public, view.num_replicas) == (
        cg.ModelRequirements(0, 1, 0.2),
        True,
        2,
    )
    click_button(panel, "Delete")
    click_button(panel, "Yes, delete")
    expect(panel).to_contain_text("is deployed; undeploy it first")
    expect(tab.run(4)).to_contain_text(re.compile(r"clicked/default.*running.*open its card", re.DOTALL))


def test_try_form_chat_and_tabs(grid, open_tab, tmp_path):
    tab = open_tab(TOOLS.format(version=1), TOOLS.format(version=2), "rows = [3, 4]\nserved.client.add([1, 2])")
    tab.run(1)
    panel = get_live_panel(tab.run(2))
    tab.run(3)
    expect(panel).to_contain_text("Roll back to version 1")
    expect(get_field(panel, "a_long_parameter_name")).to_have_value("[1,2]")
    panel.get_by_text("Code", exact=True).click()
    expect(panel.locator(".cg-curl")).to_contain_text("[1, 2]")
    command = panel.locator(".cg-curl").inner_text()
    assert grid.deployment("tools").headers["Authorization"].split()[1] not in command
    assert subprocess.check_output(["sh", "-c", command], text=True, env={"PATH": os.defpath}) == "5"
    panel.get_by_text("Try it").click()

    def call(endpoint, **texts):
        panel.locator("select:visible").select_option(endpoint)
        for name, text in texts.items():
            get_field(panel, name).fill(text)
        get_field(panel, name).press("Enter")

    call("add", a_long_parameter_name="rows")
    expect(panel.locator("pre:visible").last).to_have_text("9")
    call("echo", choice="1", text="")
    expect(panel).to_contain_text("['1', '']")
    call("count", limit="500")
    expect(panel).to_contain_text(re.compile(r"498,\s+499\].*ValueError: after the last", re.DOTALL))
    call("table", size="2")
    expect(panel.locator("td", has_text="<b>cell</b>")).to_have_count(2)
    panel.locator("select:visible").select_option("mirror")
    expect(panel.locator("td", has_text="<b>cell</b>")).to_have_count(0)
    Image.new("RGB", (7, 5)).save(tmp_path / "photo.png")
    with tab.page.expect_file_chooser() as chooser:
        panel.get_by_role("button", name="File").click()
    chooser.value.set_files(tmp_path / "photo.png")
    expect(get_field(panel, "image")).to_have_value("photo.png")
    click_button(panel, "Call")
    expect(panel.locator("img.cg-media")).to_have_js_property("naturalWidth", 7)
    panel.get_by_placeholder("Message").fill("<i>hi</i>")
    panel.get_by_placeholder("Message").press("Enter")
    expect(panel.locator(".cg-assistant")).to_have_text("you said <i>hi</i>")
    expect(panel.get_by_role("img", name="requests a second")).to_be_visible()

    grid.create_key("colleague", models=["tools"])
    panel.get_by_text("Keys", exact=True).click()
    click_button(panel, "Revoke")
    click_button(panel, "Yes, revoke")
    wait_until(lambda: not grid.list_keys())
    panel.get_by_text("Versions", exact=True).click()
    expect(panel).to_contain_text("Choose another version")
    panel.locator("select:visible").select_option(index=1)
    expect(panel).to_contain_text(re.compile(r"\+\s+return sum\(a_long_parameter_name\) \+ 1"))
    click_button(panel, "Deploy version 1")
    wait_until(lambda: grid.deployment("tools").status().version == 1)

    tab.page.evaluate("async () => { await panel.sessionContext.restartKernel() }")
    expect(panel).to_be_hidden()
    expect(tab.cell(2)).to_contain_text("as of", use_inner_text=True)


def test_grid_panel_shows_preemption_and_recovers_from_outage(grid, nb, open_tab, shared_home):
    cls = nb.define_class("class Model:\n    def run(self):\n        return 1")
    first = grid.deploy(cls, "first", num_gpus=2)
    panel = get_live_panel(open_tab("%cortexgrid").run(1))
    row = panel.locator("tr", has_text="■").filter(has=panel.page.get_by_text("first/default", exact=True))
    expect(row).to_contain_text("running")
    grid.deploy(cls, "second", num_gpus=2, wait=False)
    wait_until(lambda: first.phase == "paused")
    expect(row).to_contain_text("paused for second/default; idle")

    expect(panel).to_contain_text("1 suspended")
    for index in range(14):
        grid.deploy(cls, f"paraphrase-multilingual-MiniLM-L12-v2/sentence-transformers-{index}", num_gpus=2, wait=False)
    panel.page.set_viewport_size({"width": 800, "height": 1500})
    models = panel.locator(".widget-html.cg-scroll").last
    expect(models.locator("tr")).to_have_count(16)
    # In one evaluation, because each update of the panel replaces its rows.
    heights = models.evaluate("element => [...element.querySelectorAll('tr')].map(row => row.offsetHeight)")
    assert 0 < max(heights) < 130
    models.evaluate("element => element.scrollTop = 100")
    first.pin()
    expect(row).to_contain_text("pinned")
    assert models.evaluate("element => element.scrollTop") > 50
    for status in grid.list_deployed_models()[1:]:
        grid.controller.undeploy_model(grid.deployment(f"{status.family}/{status.suffix}").ref, force=True)

    (controller,) = find_grid_processes(shared_home, "ray::GridController")
    controller.suspend()
    try:
        expect(panel).to_contain_text("No response from the grid for")
    finally:
        controller.resume()
    expect(panel).not_to_contain_text("No response")
    assert first.phase == "paused"


@pytest.mark.parametrize("trusted", [True, False])
def test_notebook_without_kernel_shows_snapshots(open_tab, trusted):
    tab = open_tab(GREETER.format(line="saved --vram-gb 4", gate=""), "grid", name=f"saved-{trusted}")
    expect(get_live_panel(tab.run(1))).to_contain_text("Undeploy")
    expect(get_live_panel(tab.run(2))).to_contain_text("Recent events")
    tab.command("docmanager:save")
    tab.page.evaluate("async () => { await panel.sessionContext.shutdown() }")
    if not trusted:
        notebook = nbformat.read(tab.path, 4)
        notebook.cells[0].source += "\n# edited elsewhere"
        nbformat.write(notebook, tab.path)
    reopened = open_tab(name=tab.path.stem, kernel=False)
    expect(reopened.cell(1)).to_contain_text("sim-1, GPU 0 (12 GiB)", use_inner_text=True)
    expect(reopened.cell(2)).to_contain_text("4 GiB VRAM", use_inner_text=True)
    assert reopened.page.evaluate("panel.content.widgets[1].model.trusted") is trusted
    assert not re.search("model not found|Loading widget", reopened.page.locator(".jp-Notebook").inner_text())


def test_rerunning_cell_leaks_no_threads_or_widgets(grid, kernels):
    kernel, cell = kernels(), GREETER.format(line="again", gate="")
    count = "len(ipywidgets.widgets.widget._instances), threading.active_count()"
    background_threads = (
        "[t.name for t in threading.enumerate() if isinstance(t, threading.Timer) or 'run_action' in t.name]"
    )
    kernel.run(f"{START}\nimport ipywidgets, threading")
    kernel.run(cell, browser=True)
    wait_until(lambda: not kernel.value(background_threads))
    widgets, threads = kernel.value(count)
    for _ in range(50):
        kernel.run(cell, browser=True)
    assert widgets > 100
    wait_until(lambda: not kernel.value(background_threads))
    assert kernel.value(count)[0] == widgets
    wait_until(lambda: kernel.value(count)[1] <= threads)
