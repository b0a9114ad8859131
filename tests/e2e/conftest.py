import shutil

import pytest
from playwright.sync_api import sync_playwright
from support import skip_unless
from support.lab import QUIET_BROWSER, START, LabServer, Tab


@pytest.fixture(scope="module")
def lab(tmp_path_factory, shared_home):
    skip_unless(shutil.which("chromium"), "chromium is not on PATH")
    with LabServer(tmp_path_factory.mktemp("lab"), shared_home) as server, sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET_BROWSER), server.wait()


@pytest.fixture
def open_tab(grid, lab, request):
    tabs = []

    def open_tab(*cells, name=request.node.name[:30], kernel=True):
        tabs.append(Tab(*lab, name, [START, *cells] if cells else None, kernel))
        if cells:
            tabs[-1].run(0)
        return tabs[-1]

    yield open_tab
    for tab in tabs:
        tab.close()
    assert [url for tab in tabs for url in tab.outside] == []
