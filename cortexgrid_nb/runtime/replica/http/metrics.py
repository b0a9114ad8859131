"""How much a replica is used."""

from __future__ import annotations

import statistics
import time
from collections import deque

from starlette.types import Scope

from cortexgrid_nb.protocol.schemas import Usage

RATE_WINDOW_S = 10


class ReplicaMetrics:
    def __init__(self) -> None:
        self.request_count = self.error_count = self._token_count = self._completion_token_count = 0
        self.last_used: float | None = None
        self._latencies: deque[float] = deque(maxlen=200)
        self._counts: deque[tuple[float, int, int]] = deque([(time.monotonic(), 0, 0)])

    def record_request(self, started_at: float, scope: Scope) -> None:
        self.last_used = time.monotonic()
        self.request_count += 1
        self.error_count += "failed" in scope
        if "token_count" in scope:
            self._token_count += scope["token_count"]
            self._completion_token_count += scope.get("completion_token_count", 0)
        self._latencies.append(self.last_used - started_at)

    @property
    def idle_s(self) -> float | None:
        return None if self.last_used is None else time.monotonic() - self.last_used

    def sample_usage(self, peak_vram_mib: int | None) -> Usage:
        now = time.monotonic()
        self._counts.append((now, self.request_count, self._completion_token_count))
        while self._counts[1][0] < now - RATE_WINDOW_S:
            self._counts.popleft()
        window_start, count_before, tokens_before = self._counts[0]
        latencies = self._latencies.copy()  # the event loop appends from another thread
        latency_ms = round(statistics.median(latencies) * 1000, 1) if latencies else None
        rate = round((self.request_count - count_before) / max(now - window_start, 1), 1)
        token_rate = round((self._completion_token_count - tokens_before) / max(now - window_start, 1), 1)
        return Usage(
            self.request_count, self.error_count, rate, latency_ms, peak_vram_mib, self._token_count, token_rate
        )
