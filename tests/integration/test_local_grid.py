"""Starting and stopping the local grid, and the command line."""

import subprocess
import sys
from pathlib import Path

import pytest
import requests
from support import map_in_threads
from support.releases import deploy_with_release

import cortexgrid_nb as cg
from cortexgrid_nb.cli.main import main
from cortexgrid_nb.gpu.driver import GPU
from cortexgrid_nb.local import control, layout

PROGRAMS = Path(__file__).parents[1] / "programs"


@pytest.mark.slow
def test_two_starters_share_one_grid_and_down_ends_only_that(own_home, grid, monkeypatch, capsys):
    monkeypatch.setenv("CORTEXGRID_HOME", str(own_home.path))
    command = [sys.executable, "-c", "import cortexgrid_nb as cg; print(cg.connect(simulate=[8]).serve_url)"]
    outputs = map_in_threads(lambda _: subprocess.check_output(command, text=True), range(2))
    assert sum("cortexgrid-nb down" in output for output in outputs) == 1
    assert {output.split()[-1] for output in outputs} == {own_home.read().serve_url} != {grid.serve_url}
    with pytest.raises(cg.Conflict, match=r"running with 8 GiB \(simulated\), not 12 GiB"):
        cg.connect(simulate=[12])
    monkeypatch.setattr("cortexgrid_nb.client.connection._last_grid", None)
    assert [main([name]) for name in ("status", "doctor", "gc", "down", "status")] == [0, 0, 0, 0, 1]
    assert "sim-1, 8 GiB, simulated: free" in capsys.readouterr().out
    assert control.find_processes(own_home.read()) == []
    assert grid.vram_tiers() == [12 * 1024, 24 * 1024]


def test_program_in_the_style_of_cortexgrid_runs(grid, tmp_path):
    printed = subprocess.check_output([sys.executable, PROGRAMS / "train.py"], text=True, cwd=tmp_path)
    assert printed.splitlines()[-2:] == ["{'label': 'high'} running 24576", "not_deployed None"]


@pytest.mark.parametrize("text", ["12,24,2x80", [12, 24.0, "2x80"], " 12GB, 24 GiB, 2 X 80,"])
def test_simulated_node_list_formats(text):
    assert [(node.gpu_count, node.gpu_memory_mib // 1024) for node in layout.parse_simulated_nodes(text)] == [
        (1, 12),
        (1, 24),
        (2, 80),
    ]


@pytest.mark.parametrize("text", ["a100", "0", "-4", "0x12", "12;24"])
def test_invalid_node_list_starts_nothing(text, capsys, tmp_path):
    assert main(["up", f"--simulate={text}"]) == 1
    assert "as in 12,24,2x80" in capsys.readouterr().err
    assert not (tmp_path / "home").exists()


def test_node_args_gives_each_gpu_size_a_node(monkeypatch, capsys):
    gpus = [GPU(uuid=f"GPU-{n}", name="GPU", total_mib=mib, used_mib=0) for n, mib in enumerate([24576, 12288, 24576])]
    monkeypatch.setattr(layout, "list_visible_gpus", lambda: gpus)
    assert main(["node-args"]) == 0
    assert capsys.readouterr().out.splitlines()[1] == (
        """--num-gpus=2 '--resources={"vram_mib": 49152}' --labels=vram_mib=49152"""
        "  # one `ray start` with CUDA_VISIBLE_DEVICES=GPU-0,GPU-2"
    )


@pytest.mark.slow
def test_running_grid_of_the_previous_release_upgrades_with_its_urls_and_keys(own_home, tmp_path):
    url, headers = deploy_with_release("49953dc", tmp_path, "simulate='24'")
    assert cg.connect().deployment("upgraded").url == url
    assert requests.post(f"{url}/run", headers=headers, timeout=60).json() == 7
