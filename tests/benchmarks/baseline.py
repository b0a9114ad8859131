"""Times this source beside an earlier revision, and prints that table of docs/performance.md.

    python tests/benchmarks/baseline.py REVISION [PART ...]

Both run at once and take turns, row by row, so that a loss is not confused with the machine's drift.
"""

import functools
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import run  # first, since it sets the import path


def measure_plans(_directory):
    """The planner has no public interface, so each revision builds the same random grids with its own names."""
    for _ in range(5):
        command = [sys.executable, Path(os.environ["PYTHONPATH"], "tests/benchmarks/run.py"), "planner"]
        table = subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL)
        for description, median_ms in re.findall(r"\| (one plan.*?) \| ([\d.]+) ms", table):
            yield "", "", description, [float(median_ms) / 1000]


def alternate_sources(measure, sources, directory):
    generators = {}
    for index, title in enumerate(sources):
        (own_directory := directory / str(index)).mkdir()
        generators[title] = (row for row in measure(own_directory) if row[0] != "peers")
    try:
        while generators:
            for title in list(generators):
                with mock.patch.dict(os.environ, PYTHONPATH=str(sources[title])):
                    row = next(generators[title], None)
                if row:
                    yield "baseline", title, *row[2:]
                else:
                    del generators[title]
    finally:
        for generator in generators.values():
            generator.close()


def compare_revision(revision, source, names):
    subprocess.run(
        ["tar", "x", "-C", source],
        input=subprocess.check_output(["git", "archive", revision], cwd=run.ROOT),
        check=True,
    )
    sources = {revision: source, "this source": run.ROOT}
    measures = {name: run.SIDES[name] for name in ("local", "existing")}
    measures |= {"alone": run.OTHER_PARTS["alone"], "planner": measure_plans}
    parts = {name: functools.partial(alternate_sources, measure, sources) for name, measure in measures.items()}
    parts["storage"] = functools.partial(run.OTHER_PARTS["storage"], sources=sources)
    return run.run_parts(
        [parts[name] for name in names or ["local", "local", "alone", "planner", "storage"]], sources.values()
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        sys.exit(0 if compare_revision(sys.argv[1], Path(directory), sys.argv[2:]) else 1)
