"""Running the cell again, on a real grid."""

import time

import pytest
from support import call_repeatedly, list_errors, wait_until

import cortexgrid_nb as cg

CELL = """
    import os, time, uuid
    class Model:
        def __init__(self):
            self.setup, self.instance = {setup}, uuid.uuid4().hex
        def run(self):
            return [self.setup, {response}]
        def who(self):
            return [os.getpid(), self.instance]
        def wait_for(self, path: str):
            yield "started"
            while not os.path.exists(path):
                time.sleep(0.01)
            yield [{response}, offset()]
"""


@pytest.fixture
def edit(grid, nb):
    nb.run("def offset():\n    return 0")
    return lambda line, setup, response: nb.serve(line, CELL.format(setup=setup, response=response))


def test_each_change_gets_the_cheapest_update(grid, nb, edit, capsys):
    def read_update_line():
        return next(line for line in capsys.readouterr().out.splitlines() if line.startswith("Update"))

    served = edit("cheapest", 1, 1)
    first = served.client.who()
    edit("cheapest", 1, 1)
    assert "nothing changed" in read_update_line()
    edit("cheapest", 1, 2)
    assert "in-place switch: only Model.run, Model.wait_for changed" in read_update_line()
    assert (served.client.run(), served.client.who()) == ([1, 2], first)
    edit("cheapest", 2, 2)
    assert "new instance: Model.__init__ changed" in read_update_line()
    second = served.client.who()
    assert second[0] != first[0]
    edit("cheapest --config a=1 --vram-gb 1", 2, 2)
    assert "new instance: config, requirements changed" in read_update_line()
    assert [saved.version for saved in grid.model_versions("cheapest", "default", "tester")] == [4, 3, 2, 1]

    for version, response in [(3, [2, 2]), (2, [1, 2]), (1, [1, 1])]:
        served.rollback()
        assert (served.status().version, served.client.run()) == (version, response)
    with pytest.raises(cg.Conflict, match="no earlier version"):
        served.rollback()
    assert edit("cheapest --config a=1 --vram-gb 1", 2, 2).client.run() == [2, 2]


def test_calls_in_flight_finish_on_the_old_code_and_later_replicas_get_the_new(nb, edit, tmp_path):
    served = edit("inflight", 1, 1)
    stream = served.client.wait_for(str(tmp_path / "go"))
    assert next(stream) == "started"
    nb.run("def offset():\n    return 100")
    edit("inflight", 1, 2)
    (tmp_path / "go").touch()
    assert list(stream) == [[1, 0]]
    served.pause(unload=True)
    assert list(served.client.wait_for(str(tmp_path / "go"))) == ["started", [2, 100]]


@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.slow
def test_ten_edits_under_load_fail_no_request(edit, replicas):
    line = f"loaded --vram-gb 3 --num-replicas {replicas}"
    served = edit(line, 0, 0)
    right = [(0.0, [0, 0])]
    edits = [(0, 1), (0, 2), (1, 2), ("1 / 0", 3), (1, 4), (2, 5), (2, 6), ("int('x')", 6), (3, 7), (3, 8)]
    began = []
    with call_repeatedly(lambda: (served.client.run(), time.monotonic())) as results:
        for setup, response in edits:
            began.append(time.monotonic())
            if isinstance(setup, str):
                with pytest.raises(cg.ModelDeployFailed):
                    edit(line, setup, response)
                right.append((time.monotonic(), right[-1][1]))
            else:
                edit(line, setup, response)
                right.append((time.monotonic(), [setup, response]))
            count = len(results)
            wait_until(lambda count=count: len(results) > count + 20)
            assert len(served.placements()) == replicas
    assert list_errors(results) == []
    for started, (response, ended) in results:
        finished_edits, begun_edits = sum(at < started for at, _ in right[1:]), sum(at < ended for at in began)
        assert response in [version for _, version in right[finished_edits : begun_edits + 1]]


def test_failed_update_is_brief_and_is_tried_once(nb, edit, tmp_path):
    served = edit("typo", 1, 1)
    nb.run(f"def load():\n    open({str(tmp_path / 'tries')!r}, 'a').write('x')\n    return {{}}['missing']")
    with pytest.raises(cg.ModelDeployFailed) as failure:
        edit("typo", "load()", 1)
    lines = str(failure.value).splitlines()
    assert lines[1:] == [
        "Cell In[5], line 5, in __init__",
        "    self.setup, self.instance = load(), uuid.uuid4().hex",
        "Cell In[4], line 3, in load",
        "    return {}['missing']",
        "KeyError: 'missing'",
        "Version 1 still serves.",
    ]
    assert (tmp_path / "tries").read_text() == "x"
    assert (served.phase, served.client.run()) == ("running", [1, 1])


def test_update_without_spare_capacity_queues_requests_and_restores_on_failure(grid, edit):
    line = "large --vram-gb 40 --num-gpus 2"
    served = edit(line, 1, 1)
    with call_repeatedly(served.client.run) as results:
        edit(line, 2, 2)
        assert served.client.run() == [2, 2]
        with pytest.raises(cg.ModelDeployFailed, match="Version 2 still serves"):
            edit(line, "1 / 0", 3)
        assert served.client.run() == [2, 2]
    assert list_errors(results) == []
    assert "releasing its GPU for its new version" in [event.text for event in grid.controller.get_view().events]


@pytest.mark.slow
def test_update_that_vacates_its_gpu_starts_on_it(edit):
    for setup in (1, 2):
        assert [replica.node_name for replica in edit("vacating --vram-gb 8", setup, 1).placements()] == ["sim-1"]


def test_failed_deploy_releases_gpu_and_can_be_redeployed(grid, nb, edit):
    with pytest.raises(cg.ModelDeployFailed, match="ZeroDivisionError"):
        edit("broken --vram-gb 12", "1 / 0", 1)
    served = nb["served"]
    assert served.phase == "failed"
    with pytest.raises(cg.ServiceError, match="ZeroDivisionError"):
        served.client.run()
    wait_until(lambda: not grid.controller.get_view().snapshot.allocations)
    assert edit("broken --vram-gb 12", 1, 1).client.run() == [1, 1]


def test_refusals_and_dry_runs_store_nothing(grid, nb, edit, capsys):
    before = list(grid.store.backend.list_objects("blobs/")), grid.list_models()
    edit("dry --vram-gb 20 --dry-run", 7001, 1)
    assert "offset (function" in capsys.readouterr().out
    with pytest.raises(cg.DoesNotFit, match=r"needs 30 GiB on one GPU; the largest is 24 GiB \(sim-2\)"):
        edit("dry --vram-gb 30", 7002, 1)
    nb.run("import sqlite3\nledger_db = sqlite3.connect(':memory:')\ndef offset():\n    return ledger_db")
    with pytest.raises(cg.BundleError, match=r"Model\.wait_for -> offset -> ledger_db"):
        edit("dry", 7003, 1)
    assert (list(grid.store.backend.list_objects("blobs/")), grid.list_models()) == before
    assert grid.list_deployed_models() == []


def test_no_wait_and_timeout(edit, tmp_path):
    setup = f"len(list(self.wait_for({str(tmp_path / 'go')!r})))"
    served = edit("patient --no-wait", setup, 1)
    with pytest.raises(TimeoutError, match=r"after 2 s, .* still deploying: running Model\.__init__"):
        wait_until(lambda: "__init__" in served.status().message) and served.wait(2)
    (tmp_path / "go").touch()
    assert served.client.run() == [2, 1]
