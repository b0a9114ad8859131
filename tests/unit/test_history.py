"""The stored history, a replica's output file, and the decision about a key."""

import asyncio
import base64
import errno
import os
import subprocess
import sys
import threading
import time
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest

import cortexgrid_nb as cg
from cortexgrid_nb.client.history import History, parse_since
from cortexgrid_nb.records import ModelRef
from cortexgrid_nb.runtime import access
from cortexgrid_nb.runtime.replica.http.endpoint import Endpoint
from cortexgrid_nb.runtime.replica.http.request_log import RequestLog, RequestTrace
from cortexgrid_nb.runtime.replica.model.threads import ModelThreads
from cortexgrid_nb.store import history
from cortexgrid_nb.store.documents import DeploymentRecord
from cortexgrid_nb.store.keys import NamedKey, hash_key, parse_model_patterns
from cortexgrid_nb.store.store import Store

REF = ModelRef("chat", "small", "tester")
STREAM = history.get_log_stream(REF)


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setattr(history, "SEGMENT_BYTES", 1000)
    monkeypatch.setitem(history.MAX_STREAM_BYTES, "logs", 10_000)
    return Store(str(tmp_path / "store"))


def append_lines(writer, store, numbers):
    for number in numbers:
        writer.append_rows(STREAM, [(time.time(), number, os.urandom(100).hex())])
        writer.flush(store)


def read_numbers(store, unsaved_segments=None):
    return [row[1] for row in history.HistoryReader(store, STREAM, unsaved_segments or {}).read_since(0)]


def test_stream_keeps_its_newest_rows_within_the_limit_across_writers(store):
    for start in range(0, 300, 100):
        append_lines(history.HistoryWriter(), store, range(start, start + 100))
    numbers = read_numbers(store)
    assert numbers == list(range(numbers[0], 300))
    assert 7000 < sum(info.size for info in store.backend.list_objects(STREAM)) <= 10_000
    assert [row[1] for row in history.HistoryReader(store, STREAM, {}).read_last(12)] == list(range(288, 300))


def test_full_disk_keeps_bounded_rows_readable_and_saves_them_later(store, monkeypatch):
    def fail_sync(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    writer = history.HistoryWriter()
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fail_sync)
        append_lines(writer, store, range(200))
    segments = writer.get_unsaved_segments(STREAM)
    assert (len(segments), read_numbers(store)) == (history.MAX_UNSAVED_SEGMENTS, [])
    assert (expected := read_numbers(store, segments))[-1] == 199
    writer.flush(store)
    assert (list(writer.get_unsaved_segments(STREAM)), read_numbers(store)) == ([max(segments)], expected)


def test_truncated_segment_loses_only_its_last_rows(store, tmp_path):
    append_lines(history.HistoryWriter(), store, range(12))
    first_segment = min((tmp_path / "store" / STREAM).iterdir())
    first_segment.write_bytes(first_segment.read_bytes()[:-50])
    numbers = read_numbers(store)
    assert (len(numbers), numbers[0], numbers[-1]) == (11, 0, 11)


def test_follow_yields_each_line_once_across_segments(store, monkeypatch):
    monkeypatch.setattr("cortexgrid_nb.client.history.FOLLOW_INTERVAL_S", 0)
    append_lines(writer := history.HistoryWriter(), store, range(3))
    lines = History(store, None).follow_logs(REF, 2)
    numbers = [next(lines), next(lines)]
    for start in (3, 13):
        append_lines(writer, store, range(start, start + 10))
        numbers += [next(lines) for _ in range(10)]
    assert [int(line.split()[-1]) for line in numbers] == list(range(1, 23))


def test_logs_come_from_the_controller_while_the_store_is_down(store, tmp_path, monkeypatch):
    def get_unsaved_history(stream, ref):
        return {key: base64.b64encode(data) for key, data in writer.get_unsaved_segments(stream).items()}

    monkeypatch.setattr("cortexgrid_nb.client.history.FOLLOW_INTERVAL_S", 0)
    append_lines(writer := history.HistoryWriter(), store, [0])
    client = History(store, SimpleNamespace(get_unsaved_history=get_unsaved_history))
    follower = client.follow_logs(REF, 1)
    assert next(follower).endswith(" 0")
    (tmp_path / "store/history").rename(tmp_path / "unmounted")
    (tmp_path / "store/history").symlink_to("history")  # every access fails with ELOOP
    append_lines(writer, store, [1, 2])
    notice, *lines = client.read_logs(REF, 10)
    assert notice.startswith("(Earlier lines cannot be read. The store at")
    assert [line.split()[-1] for line in lines] == ["0", "1", "2"]
    assert client.read_logs(REF, 2) == [next(follower), next(follower)] == lines[1:]
    with pytest.raises(cg.ServiceError):
        History(store, None).read_logs(REF, 10)


@pytest.mark.parametrize("is_batched", [False, True])
def test_queue_time_includes_the_wait_for_the_model_thread_but_not_the_call(is_batched):
    def run_model(value):
        is_submitted.wait()
        time.sleep(0.05)
        return value

    async def send_requests():
        endpoint = Endpoint(cg.serve.batch(max_batch_size=1)(run_model) if is_batched else run_model, ModelThreads())

        async def send_request():
            trace = RequestTrace({"path": "/run_model", "headers": []}, None, None)
            await endpoint.handle_call({"value": 1}, repr)
            log.record_request(trace, "caller", 1)

        requests = asyncio.gather(send_request(), send_request())
        asyncio.get_running_loop().call_soon(is_submitted.set)  # runs after the first step of both tasks
        await requests

    log, is_submitted = RequestLog(""), threading.Event()
    asyncio.run(send_requests())
    (*_, first_latency_ms, first_queue_ms), (*_, second_latency_ms, second_queue_ms) = log.take_rows()
    assert min(first_latency_ms - first_queue_ms, second_latency_ms - second_queue_ms) > 49
    assert second_queue_ms > 49


def test_only_old_history_of_undeployed_models_expires(store):
    append_lines(history.HistoryWriter(), store, [0])
    later = time.time() + history.RETENTION_S + 1
    assert history.delete_expired_history(store, [], time.time()) == (0, 0)
    assert history.delete_expired_history(store, [REF], later) == (0, 0)
    assert history.delete_expired_history(store, [], later)[0] == 1


def test_since_takes_each_form_of_time():
    moment = datetime(2027, 1, 2, tzinfo=UTC)
    assert {parse_since(since) for since in (moment, moment.isoformat(), moment.timestamp())} == {moment.timestamp()}
    assert parse_since(timedelta(hours=1)) == pytest.approx(time.time() - 3600, abs=60)
    with pytest.raises(cg.InvalidRequest, match="not 'yesterday'"):
        parse_since("yesterday")


@pytest.mark.parametrize("file_size_limit", [-1, 0], ids=["free disk", "full disk"])
def test_capture_is_bounded_and_never_fails_a_print(tmp_path, file_size_limit):
    script = f"""
import os, resource, sys
from cortexgrid_nb.runtime.replica.capture import OutputCapture
result, capture = os.fdopen(os.dup(1), "w"), OutputCapture()
capture.start(sys.argv[1], "replica", lambda: None)
resource.setrlimit(resource.RLIMIT_FSIZE, ({file_size_limit}, -1))
for _ in range(5000):
    print("x" * 1000)
print("last")
lines = capture.read_lines()
print(lines[-1][1], len(lines) < 1100, os.fstat(1).st_size, file=result, flush=True)
"""
    result = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True, check=True)
    assert result.stdout == "last True 0\n"


@pytest.mark.parametrize(
    ("models", "is_allowed"),
    [
        ("*", True),
        ("chat/*", True),
        ("*/small", True),
        ("ch?t", True),
        ("chat/small", True),
        (["other", "chat/small/tester"], True),
        ("chat", False),
        ("chat/small/other", False),
        ("*/tester", False),
        ("chatter/*", False),
    ],
)
def test_named_key_calls_only_matching_models(models, is_allowed):
    patterns, digest = parse_model_patterns(models), hash_key(b"secret")
    key = NamedKey(name="alice", models=patterns, created_at=datetime.now(UTC), owner="tester", digest=digest)
    model_access = access.create_model_access(DeploymentRecord(REF, "tester", "own"), [key])
    assert access.authorize_caller(b"secret", model_access, is_public=False) == (
        ("alice", True) if is_allowed else None
    )
    assert access.authorize_caller(b"own", model_access, is_public=False) == access.MODEL_KEY_CALLER
    assert access.authorize_caller(b"wrong", model_access, is_public=True) == access.ANONYMOUS_CALLER


@pytest.mark.parametrize("models", [[], None, ["a/b/c/*"], ["a b*"], [3], ""])
def test_malformed_model_patterns_are_refused(models):
    with pytest.raises(cg.InvalidRequest):
        parse_model_patterns(models)
