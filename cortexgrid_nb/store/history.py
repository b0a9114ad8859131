"""Requests, log lines and events in the store. Each stream is a bounded series of segments.

A segment is a concatenation of gzip members, each with one JSON array of rows on one line, so that appending to it
compresses only the new rows. A row starts with its Unix time. Keys sort in the order of writing.
"""

from __future__ import annotations

import contextlib
import gzip
import io
import json
import logging
import threading
import time
import zlib
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from cortexgrid_nb.errors import CortexGridError, NotFound
from cortexgrid_nb.records import MIB, ModelRef
from cortexgrid_nb.store.store import Store, map_in_parallel

HISTORY = "history/"
EVENTS = f"{HISTORY}events/"
USAGE = f"{HISTORY}usage/"
FLUSH_INTERVAL_S = 2.0
SEGMENT_BYTES = 128 * 1024
MAX_STREAM_BYTES = {"requests": 32 * MIB, "logs": 8 * MIB, "events": 4 * MIB, "usage": 32 * MIB}
MAX_SEGMENT_COUNT = 512
MAX_UNSAVED_SEGMENTS = 8
"""For each stream, while the store cannot be written. Beyond it, the oldest rows are dropped."""
MAX_PENDING_ROWS = 200_000
MAX_REPORT_DELAY_S = 60
"""How far a row's time can be after the start of the next segment, given the differences between nodes' clocks."""
RETENTION_S = 30 * 86400

type Row = Sequence[Any]

logger = logging.getLogger(__name__)


def get_request_stream(ref: ModelRef) -> str:
    return f"{HISTORY}requests/{ref.app_name}/"


def get_log_stream(ref: ModelRef) -> str:
    return f"{HISTORY}logs/{ref.app_name}/"


@dataclass
class _StreamBuffer:
    pending_rows: deque[Row] = field(default_factory=lambda: deque(maxlen=MAX_PENDING_ROWS))
    open_key: str = ""
    open_segment: bytes = b""
    unsaved_segments: dict[str, bytes] = field(default_factory=dict)
    needs_trim: bool = False


class HistoryWriter:
    """`append_rows` never blocks or fails. The other methods may run on any thread."""

    def __init__(self) -> None:
        self._buffers: dict[str, _StreamBuffer] = {}
        self._encode_lock, self._flush_lock = threading.Lock(), threading.Lock()
        self._has_failed = False

    def append_rows(self, stream: str, rows: Sequence[Row]) -> None:
        if rows:
            if stream not in self._buffers:
                self._buffers[stream] = _StreamBuffer()
            self._buffers[stream].pending_rows.extend(rows)

    def get_unsaved_segments(self, stream: str) -> dict[str, bytes]:
        """Return the segments that are newer than their copies in the store, or else the newest one."""
        if (buffer := self._buffers.get(stream)) is None:
            return {}
        segments = self._encode_pending_rows(stream, buffer)
        with self._encode_lock:  # so that there are recent rows to show while the store is down
            return segments or ({buffer.open_key: buffer.open_segment} if buffer.open_key else {})

    def flush(self, store: Store) -> None:
        """Write what is unsaved. After a failure, the next call tries again."""
        with self._flush_lock:
            errors = []
            for stream, buffer in list(self._buffers.items()):
                try:
                    self._flush_stream(store, stream, buffer)
                except CortexGridError as error:
                    errors.append(error)
            if errors and not self._has_failed:
                logger.warning("cannot save the history: %s", errors[0])
            self._has_failed = bool(errors)

    def flush_forever(self, store: Store) -> None:
        while True:
            time.sleep(FLUSH_INTERVAL_S)
            self.flush(store)

    def _flush_stream(self, store: Store, stream: str, buffer: _StreamBuffer) -> None:
        for key, segment in self._encode_pending_rows(stream, buffer).items():
            store.backend.write(key, io.BytesIO(segment), len(segment))
            with self._encode_lock:
                if buffer.unsaved_segments.get(key) is segment:
                    del buffer.unsaved_segments[key]
        if buffer.needs_trim:
            _trim_stream(store, stream)
            buffer.needs_trim = False

    def _encode_pending_rows(self, stream: str, buffer: _StreamBuffer) -> dict[str, bytes]:
        with self._encode_lock:
            if rows := [buffer.pending_rows.popleft() for _ in range(len(buffer.pending_rows))]:
                if not buffer.open_key or len(buffer.open_segment) >= SEGMENT_BYTES:
                    buffer.open_key, buffer.open_segment = f"{stream}{time.time_ns():020}.json.gz", b""
                    buffer.needs_trim = True
                buffer.open_segment += gzip.compress(json.dumps(rows, separators=(",", ":")).encode() + b"\n", 3)
                buffer.unsaved_segments[buffer.open_key] = buffer.open_segment
                if len(buffer.unsaved_segments) > MAX_UNSAVED_SEGMENTS:
                    del buffer.unsaved_segments[min(buffer.unsaved_segments)]
            return dict(buffer.unsaved_segments)


class HistoryReader:
    """One stream. Reading a segment twice gives the same rows."""

    def __init__(self, store: Store | None, stream: str, unsaved_segments: Mapping[str, bytes]) -> None:
        """With `store=None`, only `unsaved_segments` are read."""
        self._store, self._unsaved_segments = store, unsaved_segments
        self._last_segment: tuple[str, list[Row]] = ("", [])
        stored_keys = {info.key for info in store.backend.list_objects(stream)} if store else set()
        self.keys = sorted(stored_keys | unsaved_segments.keys())

    def read_segment(self, key: str) -> list[Row]:
        """A segment that has been trimmed has no rows, and a damaged one has those before the damage."""
        if key == self._last_segment[0]:  # the only one that can still grow
            return self._last_segment[1]
        rows: list[Row] = []
        with contextlib.suppress(NotFound, gzip.BadGzipFile, EOFError, zlib.error, ValueError):
            data = io.BytesIO(self._unsaved_segments.get(key, b""))
            if self._store and key not in self._unsaved_segments:
                self._store.backend.read(key, data)
                data.seek(0)
            for line in gzip.GzipFile(fileobj=data):
                rows += json.loads(line)
        if key == self.keys[-1]:
            self._last_segment = (key, rows)
        return rows

    def read_since(self, since: float) -> Iterator[Row]:
        """Skips the segments that were closed before `since`."""
        end_times = [*map(_get_start_time, self.keys[1:]), float("inf")]
        keys = [key for key, end in zip(self.keys, end_times, strict=False) if end + MAX_REPORT_DELAY_S >= since]
        return (row for rows in map_in_parallel(self.read_segment, keys) for row in rows if row[0] >= since)

    def read_last(self, row_count: int) -> list[Row]:
        rows: list[Row] = []
        for key in reversed(self.keys):
            if len(rows) >= row_count:
                break
            rows[:0] = self.read_segment(key)
        return rows[max(len(rows) - row_count, 0) :]


def delete_expired_history(store: Store, deployed: Iterable[ModelRef], now: float) -> tuple[int, int]:
    """Delete the segments older than `RETENTION_S` of models that are not deployed. Return their count and size."""
    retained_streams = (EVENTS, USAGE, *(get(ref) for ref in deployed for get in (get_request_stream, get_log_stream)))
    expired = [
        info
        for info in store.backend.list_objects(HISTORY)
        if now > info.modified_at + RETENTION_S and not info.key.startswith(retained_streams)
    ]
    map_in_parallel(store.backend.delete, [info.key for info in expired])
    return len(expired), sum(info.size for info in expired)


def _trim_stream(store: Store, stream: str) -> None:
    remaining_bytes = MAX_STREAM_BYTES[stream.split("/")[1]] - SEGMENT_BYTES  # the newest segment is still growing
    for index, info in enumerate(sorted(store.backend.list_objects(stream), reverse=True)):
        remaining_bytes -= info.size
        if index and (remaining_bytes < 0 or index >= MAX_SEGMENT_COUNT):
            store.backend.delete(info.key)


def _get_start_time(key: str) -> float:
    name = key.rpartition("/")[2].partition(".")[0]
    return int(name) / 1e9 if name.isdecimal() else float("inf")
