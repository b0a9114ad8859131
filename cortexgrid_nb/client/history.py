"""Reads the stored requests, logs and events, together with what the controller has not saved yet."""

import base64
import contextlib
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime, timedelta

from cortexgrid_nb.client.controller_client import ControllerClient, ControllerUnavailable
from cortexgrid_nb.errors import InvalidRequest, ServiceError
from cortexgrid_nb.records import EventRecord, ModelRef, Records, RequestRecord, UsageRecord, parse_duration
from cortexgrid_nb.store.history import EVENTS, USAGE, HistoryReader, Row, get_log_stream, get_request_stream
from cortexgrid_nb.store.store import Store

FOLLOW_INTERVAL_S = 0.5

type Since = datetime | timedelta | float | str | None


class History:
    def __init__(self, store: Store, controller: ControllerClient | None) -> None:
        """Without a `controller` that responds, it reads the store alone."""
        self._store, self._controller = store, controller

    def list_requests(self, ref: ModelRef, since: Since) -> Records[RequestRecord]:
        start = parse_since(since)
        return _to_request_records(self._open_stream(get_request_stream(ref), ref).read_since(start))

    def list_last_requests(self, ref: ModelRef, count: int) -> Records[RequestRecord]:
        return _to_request_records(self._open_stream(get_request_stream(ref), ref).read_last(count))

    def list_events(self, since: Since) -> Records[EventRecord]:
        start = parse_since(since)
        rows = self._open_stream(EVENTS, None).read_since(start)
        return Records(EventRecord(datetime.fromtimestamp(row[0], UTC), *row[1:5]) for row in rows)

    def get_usage(self, since: Since) -> Records[UsageRecord]:
        totals: defaultdict[tuple[str, str], list[Row]] = defaultdict(list)
        for _, model, owner, *amounts in self._open_stream(USAGE, None).read_since(parse_since(since)):
            totals[model, owner].append(amounts)
        sums = {key: list(map(sum, zip(*rows, strict=True))) for key, rows in sorted(totals.items())}
        return Records(UsageRecord(*key, round(gib_s / 3600, 6), *counts) for key, (gib_s, *counts) in sums.items())

    def read_logs(self, ref: ModelRef, line_count: int) -> list[str]:
        """While the store is down, return the controller's lines, after one that gives the store's error."""
        stream = get_log_stream(ref)
        segments = self._fetch_unsaved_segments(stream, ref)
        try:
            return list(map(_format_log_row, HistoryReader(self._store, stream, segments).read_last(line_count)))
        except ServiceError as error:
            if not segments:
                raise
            lines = list(map(_format_log_row, HistoryReader(None, stream, segments).read_last(line_count)))
            return lines if len(lines) == line_count else [f"(Earlier lines cannot be read. {error})", *lines]

    def follow_logs(self, ref: ModelRef, line_count: int) -> Iterator[str]:
        """Yield the last `line_count` lines, then each new one, without end."""
        reader = self._open_stream(get_log_stream(ref), ref)
        last_key = reader.keys[-1] if reader.keys else ""
        read_count = len(reader.read_segment(last_key)) if last_key else 0
        yield from map(_format_log_row, reader.read_last(line_count))
        while True:
            time.sleep(FOLLOW_INTERVAL_S)
            segments = self._fetch_unsaved_segments(get_log_stream(ref), ref)
            try:
                reader = HistoryReader(self._store, get_log_stream(ref), segments)
            except ServiceError:
                reader = HistoryReader(None, get_log_stream(ref), segments)
            for key in (key for key in reader.keys if key >= last_key):
                rows, start_index = reader.read_segment(key), read_count if key == last_key else 0
                yield from map(_format_log_row, rows[start_index:])
                last_key, read_count = key, max(len(rows), start_index)

    def _open_stream(self, stream: str, ref: ModelRef | None) -> HistoryReader:
        return HistoryReader(self._store, stream, self._fetch_unsaved_segments(stream, ref))

    def _fetch_unsaved_segments(self, stream: str, ref: ModelRef | None) -> dict[str, bytes]:
        segments: dict[str, str] = {}
        with contextlib.suppress(ControllerUnavailable):
            segments = self._controller.get_unsaved_history(stream, ref) if self._controller else {}
        return {key: base64.b64decode(data) for key, data in segments.items()}


def parse_since(since: Since) -> float:
    """Return the Unix time. A datetime without a time zone is local time, and a duration counts back from now."""
    if since is None:
        return 0
    if isinstance(since, timedelta):
        return time.time() - since.total_seconds()
    if isinstance(since, int | float) and not isinstance(since, bool):
        return since
    with contextlib.suppress(ValueError):
        return (since if isinstance(since, datetime) else datetime.fromisoformat(str(since))).timestamp()
    with contextlib.suppress(InvalidRequest):
        return time.time() - parse_duration("since", str(since))
    raise InvalidRequest(f"since must be a datetime, a duration, a Unix time or an ISO 8601 text, not {since!r}")


def _to_request_records(rows: Iterable[Row]) -> Records[RequestRecord]:
    ordered_rows = sorted(rows, key=lambda row: row[0])
    return Records(RequestRecord(datetime.fromtimestamp(row[0], UTC), *row[1:7]) for row in ordered_rows)


def _format_log_row(row: Row) -> str:
    return f"{time.strftime('%Y-%m-%d %H:%M:%S', time.localtime(row[0]))} {row[1]}"
