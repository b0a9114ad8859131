"""How the registry and the history scale, and what recording a request costs. All times are CPU time.

python tests/benchmarks/growth.py
"""

import contextlib
import hashlib
import io
import os
import pickle
import random
import sqlite3
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from cortexgrid_nb.bundle.build import build_bundle
from cortexgrid_nb.client.history import History
from cortexgrid_nb.records import ModelRef, ModelRequirements
from cortexgrid_nb.registry.models import Registry
from cortexgrid_nb.registry.usage import measure_store_usage
from cortexgrid_nb.runtime.controller.history import HistoryRecorder
from cortexgrid_nb.runtime.replica.http.request_log import RequestLog, RequestTrace
from cortexgrid_nb.store.history import HISTORY
from cortexgrid_nb.store.store import Store, encode_document
from cortexgrid_nb.store.tree import File, Tree
from cortexgrid_nb.store.versions import get_contents_key

REF = ModelRef("m", "a", "run")
BATCH_SIZE = 2000
"""The requests in one status report at 8,000 a second."""


class Model:
    def predict(self):
        return 1


def print_duration(label, function, *arguments):
    started_at = time.process_time()
    function(*arguments)
    print(f"{label}: {time.process_time() - started_at:.2f} s", flush=True)


def put_blob(store, data):
    store.put_blob(digest := hashlib.sha256(data).hexdigest(), io.BytesIO(data), len(data), lambda _: None)
    return digest


def copy_version(database, store, contents, version):
    """Add a copy of version 1 with weights of its own, many times faster than MLflow's API."""
    upload_id, data = f"upload{version}", str(version).encode()
    for table in ("model_versions", "model_version_tags"):
        columns = [row[1] for row in database.execute(f"PRAGMA table_info({table})")]
        values = ", ".join(":new" if column == "version" else f'"{column}"' for column in columns)
        database.execute(f"INSERT INTO {table} SELECT {values} FROM {table} WHERE version = 1", {"new": version})
    database.execute(
        "UPDATE model_version_tags SET value = ? WHERE key = 'upload_id' AND version = ?", (upload_id, version)
    )
    weights = put_blob(store, encode_document(Tree((File("weights", put_blob(store, data), len(data)),))))
    store.write(get_contents_key(REF, upload_id), replace(contents, version=version, weights=weights))


def measure_versions(directory, version_count):
    registry = Registry(f"sqlite:///{directory}/mlflow.db", Store(f"{directory}/store"), directory / "cache")
    _, contents = registry.ensure_version(REF, build_bundle(Model), None, ModelRequirements(), {}, lambda *_: None)
    with contextlib.closing(sqlite3.connect(directory / "mlflow.db")) as database, database:
        for version in range(2, version_count + 1):
            copy_version(database, registry.store, contents, version)
    print_duration(f"{version_count} versions, list_models", registry.list_models)
    print_duration(f"{version_count} versions, disk usage", measure_store_usage, registry.store)
    print_duration(f"{version_count} versions, gc", registry.gc)
    print_duration(f"{version_count} versions, gc(keep_last=5)", registry.gc, 5)
    assert len(registry.model_versions("m", "a", "run")) == 5


def measure_requests(directory, request_count):
    store, recorder, log = Store(f"{directory}/store"), HistoryRecorder(), RequestLog(REF.route)
    scope = {"path": f"{REF.route}/predict", "caller": "alice"}
    messages = [{"type": "http.response.start", "status": 200}, {"type": "http.response.body"}]

    def record_requests():
        for index in range(request_count // BATCH_SIZE):
            for _ in range(BATCH_SIZE):
                trace = RequestTrace(id)
                trace.started_at -= random.random() / 100
                trace.send(messages[0])
                trace.send(messages[1])
                log.record_request(scope, trace, 1)
            recorder.record_requests(REF, pickle.loads(pickle.dumps(log.take_rows())))
            if index % 8 == 0:
                recorder.writer.flush(store)
        recorder.writer.flush(store)

    def list_requests():
        assert len(History(store, None).list_requests(REF, None)) == request_count

    print_duration(f"{request_count} requests, recording", record_requests)
    print_duration(f"{request_count} requests, list_requests", list_requests)
    print(f"{request_count} requests: {sum(info.size for info in store.backend.list_objects(HISTORY)) / 2**20:.1f} MiB")


if __name__ == "__main__":
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    for measure, counts in ((measure_requests, (250_000, 1_000_000)), (measure_versions, (500, 2000))):
        for count in counts:
            with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
                measure(Path(directory), count)
