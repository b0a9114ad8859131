"""The manual against the code."""

import dataclasses
import inspect
import re
from pathlib import Path

import pytest

import cortexgrid_nb as cg
from cortexgrid_nb.cli.main import create_parser
from cortexgrid_nb.notebook.options import OPTIONS

ROOT = Path(__file__).parents[2]
PAGES = [*ROOT.glob("*.md"), *sorted(ROOT.glob("docs/*.md"))]


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


def list_first_column(page):
    return re.findall(r"^\| `([^`]+)` \|", (ROOT / "docs" / page).read_text(), re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_doc_examples_run(page, grid, nb):
    for example in examples(page):
        nb.run(example)


def test_option_and_command_tables_match_code():
    documented = [entry for entry in list_first_column("magic.md") if entry.startswith("--")]
    assert documented == [f"{flag} {option.metavar}".strip() for flag, option in OPTIONS.items()]
    commands = re.findall(r"^    ([a-z-]+)", create_parser("cortexgrid-nb").format_help(), re.MULTILINE)
    table = (ROOT / "docs" / "operations.md").read_text().partition("| exit code")[0]
    assert {entry.split()[1] for entry in list_first_column("operations.md")} < set(commands)
    assert [name for name in commands if not re.search(f"`(cortexgrid-nb )?{name}[` ]", table)] == []


def test_api_tables_match_code():
    entries, text = list_first_column("api.md"), (ROOT / "docs" / "api.md").read_text()
    calls = dict(entry[:-1].split("(") for entry in entries if "(" in entry)
    for name, parameters in calls.items():
        signature = inspect.signature(getattr(cg.Grid, name, None) or getattr(cg.Deployment, name))
        assert re.findall(r"\w+", parameters) == list(signature.parameters)[1:]
    assert {name for name in cg.__all__ if hasattr(cg.Grid, name)} <= calls.keys()
    assert {*cg.RegistryPhase, *cg.ServingPhase} <= set(entries)
    for record in (cg.ModelRequirements, cg.SavedModel, cg.ServingStatus, cg.ReplicaPlacement):
        fields = ", ".join(f"`{field.name}`" for field in dataclasses.fields(record) if field.repr)
        assert f"| `{record.__name__}` | {fields} |" in text


def test_links_lead_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            assert (target := page.parent / path if path else page).exists(), (page, path)
            if anchor:
                assert re.search(
                    f"^#+ {anchor.replace('-', '[ -]')}$", target.read_text(), re.IGNORECASE | re.MULTILINE
                )
