"""The grid's metrics in Prometheus's text format."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from cortexgrid_nb.records import MIB
from cortexgrid_nb.runtime.access import authorize_caller, create_model_access, is_same_key
from cortexgrid_nb.runtime.controller.controller import Controller
from cortexgrid_nb.runtime.controller.history import BUCKET_BOUNDS_MS, Histogram
from cortexgrid_nb.runtime.controller.state import DeploymentState
from cortexgrid_nb.store.keys import hash_key

GPU_LABELS = ["node", "node_id", "gpu"]
"""Two nodes on one host have one name."""
SWAP_DIRECTIONS = {"in": ("started", "resumed"), "out": ("paused",)}


def render_metrics(controller: Controller, key: bytes) -> bytes | None:
    """Return the metrics of the GPUs, and of the models that `key` may call. Return None if `key` is not valid."""
    named_keys = controller.scheduler.named_keys.values()
    is_credential = is_same_key(key, controller.credential)
    states = [
        state
        for state in controller.states.values()
        if is_credential or authorize_caller(key, create_model_access(state.record, named_keys), is_public=False)
    ]
    if not (states or is_credential or hash_key(key) in {k.digest for k in named_keys if not k.has_expired}):
        return None
    return generate_latest(_Collector(controller, states))


@dataclass(frozen=True)
class _Collector:
    controller: Controller
    states: list[DeploymentState]

    def collect(self) -> Iterator[Metric]:
        yield from self._collect_model_metrics()
        used = GaugeMetricFamily("cortexgrid_gpu_memory_used_bytes", "Memory in use on a GPU.", labels=GPU_LABELS)
        total = GaugeMetricFamily("cortexgrid_gpu_memory_total_bytes", "The size of a GPU.", labels=GPU_LABELS)
        nodes = self.controller.nodes
        for node in nodes.nodes.values():
            for index in range(node.gpu_count):
                total.add_metric([node.name, node.id[:8], str(index)], node.gpu_memory_mib * MIB)
            for index, gpu in enumerate(nodes.reports[node.id].gpus if node.id in nodes.reports else ()):
                used.add_metric([node.name, node.id[:8], str(index)], gpu.used_mib * MIB)
        yield from (used, total)

    def _collect_model_metrics(self) -> Iterator[Metric]:
        model = ["model"]
        requests = CounterMetricFamily("cortexgrid_requests", "Requests.", labels=[*model, "caller", "status_code"])
        latency = HistogramMetricFamily("cortexgrid_request_latency_seconds", "Arrival to last byte.", labels=model)
        queue_time = HistogramMetricFamily("cortexgrid_request_queue_seconds", "Wait before the call.", labels=model)
        swaps = CounterMetricFamily("cortexgrid_swaps", "Starts and resumes; pauses.", labels=[*model, "direction"])
        memory = GaugeMetricFamily("cortexgrid_model_gpu_memory_bytes", "Held by its replicas.", labels=model)
        for state in self.states:
            name, counters = state.name, self.controller.events.history.counters[state.name]
            for (caller, status_code), count in counters.requests.items():
                requests.add_metric([name, caller, str(status_code)], count)
            latency.add_metric([name], _list_buckets(counters.latency), counters.latency.sum_ms / 1000)
            queue_time.add_metric([name], _list_buckets(counters.queue_time), counters.queue_time.sum_ms / 1000)
            for direction, kinds in SWAP_DIRECTIONS.items():
                swaps.add_metric([name, direction], sum(counters.events[kind] for kind in kinds))
            sizes_mib = [
                r.status.vram_mib * len(r.assignment.gpu_ids) for r in state.replicas if r.holds_gpu and r.assignment
            ]
            memory.add_metric([name], sum(sizes_mib) * MIB)
        yield from (requests, latency, queue_time, swaps, memory)


def _list_buckets(histogram: Histogram) -> list[tuple[str, float]]:
    bounds = [*(str(bound_ms / 1000) for bound_ms in BUCKET_BOUNDS_MS), "+Inf"]
    return list(zip(bounds, itertools.accumulate(histogram.counts), strict=True))
