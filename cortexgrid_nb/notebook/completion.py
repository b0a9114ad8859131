"""Tab completion for the magics' options and for model names."""

import contextlib
import re
from typing import Any

from IPython.core.completer import SimpleCompletion, context_matcher

from cortexgrid_nb.errors import CortexGridError
from cortexgrid_nb.notebook.options import MAGIC, OPTIONS
from cortexgrid_nb.records import get_current_user


@context_matcher()  # type: ignore[untyped-decorator, unused-ignore]
def complete_magic(context: Any) -> Any:
    line = context.text_until_cursor
    word = re.split(r"""[\s"']""", line)[-1]
    previous_words = line[: len(line) - len(word)].split()
    candidates: list[str] = []
    if previous_words[:1] == [MAGIC]:
        candidates = list(OPTIONS) if word.startswith("-") else _list_model_names() if len(previous_words) == 1 else []
    elif previous_words == ["%cortexgrid"]:
        from cortexgrid_nb.cli.main import COMMANDS

        candidates = list(COMMANDS)
    elif re.search(r"""\.deployment\(\s*["'][\w./-]*$""", line):
        candidates = _list_model_names()
    completions = [SimpleCompletion(text, type="param") for text in candidates if text.startswith(word)]
    return {"completions": completions, "matched_fragment": word, "suppress": bool(completions)}


def _list_model_names() -> list[str]:
    """From the grid in use; pressing Tab must not start one."""
    from cortexgrid_nb.client.connection import find_last_grid

    with contextlib.suppress(CortexGridError):
        grid = find_last_grid()
        deployed = grid.controller.list_phases() if grid else ()
        return sorted(name.removesuffix(f"/{get_current_user()}") for name in deployed)
    return []
