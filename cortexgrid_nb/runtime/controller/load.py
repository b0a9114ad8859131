"""How many replicas a model's load needs, from the time that its requests spend queued and in all. It is pure."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterable

from cortexgrid_nb.runtime.messages import RequestRow

SAMPLE_INTERVAL_S = 1.0
MIN_QUEUE_TIME_MS = 20
"""A shorter mean wait, such as that for a batch to fill, adds no replica."""
MIN_QUEUE_LENGTH = 0.5
TARGET_UTILIZATION = 0.7
SCALE_DOWN_DELAY_S = 30.0
"""A replica is stopped only if no sample within this time has needed it."""


class LoadTracker:
    def __init__(self) -> None:
        self.desired_count = 1
        self._sampled_at = 0.0
        self._request_count, self._latency_ms, self._queue_ms = 0, 0.0, 0.0
        self._needs: deque[tuple[float, int]] = deque()

    def add_requests(self, rows: Iterable[RequestRow], running_since: float) -> None:
        """A request that arrived before `running_since` waited for a resume, which more replicas would not shorten."""
        for arrived_at, *_, latency_ms, queue_ms in rows:
            if arrived_at >= running_since:
                self._request_count += 1
                self._latency_ms += latency_ms
                self._queue_ms += queue_ms

    def update_count(self, now: float, ready_count: int, in_flight: int, job_count: int) -> None:
        """By Little's law, the time that requests spend in a state each second is their mean number in it."""
        if (elapsed_ms := (now - self._sampled_at) * 1000) < SAMPLE_INTERVAL_S * 1000:
            return
        queue_length = min(self._queue_ms / elapsed_ms, max(in_flight, 1))
        need = min(math.ceil(max(self._latency_ms / elapsed_ms, in_flight) / TARGET_UTILIZATION), ready_count)
        if queue_length >= MIN_QUEUE_LENGTH and self._queue_ms >= MIN_QUEUE_TIME_MS * self._request_count:
            need = ready_count + math.ceil(queue_length)
        self._needs.append((now, max(need, job_count)))
        while self._needs[0][0] < now - SCALE_DOWN_DELAY_S:
            self._needs.popleft()
        self.desired_count = max(count for _, count in self._needs)
        self._sampled_at, self._request_count, self._latency_ms, self._queue_ms = now, 0, 0, 0
