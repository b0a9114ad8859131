"""Turns snapshots and manifests into the rows and bars that templates and plain text both show."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from cortexgrid_nb.bundle.manifest import Manifest, format_unit_key
from cortexgrid_nb.placement.fit import get_reserved_mib
from cortexgrid_nb.placement.snapshot import Allocation, Node, ResourceAssignment, Snapshot
from cortexgrid_nb.protocol.schemas import GridView, ModelView, Usage
from cortexgrid_nb.records import (
    ServingPhase,
    format_duration,
    format_gib,
    format_size,
    get_current_user,
    redact_credentials,
)

FIRST_HUE, GOLDEN_ANGLE = 211, 137.5
PLOT_WIDTH, PLOT_HEIGHT = 100, 30
MIN_TIMELINE_S, MAX_TIMELINE_S = 120, 3600
MAX_TIMELINE_GPUS = 12
MAX_JOB_ROWS = 8
HEADROOM = 1.1
ANSI_ESCAPE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)|[@-_])")
BIND_WARNING = re.compile(r"(add_port|chttp2_server)\.cc:\d+\]|-- Failed to start \w+ server on port \d+")

type Lane = list[tuple[str, int, float, float]]
"""Model name, hue, left edge in percent and width in percent of each interval."""


def shorten_name(model: str) -> str:
    return model.removesuffix(f"/{get_current_user()}")


def shorten_names(text: str) -> str:
    """Shorten each of this user's model names in a message."""
    return re.sub(rf"([\w.-]+/[\w.-]+)/{re.escape(get_current_user())}(?![\w-]|\.\w)", r"\1", text)


def clean_logs(text: str) -> str:
    """Remove terminal escape codes, and the warnings of Ray's search for a free port."""
    return "\n".join(line for line in ANSI_ESCAPE.sub("", text).split("\n") if not BIND_WARNING.search(line))


_hues: dict[str, int] = {}


def get_hue(model: str) -> int:
    """Each new name is a golden angle from the last, so the names of one grid stay far apart."""
    return _hues.setdefault(model, round(FIRST_HUE + GOLDEN_ANGLE * len(_hues)) % 360)


@dataclass(frozen=True)
class Block:
    """Part of a GPU."""

    name: str
    mib: int
    kind: Literal["model", "new", "terminating", "external"]
    hue: int = 0


@dataclass
class GPUFigure:
    name: str
    size_mib: int
    used_mib: int | None
    is_drained: bool = False
    blocks: list[Block] = field(default_factory=list)

    @property
    def reserved_mib(self) -> int:
        return min(sum(block.mib for block in self.blocks), self.size_mib)


@dataclass(frozen=True)
class TierFigure:
    gpu_memory_mib: int
    simulated: bool
    gpus: list[GPUFigure]

    @property
    def free_mib(self) -> int:
        return sum(gpu.size_mib - gpu.reserved_mib for gpu in self.gpus if not gpu.is_drained)


def format_gpu_name(node: Node, gpu_id: int) -> str:
    return f"{node.name} #{gpu_id}" if node.gpu_count > 1 else node.name


def create_tiers(
    snapshot: Snapshot,
    used_mib: Mapping[str, Mapping[int, int]] | None = None,
    new: Sequence[ResourceAssignment] = (),
    without: Sequence[str] = (),
) -> list[TierFigure]:
    """With `new`, return the grid as it would be with those assignments, and without the models `without`."""
    nodes = {node.id: node for node in snapshot.nodes}
    gpus = {
        (node.id, gpu_id): GPUFigure(
            format_gpu_name(node, gpu_id),
            node.gpu_memory_mib,
            (used_mib or {}).get(node.id, {}).get(gpu_id) or None,
            node.is_drained,
        )
        for node in snapshot.nodes
        for gpu_id in range(node.gpu_count)
    }
    remaining = [a for a in snapshot.allocations if a.model not in without and not (new and a.terminating)]
    for allocation in (*remaining, *map(Allocation, new)):
        assignment, model = allocation.assignment, allocation.model
        mib = get_reserved_mib(assignment, nodes[assignment.node])
        if model:
            block = Block(
                shorten_name(model), mib, "terminating" if allocation.terminating else "model", get_hue(model)
            )
        else:
            block = Block(allocation.holder, mib, "external") if allocation.holder else Block("new", mib, "new")
        for gpu_id in assignment.gpu_ids:
            gpus[assignment.node, gpu_id].blocks.append(block)
    by_size: dict[int, list[GPUFigure]] = defaultdict(list)
    for gpu in gpus.values():
        by_size[gpu.size_mib].append(gpu)
    simulated_sizes = {node.gpu_memory_mib for node in snapshot.nodes if node.simulated}
    return [TierFigure(size, size in simulated_sizes, by_size[size]) for size in sorted(by_size)]


def create_timeline(view: GridView) -> tuple[float, list[tuple[str, list[Lane]]]]:
    """Return its length in seconds, and the lanes of the GPUs that changed last."""
    now = view.now // 5 * 5 + 5  # so that it is redrawn every few seconds, not on every change
    nodes = {node.id: node for node in view.snapshot.nodes}
    intervals = [i for i in view.intervals if i.assignment.gpu_ids and i.assignment.node in nodes]
    intervals = [interval for interval in intervals if (interval.end or now) > now - MAX_TIMELINE_S]
    length_s = min(max([now - interval.start for interval in intervals] + [MIN_TIMELINE_S]), MAX_TIMELINE_S)
    lanes: dict[str, list[Lane]] = defaultdict(list)
    changed_at: dict[str, float] = {}
    for interval in sorted(intervals, key=lambda interval: interval.start):
        left, right = (max(100 * (1 - (now - time) / length_s), 0) for time in (interval.start, interval.end or now))
        for gpu in (format_gpu_name(nodes[interval.assignment.node], gpu_id) for gpu_id in interval.assignment.gpu_ids):
            lane = next((lane for lane in lanes[gpu] if lane[-1][2] + lane[-1][3] <= left + 0.2), None)
            if lane is None:
                lanes[gpu].append(lane := [])
            lane.append((shorten_name(interval.model), get_hue(interval.model), round(left, 1), round(right - left, 1)))
            changed_at[gpu] = max(changed_at.get(gpu, 0), interval.end or interval.start)
    recent = sorted(changed_at, key=lambda gpu: -changed_at[gpu])[:MAX_TIMELINE_GPUS]
    return length_s, [(gpu, lanes[gpu]) for gpu in sorted(recent)]


class UsageSample(NamedTuple):
    time: float
    usage: Usage
    vram_mib: int


class Plot(NamedTuple):
    title: str
    latest: str
    maximum: str
    points: str
    """For an SVG polyline."""


def create_plots(samples: Sequence[UsageSample]) -> list[Plot]:
    """Return no plot for a quantity that has been zero throughout."""
    series = {
        ("requests a second", "{:g}"): [sample.usage.per_second for sample in samples],
        ("tokens a second", "{:g}"): [sample.usage.tokens_per_second for sample in samples],
        ("median latency", "{:g} ms"): [sample.usage.latency_ms or 0 for sample in samples],
        ("GPU memory", "{:.1f} GiB"): [sample.vram_mib / 1024 for sample in samples],
    }
    plots = []
    for (title, template), values in series.items():
        if len(values) > 1 and (maximum := max(values)):
            start, span = samples[0].time, samples[-1].time - samples[0].time
            points = " ".join(
                f"{PLOT_WIDTH * (sample.time - start) / span:.1f},{PLOT_HEIGHT * (1 - value / maximum):.1f}"
                for sample, value in zip(samples, values, strict=True)
            )
            plots.append(
                Plot(
                    title, template.format(values[-1]), f"{template.format(maximum)} in {format_duration(span)}", points
                )
            )
    return plots


def list_bundle_contents(manifest: Manifest) -> list[tuple[str, str, str]]:
    """Return the name, kind and size of each part. Never a value."""
    units = manifest.units.items()
    class_size = sum(unit.size for _, unit in units if unit.kind in ("class", "member"))
    rows = [(manifest.class_name, "served class", class_size)]
    rows += [(format_unit_key(key), unit.type_name, unit.size) for key, unit in units if unit.kind == "name"]
    rows += [(format_unit_key(key), "module variable", unit.size) for key, unit in units if unit.kind == "state"]
    rows += [(file.path, "local file", file.size) for file in manifest.modules.files]
    sized = [(name, kind, format_size(size)) for name, kind, size in sorted(rows, key=lambda row: -row[2])]
    return sized + [
        (redact_credentials(requirement.spec), "package", "this version" if requirement.strict else "or compatible")
        for requirement in manifest.requirements
    ]


def format_sizing_hint(model: ModelView, gpu_sizes: Sequence[int]) -> str:
    release, peak_mib = model.release, model.usage.peak_vram_mib
    if not (peak_mib and release and release.requirements.vram_gb):
        return ""
    if release.auto_vram:
        return f"peak GPU memory {peak_mib / 1024:.1f} GiB; the reservation follows it"
    reserved_mib = release.requirements.vram_gb * 1024
    summary = f"reserved {format_gib(reserved_mib)}, peak {peak_mib / 1024:.1f}"
    if peak_mib > reserved_mib:
        return f"{summary}: raise --vram-gb, or it may run out of memory when a neighbour arrives"
    smaller = [size for size in gpu_sizes if peak_mib * HEADROOM <= size < reserved_mib]
    return f"{summary}: a {format_gib(smaller[0])} GPU would do" if smaller else summary


def find_failed_version(model: ModelView) -> int | None:
    """Return the version whose start failed last, unless it serves with other settings."""
    is_serving = model.release and model.phase is not ServingPhase.FAILED
    if model.failure and not (is_serving and model.release and model.release.version == model.failure.release.version):
        return model.failure.release.version
    return None
