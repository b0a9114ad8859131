"""Which GPU nodes a local grid has: the machine's own GPUs, or simulated ones."""

from __future__ import annotations

import json
import os
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from cortexgrid_nb.errors import InvalidRequest
from cortexgrid_nb.gpu import driver
from cortexgrid_nb.gpu.cuda import CudaDriver
from cortexgrid_nb.gpu.driver import GPU
from cortexgrid_nb.placement.selectors import VRAM
from cortexgrid_nb.records import format_gib

Simulate = str | float | Sequence[str | float]
MAX_SIMULATED_NODES = 16


@dataclass(frozen=True)
class NodeSpec:
    """The aliases are the field names in `run.json`."""

    gpu_count: Annotated[int, Field(alias="cards")]
    gpu_memory_mib: Annotated[int, Field(alias="card_mib")]
    devices: tuple[str, ...] = ()
    """The GPUs' UUIDs. A simulated node has none."""

    def __str__(self) -> str:
        return (f"{self.gpu_count} x " if self.gpu_count > 1 else "") + format_gib(self.gpu_memory_mib)


def parse_simulated_nodes(simulate: Simulate) -> tuple[NodeSpec, ...]:
    """Parse `"12,24,2x80"` or `[12, 24, "2x80"]`, in GiB per GPU."""
    is_list = isinstance(simulate, Sequence) and not isinstance(simulate, str)
    text = ",".join(map(str, simulate)) if is_list else str(simulate)  # type: ignore[arg-type]
    nodes = []
    for part in filter(str.strip, text.split(",")):
        match = re.fullmatch(r"\s*(?:([1-9]\d?)\s*[x*\u00d7]\s*)?(\d+(?:\.\d+)?)\s*(?:gi?b?)?\s*", part, re.IGNORECASE)
        if not match or float(match[2]) < 1 / 1024:
            raise InvalidRequest(f"cannot simulate {part.strip()!r}; list nodes by GiB per GPU, as in 12,24,2x80")
        nodes.append(NodeSpec(int(match[1] or 1), round(float(match[2]) * 1024)))
    if len(nodes) > MAX_SIMULATED_NODES:
        raise InvalidRequest(f"at most {MAX_SIMULATED_NODES} nodes can be simulated, not {len(nodes)}")
    return tuple(nodes)


def list_visible_gpus() -> list[GPU]:
    import pynvml

    return driver.list_visible_gpus(CudaDriver(pynvml), os.environ.get("CUDA_VISIBLE_DEVICES"))


def detect_nodes() -> tuple[NodeSpec, ...]:
    """A node has GPUs of one size, so a machine with mixed GPUs becomes several nodes. Faulty GPUs are left out."""
    gpus = [gpu for gpu in list_visible_gpus() if not gpu.error]
    uuids_by_size = {
        size: [gpu.uuid for gpu in gpus if gpu.total_mib == size] for size in {gpu.total_mib for gpu in gpus}
    }
    return tuple(NodeSpec(len(uuids), size, tuple(uuids)) for size, uuids in sorted(uuids_by_size.items()))


def describe_nodes(nodes: Sequence[NodeSpec]) -> str:
    simulated = " (simulated)" if nodes and not nodes[0].devices else ""
    return ", ".join(map(str, nodes)) + simulated or "no GPU"


def format_node_arguments(nodes: Sequence[NodeSpec]) -> list[str]:
    """Return a line of `ray start` flags for each node."""
    lines = []
    for node in nodes:
        total = node.gpu_count * node.gpu_memory_mib
        flags = shlex.join(
            [f"--num-gpus={node.gpu_count}", f"--resources={json.dumps({VRAM: total})}", f"--labels={VRAM}={total}"]
        )
        comment = f"  # one `ray start` with CUDA_VISIBLE_DEVICES={','.join(node.devices)}" if len(nodes) > 1 else ""
        lines.append(flags + comment)
    return lines
