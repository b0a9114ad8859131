"""Panels send what was typed, key by key and also while the kernel is busy, and show what is true now."""

import contextlib
import os
import re
import socket
import subprocess
import sys
import textwrap
from urllib.parse import urlsplit

import pytest
from PIL import Image
from playwright.sync_api import expect
from support import wait_until
from support.lab import START, Tab, click_button, get_field, get_live_panel, get_phase_badge

import cortexgrid_nb as cg
from cortexgrid_nb.local import control

pytestmark = pytest.mark.slow
TOOLS = """
    import asyncio, pathlib, PIL.Image
    class Tools:
        def double(self, number: float):
            return {"doubled": number * 2}
        async def hang(self):
            await asyncio.sleep(600)
        def measure(self, file: pathlib.Path):
            return {"size": file.stat().st_size}
        def mirror(self, images: list[PIL.Image.Image]):
            return {"images": images}
        def write(self, first: int):
            print("\\n".join(f"line {index}" for index in range(first, first + 100)))
        @cg.serve.chat
        async def talk(self, messages):
            text = messages[-1]["content"]
            if text == "tool":
                yield {"tool_calls": [{"name": "add", "arguments": {"a": 1}}]}
                return
            yield "you said "
            yield text
            if text == "slow":
                await asyncio.sleep(600)
            yield {"finish_reason": "length", "usage": {"prompt_tokens": 1, "completion_tokens": 3}}
"""
GATED = """
    import os, time
    class Gated:
        def __init__(self, config):
            while os.path.exists("{gate}"):
                time.sleep(0.01)
            assert "broken" not in config, "broken on purpose"
        def run(self):
            return {version}
"""
BUSY_CELL = "print('busy', flush=True)\nwhile os.path.exists({gate!r}): sum(range(3_000_000))"


@pytest.fixture
def tools(grid, nb):
    return grid.deploy(nb.define_class(TOOLS), "behavior")


@pytest.fixture
def gate(tmp_path):
    yield tmp_path / "gate"
    (tmp_path / "gate").unlink(missing_ok=True)


@pytest.fixture(scope="module")
def shared_tab(lab):
    with contextlib.closing(Tab(*lab, "behavior", [START, "", ""])) as tab:
        yield tab
    assert tab.outside == []


@pytest.fixture
def tab(grid, shared_tab):
    """One page and kernel serve all these tests, since opening them takes longer than most."""
    shared_tab.command("notebook:clear-all-cell-outputs")
    shared_tab.run(0)
    return shared_tab


@pytest.fixture
def panel(tools, tab):
    panel = show_panel(tab, "grid.deployment('behavior')")
    expect(get_field(panel, "number")).to_be_visible()
    return panel


@pytest.fixture
def deploy_gated(grid, nb, gate):
    def deploy_gated(name, version, **options):
        return grid.deploy(nb.define_class(GATED.format(gate=gate, version=version)), name, **options)

    return deploy_gated


def show_panel(tab, source, index=1):
    tab.set_source(index, source)
    return get_live_panel(tab.run(index))


def type_line(field, text):
    field.press_sequentially(f"{text}\n")


def upload_files(panel, endpoint, paths):
    panel.locator("select:visible").select_option(endpoint)
    with panel.page.expect_file_chooser() as chooser:
        click_button(panel, "Files" if len(paths) > 1 else "File")
    chooser.value.set_files(paths)
    expect(panel).to_contain_text(f"the file {paths[0].name}")


def test_enter_sends_every_typed_key_while_the_kernel_is_busy(tab, panel, gate):
    gate.touch()
    tab.set_source(2, BUSY_CELL.format(gate=str(gate)))
    expect(tab.start(2)).to_contain_text("busy")
    type_line(get_field(panel, "number"), "123456")
    type_line(panel.get_by_placeholder("Message"), "what is 12+345")
    gate.unlink()
    expect(panel).to_contain_text("{'doubled': 246912.0}")
    expect(panel.locator(".cg-assistant")).to_have_text("you said what is 12+345")


def test_uploads_are_sent_whole(panel, tmp_path):
    (large := tmp_path / "large.bin").write_bytes(os.urandom(12_000_000))
    upload_files(panel, "measure", [large])
    click_button(panel, "Call")
    expect(panel).to_contain_text("{'size': 12000000}")
    for name in ("a.png", "b.png"):
        Image.new("RGB", (7, 5)).save(tmp_path / name)
    upload_files(panel, "mirror", [tmp_path / "a.png", tmp_path / "b.png"])
    click_button(panel, "Call")
    expect(panel.locator("img.cg-media")).to_have_count(2)


def test_scale_takes_only_a_whole_number(tools, panel):
    (field := panel.get_by_placeholder("replicas")).clear()
    type_line(field, "2.7")
    expect(panel).to_contain_text("must be a whole number, 1 or more, not '2.7'")
    field.clear()
    type_line(field, "2")
    wait_until(lambda: tools.get_view().num_replicas == 2)


def test_snippets_make_the_forms_call_in_another_process(panel):
    panel.get_by_text("Code", exact=True).click()
    expect(panel.locator(".cg-curl")).to_contain_text("# PLACEHOLDER: number")
    panel.get_by_text("Try it", exact=True).click()
    get_field(panel, "number").press_sequentially("21")
    panel.get_by_text("Code", exact=True).click()
    expect(panel.locator(".cg-python")).to_contain_text("double(number=21)")
    *setup, call = panel.locator(".cg-python").inner_text().splitlines()
    commands = [[sys.executable, "-c", "\n".join([*setup, f"print({call})"])]]
    commands.append(["sh", "-c", panel.locator(".cg-curl").inner_text()])
    environment = {"PATH": os.defpath, "HOME": "/dev/null"}  # no other grid can start
    assert ["42.0" in subprocess.check_output(c, text=True, env=environment) for c in commands] == [True, True]


def test_stop_ends_a_hung_call_and_a_slow_reply(panel):
    type_line(panel.get_by_placeholder("Message"), "slow")
    expect(panel.locator(".cg-assistant")).to_have_text("you said slow")
    click_button(panel, "Stop")
    expect(panel.locator(".cg-chat-box")).to_contain_text("stopped")
    panel.locator("select:visible").select_option("hang")
    click_button(panel, "Call")
    click_button(panel, "Stop")
    expect(panel).to_contain_text("stopped after")


def test_forced_undeploy_ends_a_hung_call(panel):
    panel.locator("select:visible").select_option("hang")
    click_button(panel, "Call")
    click_button(panel, "Undeploy")
    click_button(panel, "Force, and end its calls")
    expect(get_phase_badge(panel)).to_have_text("not deployed", timeout=20_000)


def test_chat_shows_tool_calls_and_why_a_reply_ended(panel):
    for text in ("tool", "hello"):
        type_line(panel.get_by_placeholder("Message"), text)
    expect(panel.locator(".cg-assistant")).to_contain_text(['add({"a":', "you said hello"])
    expect(panel.locator(".cg-chat-box")).to_contain_text(
        re.compile(r"cut at the token limit, [\d,.]+ tokens a second")
    )


def test_created_key_works_and_is_not_saved(grid, tools, tab, panel):
    tab.command("@jupyter-widgets/jupyterlab-manager:saveWidgetState")
    panel.get_by_text("Keys", exact=True).click()
    type_line(panel.get_by_placeholder("Name of a new key"), "colleague")
    key = panel.locator(".cg-secret pre").inner_text()
    try:
        assert cg.Client(tools.url, key).double(1) == {"doubled": 2}
        tab.command("docmanager:save")
        assert ("AnyModel" in tab.path.read_text(), key in tab.path.read_text()) == (True, False)
    finally:
        grid.revoke_key("colleague")
        tab.command("@jupyter-widgets/jupyterlab-manager:saveWidgetState")
    expect(panel).to_contain_text("No named key")


def test_open_tabs_follow_requests_and_keep_the_readers_position(tools, panel):
    panel.get_by_text("Requests", exact=True).click()
    tools.client.write(0)
    expect(panel.locator("tr", has_text="write")).to_contain_text("200")
    panel.get_by_text("Logs", exact=True).click()
    expect(logs := panel.locator(".cg-tail:visible")).to_contain_text("line 99")
    logs.evaluate("element => element.scrollTop = 40")
    tools.client.write(100)
    wait_until(lambda: "line 199" in tools.logs())
    tools.pin()
    expect(panel).to_contain_text("pinned")
    assert logs.evaluate("element => element.scrollTop") == 40
    logs.evaluate("element => element.scrollTop = element.scrollHeight")
    expect(logs).to_contain_text("line 199")


def test_confirmation_goes_when_the_model_changes(tools, panel):
    click_button(panel, "Restart")
    expect(panel).to_contain_text("Calls that are running will fail")
    tools.pause()
    expect(panel).not_to_contain_text("Calls that are running will fail")


def test_text_typed_during_a_deploy_is_not_saved(grid, tab, deploy_gated, gate):
    deploy_gated("typed", 1, config={"tone": "cold"})
    panel = show_panel(tab, "cg.model_registry_status('typed', 'default', 'tester')")
    gate.touch()
    panel.locator("textarea").fill("warm")
    click_button(panel, "Deploy")
    panel.locator("textarea").press_sequentially("er")
    expect(panel).to_contain_text("running Gated.__init__")
    gate.unlink()
    expect(panel.get_by_role("button", name="Cancel")).to_be_hidden()
    assert grid.model_config("typed", "default", "tester") == {"tone": "warm"}
    expect(panel.locator("textarea")).to_have_value("warmer")


def test_only_the_newest_versions_card_follows_later_versions(tab, deploy_gated):
    for version in (1, 2):
        deploy_gated("cards", version, config={"tone": f"tone {version}"})
    newest, older = (show_panel(tab, f"grid.model_versions('cards', 'default', 'tester')[{i}]", i + 1) for i in (0, 1))
    deploy_gated("cards", 3, config={"tone": "tone 3"})
    expect(newest.locator("textarea")).to_have_value("tone 3")
    expect(older.locator("textarea")).to_have_value("tone 1")
    expect(older.get_by_role("button", name="Save")).to_be_hidden()


def test_deploy_without_wait_shows_its_own_outcome(tab, deploy_gated, gate):
    deploy_gated("unawaited", 1)
    gate.touch()
    body = textwrap.dedent(GATED.format(gate=gate, version=2))
    panel = show_panel(tab, f"%%cortexgrid_serve unawaited --no-wait --config broken=1{body}")
    step = panel.locator("tr", has=panel.page.get_by_text("Serve", exact=True))
    expect(step).to_contain_text("working")
    gate.unlink()
    expect(step).to_contain_text("failed")
    expect(panel).to_contain_text("this deploy: version 2; serving: version 1")
    panel.get_by_text("Versions", exact=True).click()
    expect(panel.locator("option", has_text="version 2")).to_contain_text("failed to start")


def test_form_says_that_an_update_stays_on_its_node(tab, deploy_gated, gate):
    served = deploy_gated("formed", 1, vram_gb=20)
    panel = show_panel(tab, textwrap.dedent(GATED.format(gate=gate, version=2)) + "grid.deploy_panel()")
    get_field(panel, "Name").clear()
    get_field(panel, "Name").press_sequentially("formed")
    expect(panel).to_contain_text("formed/default is deployed")
    expect(panel).to_contain_text(f"It stays on {served.placements()[0].node_name}")


def test_model_reason_is_in_view_in_a_narrow_panel(tools, tab):
    tools.pause()
    tab.page.set_viewport_size({"width": 960, "height": 1200})
    tab.command("filebrowser:activate")
    models = show_panel(tab, "grid").locator(".cg-scroll:has(.cg-detail)")
    expect(models.locator(".cg-optional")).to_be_hidden()
    assert models.evaluate("element => element.scrollWidth <= element.clientWidth")


def test_panel_follows_the_grid_to_another_port(grid, tab, shared_home):
    panel = show_panel(tab, "grid")
    expect(panel).to_contain_text(grid.serve_url)
    control.stop_grid(shared_home)
    with socket.create_server(("127.0.0.1", urlsplit(grid.serve_url).port)):
        serve_url = cg.connect(simulate="12,24,2x24").serve_url
    grid.follow_restart()
    expect(panel).to_contain_text(serve_url)
    expect(panel).not_to_contain_text("No response")


def test_form_deploys_a_source_with_no_class(grid, tab, tmp_path):
    import mlflow.sklearn
    from sklearn.dummy import DummyRegressor

    model = DummyRegressor().fit([[0]], [7])
    mlflow.sklearn.save_model(model, path := tmp_path / "model", pip_requirements=["scikit-learn"])
    panel = show_panel(tab, f"%cortexgrid_serve classless --weights {path} --panel")
    expect(panel.locator("pre")).to_have_text(f"%cortexgrid_serve classless --weights {path}")
    click_button(panel, "Deploy")
    expect(get_phase_badge(panel)).to_have_text("running")
    assert grid.deployment("classless").client.predict([[1]]).tolist() == [7]


def test_grid_panel_shows_jobs_reservations_and_drained_nodes(grid, nb, tab, gate):
    cls = nb.define_class(f"""
        import os, time
        class Trainer:
            def fit(self):
                cg.report_progress(3, 10)
                while os.path.exists("{gate}"):
                    time.sleep(0.01)
    """)
    gate.touch()
    grid.drain_node("sim-2")
    try:
        job = grid.deploy(cls, "trainer", vram_gb=4).client.fit.submit()
        with grid.reserve(vram_gb=20, node="sim-3"):
            panel = show_panel(tab, "grid")
            expect(panel.locator("tr:has(progress)")).to_contain_text("3 of 10")
            expect(panel.locator("tr", has_text="20 GiB VRAM").first).to_contain_text("on sim-3")
            expect(panel.locator(".cg-gpu", has_text="sim-2").first).to_contain_text("drained")
    finally:
        grid.undrain_node("sim-2")
    gate.unlink()
    job.result()
    expect(panel).not_to_contain_text(re.compile("3 of 10|Reservations|undrain_node"))
