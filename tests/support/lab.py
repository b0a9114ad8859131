"""Real JupyterLab in a real browser."""

import os
import secrets
import sys
from urllib.parse import urlsplit

import nbformat
from playwright.sync_api import expect

from cortexgrid_nb.runtime.ports import find_free_port
from support.servers import Server

expect.set_options(timeout=60_000)
START = "%load_ext cortexgrid_nb\nimport os, time, cortexgrid_nb as cg\ngrid = cg.connect()"
QUIET_BROWSER = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
QUIET_LAB = [
    "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    "--LabApp.news_url=None",
    "--LabApp.extension_manager=readonly",
    "--LabApp.expose_app_in_browser=True",
]


class LabServer(Server):
    def __init__(self, directory, home, command=(sys.executable, "-m", "jupyterlab")):
        port, self.token, self.directory = find_free_port(), secrets.token_hex(8), directory
        private = {f"JUPYTER_{name}_DIR": str(directory / f".{name}") for name in ("CONFIG", "DATA", "RUNTIME")}
        settings = directory / ".CONFIG/lab/user-settings/@jupyterlab/apputils-extension"
        settings.mkdir(parents=True, exist_ok=True)
        (settings / "notification.jupyterlab-settings").write_text('{"fetchNews": "false"}')
        options = ["--no-browser", "--allow-root", "--ip=127.0.0.1", f"--port={port}", *QUIET_LAB]
        environment = os.environ | private | {"CORTEXGRID_HOME": str(home.path), "JUPYTER_TOKEN": self.token}
        super().__init__([*command, *options], directory, f"http://127.0.0.1:{port}", environment)


class Tab:
    """One notebook in one page. `outside` lists what the page asked of any other host."""

    def __init__(self, browser, server, name, cells=None, kernel=True):
        self.path, self.outside = server.directory / f"{name}.ipynb", []
        if cells is not None:
            notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
            notebook.metadata["kernelspec"] = {"name": "python3", "display_name": "Python 3", "language": "python"}
            nbformat.write(notebook, self.path)
        self.page = browser.new_page(viewport={"width": 1200, "height": 1500})
        self.page.set_default_timeout(60_000)
        self.page.route(lambda url: urlsplit(url).hostname != "127.0.0.1", self._refuse)
        self.page.goto(f"{server.url}/lab/workspaces/{secrets.token_hex(4)}?token={server.token}")
        self.page.wait_for_function("window.jupyterapp")
        options = {"path": self.path.name, "factory": "Notebook", "kernelPreference": {"shouldStart": kernel}}
        self.page.evaluate(
            """async ({path, factory, kernelPreference}) => {
                await jupyterapp.restored;
                jupyterapp.shell.collapseLeft();
                window.panel = await jupyterapp.commands.execute("docmanager:open", {path, factory, kernelPreference});
                await panel.context.ready;
                if (kernelPreference.shouldStart) await panel.sessionContext.ready;
            }""",
            options,
        )

    def _refuse(self, route):
        self.outside.append(route.request.url)
        route.abort()

    def command(self, name, **arguments):
        self.page.evaluate(
            "async ([name, args]) => { await jupyterapp.commands.execute(name, args) }", [name, arguments]
        )

    def set_source(self, index, source):
        self.page.evaluate("([i, text]) => panel.content.widgets[i].model.sharedModel.setSource(text)", [index, source])

    def start(self, index):
        self.page.evaluate(
            """index => {
                panel.content.activeCellIndex = index;
                window.running = jupyterapp.commands.execute("notebook:run-cell");
            }""",
            index,
        )
        return self.cell(index)

    def finish(self):
        self.page.evaluate("async () => { await running }")

    def run(self, index):
        cell = self.start(index)
        self.finish()
        return cell

    def cell(self, index):
        return self.page.locator(".jp-Notebook .jp-Cell").nth(index).locator(".jp-OutputArea")

    def close(self):
        self.page.evaluate("async () => { await panel.sessionContext.shutdown() }")
        self.page.close()


def get_live_panel(cell):
    return cell.locator(".jupyter-widgets.cg-frame")


def click_button(panel, label):
    panel.get_by_role("button", name=label, exact=True).click()


def get_field(panel, label):
    return panel.get_by_label(label, exact=True)


def get_phase_badge(panel):
    return panel.locator(".cg-head:has(.cg-title) .cg-pill").last
