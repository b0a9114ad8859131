"""Concurrent kernels and commands on one grid."""

import contextlib
import random

import pytest
from support import CellError, map_in_threads, wait_until

import cortexgrid_nb as cg

CELL = """
    %%cortexgrid_serve {line}
    class Model:
        def __init__(self):
            self.setup = {setup!r}
        def run(self):
            return [self.setup, {result!r}]
"""


@pytest.mark.slow
def test_eight_kernels_deploy_at_once(grid, kernels):
    all_kernels = map_in_threads(lambda _: kernels(), range(8))
    map_in_threads(lambda kernel: kernel.run("%load_ext cortexgrid_nb"), all_kernels)
    for round_index in range(3):
        cells = [CELL.format(line=f"lab/k{n}r{round_index} --vram-gb 2", setup=n, result=round_index) for n in range(8)]
        map_in_threads(lambda n, cells=cells: all_kernels[n].run(cells[n]), range(8))
    for n, round_index in [(n, round_index) for n in range(8) for round_index in range(3)]:
        assert grid.deployment(f"lab/k{n}r{round_index}").client.run() == [n, round_index]

    def deploy_update(n):
        try:
            return all_kernels[n].run(CELL.format(line="lab/k0r0 --vram-gb 2", setup=f"by {n}", result=f"by {n}"))
        except CellError as error:
            return error.args[0]

    outcomes = map_in_threads(deploy_update, range(3))
    setup, result = grid.deployment("lab/k0r0").client.run()
    assert setup == result
    assert "Serve   http" in outcomes[int(result[-1])]
    conflicts = [outcome for outcome in outcomes if "Serve   http" not in outcome]
    assert all("Conflict: this version of lab/k0r0/tester was replaced" in outcome for outcome in conflicts)


def test_superseded_deploy_raises_conflict(grid, nb, tmp_path):
    slow = nb.define_class(
        "import time\nclass A:\n    def __init__(self): time.sleep(600)\n    def run(self): return 1"
    )
    quick = nb.define_class("class B:\n    def run(self): return 2")

    def deploy_replacement():
        wait_until(lambda: "A.__init__" in grid.model_serving_status("race", "default", "tester").message)
        return grid.deploy(quick, "race")

    def deploy_slow_version():
        with pytest.raises(cg.Conflict, match="replaced by version 2, from tester"):
            grid.deploy(slow, "race")

    assert map_in_threads(lambda deploy: deploy(), [deploy_replacement, deploy_slow_version])[0].client.run() == 2


def test_mixed_commands_end_in_the_last_requested_state(grid, nb):
    cls = nb.define_class("class Model:\n    def run(self):\n        return 1")

    def run_random_commands(number):
        rng, name, replicas = random.Random(number), f"mixed/m{number}", 1
        handle, deployed_count = grid.deploy(cls, name, vram_gb=2, wait=False), 1
        for action in ["deploy", *rng.choices(["deploy", "undeploy", "scale"], k=8)]:
            count = rng.randint(1, 2)
            if action == "deploy":
                grid.deploy(cls, name, vram_gb=2, num_replicas=count, wait=False)
                if count != deployed_count:  # an unchanged count keeps a later `scale`
                    replicas = deployed_count = count
            elif action == "undeploy":
                handle.undeploy()
                replicas = deployed_count = 0
            else:
                with contextlib.suppress(cg.NotFound):
                    handle.scale(count)
                    replicas = count
        return handle, replicas

    final_states = map_in_threads(run_random_commands, range(5, 11))
    assert {replicas for _, replicas in final_states} == {0, 1, 2}
    for handle, replicas in final_states:
        wait_until(lambda h=handle: (view := h.get_view()) is None or view.settled)
        wait_until(
            lambda h=handle, n=replicas: [p.state for p in h.placements()] == ["RUNNING"] * n, what=handle.status
        )
        assert handle.client.run() == 1 if replicas else handle.phase == "not_deployed"


def test_replacing_another_users_model_needs_force(grid, nb, monkeypatch):
    nb.run(CELL.format(line="team/shared/main", setup=1, result=1))
    monkeypatch.setenv("JUPYTERHUB_USER", "Zoë O'Neil")
    with pytest.raises(cg.Conflict, match=r"deployed by tester.*--force"):
        nb.run(CELL.format(line="team/shared/main", setup=1, result=2))
    assert len(grid.model_versions("team", "shared", "main")) == 1
    nb.run(CELL.format(line="team/shared/main --force", setup=1, result=2))
    nb.run(CELL.format(line="team/shared", setup=1, result=3))
    assert [status.run_name for status in grid.list_deployed_models()] == ["Zoe-O-Neil", "main"]
    assert grid.deployment("team/shared/main").client.run() == [1, 2]
