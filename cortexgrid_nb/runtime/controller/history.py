"""Passes requests, log lines and events to the stored history, and counts them for Prometheus."""

from __future__ import annotations

import bisect
import contextlib
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import astuple, dataclass, field

from cortexgrid_nb.errors import CortexGridError
from cortexgrid_nb.protocol.schemas import Event
from cortexgrid_nb.records import ModelRef
from cortexgrid_nb.runtime.messages import LogRow, RequestRow
from cortexgrid_nb.store.history import EVENTS, USAGE, HistoryReader, HistoryWriter, get_log_stream, get_request_stream
from cortexgrid_nb.store.store import Store

BUCKET_BOUNDS_MS = (1, 2.5, 5, 10, 25, 50, 100, 250, 500, 1000, 2500, 5000, 10_000, 30_000, 60_000, 300_000)


@dataclass
class Histogram:
    counts: list[int] = field(default_factory=lambda: [0] * (len(BUCKET_BOUNDS_MS) + 1))
    sum_ms: float = 0

    def add_values(self, values_ms: Iterable[float]) -> None:
        for value_ms in values_ms:
            self.counts[bisect.bisect_left(BUCKET_BOUNDS_MS, value_ms)] += 1
            self.sum_ms += value_ms


@dataclass
class ModelCounters:
    """Since the controller started."""

    requests: Counter[tuple[str, int]] = field(default_factory=Counter)
    """By caller and status code."""
    latency: Histogram = field(default_factory=Histogram)
    queue_time: Histogram = field(default_factory=Histogram)
    events: Counter[str] = field(default_factory=Counter)


class HistoryRecorder:
    def __init__(self) -> None:
        self.writer = HistoryWriter()
        self.counters: defaultdict[str, ModelCounters] = defaultdict(ModelCounters)
        self._store: Store | None = None
        self._usage: defaultdict[tuple[str, str], list[float]] = defaultdict(lambda: [0, 0, 0])
        """By model and owner: GiB seconds of GPU memory, requests and tokens that are not in a row yet."""

    def record_requests(self, ref: ModelRef, rows: Sequence[RequestRow]) -> None:
        if rows:
            self.writer.append_rows(get_request_stream(ref), rows)
            _, callers, _, _, status_codes, latencies_ms, queue_times_ms = zip(*rows, strict=True)
            counters = self.counters[str(ref)]
            counters.requests.update(zip(callers, status_codes, strict=True))
            counters.latency.add_values(latencies_ms)
            counters.queue_time.add_values(queue_times_ms)

    def add_usage(self, model: str, owner: str, gib_s: float = 0, request_count: int = 0, token_count: int = 0) -> None:
        if gib_s or request_count or token_count:
            amounts = self._usage[model, owner]
            amounts[:] = amounts[0] + gib_s, amounts[1] + request_count, amounts[2] + token_count

    def write_usage_rows(self, now: float) -> None:
        self.writer.append_rows(
            USAGE, [(now, *key, round(gib_s, 3), *rest) for key, (gib_s, *rest) in self._usage.items()]
        )
        self._usage.clear()

    def record_logs(self, ref: ModelRef, rows: Sequence[LogRow]) -> None:
        self.writer.append_rows(get_log_stream(ref), rows)

    def record_event(self, event: Event) -> None:
        self.writer.append_rows(EVENTS, [astuple(event)])
        self.counters[event.model].events[event.kind] += 1

    def start_saving(self, store: Store, event_count: int, restore_events: Callable[[list[Event]], None]) -> None:
        """In a thread: pass the last `event_count` stored events to `restore_events`, then flush periodically."""

        def run() -> None:
            with contextlib.suppress(CortexGridError):
                restore_events([Event(*row) for row in HistoryReader(store, EVENTS, {}).read_last(event_count)])
            self._store = store
            self.writer.flush_forever(store)

        threading.Thread(target=run, name="history", daemon=True).start()

    def flush(self) -> None:
        if self._store:
            self.writer.flush(self._store)
