"""Times this product beside its peers, and prints the tables of docs/performance.md.

    python tests/benchmarks/run.py [PART ...]

It needs wrk, minio and llama-server on PATH, and the extras `test`, `torch` and `benchmark`.
"""

import compileall
import contextlib
import functools
import os
import statistics
import sys
import tempfile
import traceback
from collections import defaultdict
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", AWS_EC2_METADATA_DISABLED="true")

import calling
import features
import local_grid
import planning
import servers
import serving
import sharing
import storage

ROOT = Path(__file__).parents[2]
SIDES = {
    "plain": serving.measure_plain_serve,
    "local": serving.measure_local_grid,
    "haproxy": serving.measure_haproxy_serve,
    **{name.split()[0].lower(): functools.partial(servers.measure_peer, name) for name in servers.SCRIPTS},
    "head": serving.measure_head,
    "existing": serving.measure_existing_ray,
}
OTHER_PARTS = {
    "alone": local_grid.measure_other_waits,
    "scale": local_grid.measure_scale,
    "features": features.measure_features,
    "calling": calling.measure_calls,
    "sharing": sharing.measure_sharing,
    "storage": storage.measure_transfers,
    "planner": planning.measure_plans,
}
DEFAULT_ORDER = [*SIDES, "fastapi", "haproxy", "local", "plain", *OTHER_PARTS]
"""A machine's speed drifts, so the local grid and its strongest peers run again in reverse order."""


def format_figure(description, values):
    scale, unit = (1, "") if "a second" in description or description[0] == "%" else (1000, " ms")
    low, middle, high = (float(f"{x * scale:.3g}") for x in (min(values), statistics.median(values), max(values)))
    return f"{middle:,g}{unit} ({low:,g} to {high:,g})" if len(values) > 1 else f"{middle:,g}{unit}"


def print_table(rows):
    sides = list(dict.fromkeys(side for row in rows.values() for side in row))
    print(f"\n| | {' | '.join(sides)} |\n|{'---|' * (len(sides) + 1)}")
    for description, row in rows.items():
        cells = []
        for side in sides:
            cells.append(format_figure(description, row[side]) if side in row else "")
            if side != sides[0] and {side, sides[0]} <= row.keys():
                first, this = statistics.median(row[sides[0]]), statistics.median(row[side])
                numerator, denominator = (this, first) if "a second" in description else (first, this)
                cells[-1] += f", **{numerator / denominator:.1f}x**" if denominator else ""
        print(f"| {description} | {' | '.join(cells)} |")


def run_parts(parts, sources=(ROOT,)):
    """Return whether every part succeeded. The others' figures are printed either way."""
    for source in sources:  # as an install does; PYTHONDONTWRITEBYTECODE would make every process compile it again
        compileall.compile_dir(source / "cortexgrid_nb", quiet=1)
    tables, has_succeeded = defaultdict(lambda: defaultdict(lambda: defaultdict(list))), True
    for part in parts:
        with tempfile.TemporaryDirectory() as directory, contextlib.redirect_stdout(sys.stderr):
            try:
                for table, side, description, values in part(Path(directory)):
                    print(f"{side}: {description}: {format_figure(description, values)}", flush=True)
                    tables[table][description][side] += values
            except Exception:
                traceback.print_exc()
                has_succeeded = False
    for rows in tables.values():
        print_table(rows)
    return has_succeeded


if __name__ == "__main__":
    sys.exit(0 if run_parts([(SIDES | OTHER_PARTS)[name] for name in sys.argv[1:] or DEFAULT_ORDER]) else 1)
