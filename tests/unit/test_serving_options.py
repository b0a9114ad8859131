"""Every way to change a deployed model keeps the serving options that it does not name."""

import types
from dataclasses import replace

import pytest

from cortexgrid_nb.notebook.widgets.deploy_form import DeployForm
from cortexgrid_nb.placement.snapshot import Snapshot
from cortexgrid_nb.protocol.schemas import GridView, ModelView
from cortexgrid_nb.records import ModelRef, ModelRequirements, ServingPhase
from cortexgrid_nb.runtime.controller import record_edits
from cortexgrid_nb.store.documents import DeploymentRecord, Release

REF = ModelRef("model", "default", "tester")
OPTIONS = {"public": True, "cors": ("https://lab.example",), "request_timeout": 9}
OLD = Release("old", 1, "", "", "", None, {}, ModelRequirements(), public=False, request_timeout=1)
PRESENT = replace(OLD, id="present", version=2, config={"limit": "3"}, **OPTIONS)
RECORD = DeploymentRecord(REF, "tester", "key", release=PRESENT, history=(OLD,))


@pytest.mark.parametrize(
    "roll_back",
    [lambda: record_edits.propose_rollback(RECORD, "new"), lambda: record_edits.propose_version(RECORD, OLD)],
    ids=["previous", "chosen"],
)
def test_rollback_keeps_serving_options(roll_back):
    candidate = roll_back().candidate
    assert {name: getattr(candidate, name) for name in OPTIONS} == OPTIONS


def test_deploy_form_keeps_options_of_the_deployed_model(nb):
    nb.define_class("class Model:\n    def run(self): return 1")
    model = ModelView(ref=REF, owner="tester", phase=ServingPhase.RUNNING, message="", release=PRESENT, num_replicas=2)
    view = GridView(revision="", now=0, python=(3, 14), snapshot=Snapshot(nodes=()), models={str(REF): model})
    keywords = {}
    controller = types.SimpleNamespace(get_view=lambda *_: view)
    grid = types.SimpleNamespace(
        controller=controller, list_models=list, deploy=lambda _, **given: keywords.update(given)
    )
    DeployForm(grid, nb.shell.user_ns, None, {}).prepare_rollout()(print)
    expected = OPTIONS | {"num_replicas": 2, "config": {"limit": "3"}}
    assert {name: keywords.get(name) for name in expected} == expected
