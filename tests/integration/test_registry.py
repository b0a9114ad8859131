"""The registry on MLflow's SQLite store. Every test runs against a directory and against S3."""

import os
import shutil
import signal
import subprocess
import threading
import time
from pathlib import Path

import mlflow
import pytest
from programs.doubler import Doubler, Tripler
from support import map_in_threads, skip_unless, wait_until
from support.registries import list_blobs, read_directory, start_script

import cortexgrid_nb as cg
from cortexgrid_nb.registry import versions
from cortexgrid_nb.registry.models import Registry
from cortexgrid_nb.store.cache import Cache
from cortexgrid_nb.store.store import Store
from cortexgrid_nb.store.tree import File, Tree


def test_ci_has_a_real_minio():
    skip_unless(shutil.which("minio"), "minio is not on PATH, so the S3 tests use moto's server")


def test_directory_round_trip_is_exact_and_read_only(registry, weights, tmp_path):
    for name in ["empty", "a b/é ü.txt", "-x", ".hidden", "q'\"%20?#\\\n", os.fsdecode(b"\xff")]:
        (weights / name).parent.mkdir(exist_ok=True)
        (weights / name).write_bytes(os.fsencode(name) * (name != "empty"))
    (weights / "no files" / "here").mkdir(parents=True)
    (tmp_path / "blob").write_text("linked")
    (weights / "link").symlink_to("../blob")
    expected = read_directory(weights)
    with mlflow.start_run(run_name="my run") as run:
        saved = registry.save_model(weights, Doubler, "m", "7b", cg.ModelRequirements(vram_gb=4), {"k": "v"})
    assert (saved.run_name, saved.phase, saved.run_id) == ("my-run", "ready", run.info.run_id)
    assert registry.model_registry_status("m", "7b", "my-run") == saved
    assert registry.model_config("m", "7b", "my-run") == {"k": "v"}
    (weights / "head.bin").write_text("changed afterwards")

    loaded = registry.load_model("m", "7b", "my-run")
    assert read_directory(loaded) == expected
    assert not any(path.stat().st_mode & 0o222 for path in [loaded, *loaded.rglob("*")])
    (loaded / "head.bin").chmod(0o600)
    (loaded / "head.bin").write_bytes(b"FIRST")
    assert read_directory(registry.load_model("m", "7b", "my-run")) == expected


def test_transfers_report_their_progress(registry, weights, monkeypatch, capsys):
    monkeypatch.setattr("cortexgrid_nb.notebook.plain.PROGRESS_INTERVAL_S", -1)
    registry.import_model(weights, Doubler, "m", "a")
    assert capsys.readouterr().out.endswith("m/a/imported: 9 MiB of 9 MiB transferred\n")
    registry.load_model("m", "a", cg.IMPORTED)
    assert capsys.readouterr().out.endswith("m/a/imported: 9 MiB of 9 MiB transferred\n")


def test_second_save_reads_and_uploads_only_changed_files(registry, weights, monkeypatch):
    wait_until(lambda: time.time() > (weights / "head.bin").stat().st_ctime + 0.1)
    registry.save_model(weights, Doubler, "m", "a")
    before, opened, real_open = list_blobs(registry), [], Path.open
    (weights / "head.bin").write_bytes(b"second")
    monkeypatch.setattr(Path, "open", lambda path, *a, **k: opened.append(path.name) or real_open(path, *a, **k))
    second = registry.save_model(weights, Doubler, "m", "a")
    assert "head.bin" in opened
    assert "base.bin" not in opened
    assert sum(size for key, size in list_blobs(registry).items() if key not in before) < 1000
    assert (second.version, (registry.load_model("m", "a", second.run_name) / "head.bin").read_text()) == (2, "second")


def test_importing_stores_weights_once_and_code_when_it_changes(registry, weights):
    def source():
        assert registry.model_registry_status("m", "a", cg.IMPORTED).phase == "uploading"
        return weights

    with mlflow.start_run() as run:
        first = registry.import_model(source, Doubler, "m", "a")
    assert mlflow.get_run(run.info.run_id).data.tags["imported_model/m/a"] == "1"
    again = registry.import_model(pytest.fail, Doubler, "m", "a", cg.ModelRequirements(vram_gb=2), {"k": "1"})
    newer = registry.import_model(pytest.fail, Tripler, "m", "a", cg.ModelRequirements(vram_gb=9), {"k": "2"})
    assert [saved.version for saved in (first, again, newer)] == [1, 1, 2]
    assert (newer.requirements.vram_gb, registry.model_config("m", "a", cg.IMPORTED)) == (2, {"k": "1"})
    assert read_directory(registry.load_model("m", "a", cg.IMPORTED)) == read_directory(weights)


@pytest.mark.parametrize("error", [OSError("the download failed"), KeyboardInterrupt()])
def test_failed_import_is_marked_and_can_be_retried(registry, weights, error):
    def source():
        raise error

    with pytest.raises(cg.InvalidRequest, match="only a class"):
        registry.import_model(pytest.fail, Doubler(None), "m", "a")
    with pytest.raises(type(error)):
        registry.import_model(source, Doubler, "m", "a")
    assert registry.model_registry_status("m", "a", cg.IMPORTED).phase == "upload_failed"
    with pytest.raises(cg.NotFound, match="version 1 is upload_failed"):
        registry.load_model("m", "a", cg.IMPORTED)
    assert registry.import_model(weights, Doubler, "m", "a").phase == "ready"


@pytest.mark.heavy
def test_version_is_broken_only_after_heartbeats_stop(registry, weights, tmp_path, monkeypatch):
    monkeypatch.setattr(versions, "BROKEN_AFTER_S", 2)
    script = """
from cortexgrid_nb.registry import versions
versions.HEARTBEAT_S = 0.1
write = registry.store.backend.write
def write_slowly(key, source, size):
    if size > 2**20:
        print(flush=True)
        time.sleep(600)
    write(key, source, size)
registry.store.backend.write = write_slowly
registry.import_model("weights", Doubler, "m", "a")
"""
    with start_script(registry, tmp_path, script) as writer:
        writer.stdout.readline()
        deadline = time.monotonic() + 2.5
        while time.monotonic() < deadline:
            assert registry.model_registry_status("m", "a", cg.IMPORTED).phase == "uploading"
        writer.send_signal(signal.SIGKILL)
    wait_until(lambda: registry.model_registry_status("m", "a", cg.IMPORTED).phase == "broken")
    registry.import_model(weights, Doubler, "m", "a")
    assert read_directory(registry.load_model("m", "a", cg.IMPORTED)) == read_directory(weights)


@pytest.mark.heavy
def test_concurrent_imports_upload_once(registry, weights, tmp_path):
    script = """
def source():
    print("fetched")
    time.sleep(0.5)
    return "weights"
next(registry.versions.list_all(), None)
print(flush=True)
while not pathlib.Path("go").exists():
    time.sleep(0.001)
print(registry.import_model(source, Doubler, "m", "a").phase)
"""
    importers = [start_script(registry, tmp_path, script) for _ in range(2)]
    assert [importer.stdout.readline() for importer in importers] == ["\n", "\n"]
    (tmp_path / "go").touch()
    assert sorted(importer.communicate()[0] for importer in importers) == ["fetched\nready\n", "ready\n"]
    assert len(registry.model_versions("m", "a", cg.IMPORTED)) == 1


def test_delete_and_gc_keep_other_models(registry, weights):
    registry.import_model(weights, Doubler, "llama", "7b-instruct")
    expected_blobs, expected = list_blobs(registry), read_directory(weights)
    (weights / "head.bin").write_bytes(b"only in 7b")
    registry.import_model(weights, Tripler, "llama", "7b")
    with mlflow.start_run() as run:
        registry.save_model(weights, Doubler, "llama", "7b")
    registry.delete_model("llama", "7b", cg.IMPORTED)
    registry.delete_models_for_run(run.info.run_id)
    assert [saved.suffix for saved in registry.list_models()] == ["7b-instruct"]
    assert registry.gc()[0] > 0
    assert list_blobs(registry) == expected_blobs
    assert read_directory(registry.load_model("llama", "7b-instruct", cg.IMPORTED)) == expected


def test_gc_keeps_blobs_of_running_upload(registry, weights):
    registry.import_model(weights, Doubler, "old", "a")
    registry.delete_model("old", "a", cg.IMPORTED)
    (weights / "head.bin").write_bytes(b"new")
    write, collecting = registry.store.backend.write, threading.Lock()

    def collect_after_each_blob(key, source, size):
        write(key, source, size)
        if key.startswith("blobs/"):
            with collecting:
                registry.gc()

    registry.store.backend.write = collect_after_each_blob
    registry.import_model(weights, Doubler, "new", "a")
    assert read_directory(registry.load_model("new", "a", cg.IMPORTED)) == read_directory(weights)


def test_listing_paginates_and_ignores_foreign_versions(registry, tmp_path, monkeypatch):
    monkeypatch.setattr(versions, "PAGE_SIZE", 2)
    client = mlflow.MlflowClient()
    for name, tags in [("theirs", {}), ("m__s0", {"run_name": "imported"}), ("odd", {"cortexgrid_format": "x"})]:
        client.create_registered_model(name)
        client.create_model_version(name, "s3://elsewhere/model", tags=tags)
    (tmp_path / "file").write_text("one file")
    map_in_threads(lambda n: registry.import_model(tmp_path / "file", Doubler, "m", f"s{n}"), range(5))
    assert registry.list_models().to_frame()["suffix"].tolist() == [f"s{n}" for n in range(5)]
    assert registry.load_model("m", "s0", cg.IMPORTED).read_text() == "one file"
    registry.delete_model("m", "s0", cg.IMPORTED)
    assert client.get_model_version("m__s0", "1").tags == {"run_name": "imported"}


def test_damage_and_newer_formats_are_refused(registry, weights):
    saved = registry.import_model(weights, Doubler, "m", "a")
    key = next(key for key, size in list_blobs(registry).items() if size == len(b"first"))
    with (weights / "head.bin").open("w+b") as other:
        other.write(b"wrong")
        other.seek(0)
        registry.store.backend.write(key, other, 5)
    with pytest.raises(cg.StoreError, match="does not match its hash"):
        registry.load_model("m", "a", cg.IMPORTED)
    registry.versions.set_tags(saved, {"cortexgrid_format": "2"})
    with pytest.raises(cg.StoreError, match=r"format 2.*upgrade"):
        registry.load_model("m", "a", cg.IMPORTED)


def test_secrets_are_not_stored_in_mlflow(registry, tmp_path):
    registry.set_secret("hub-token", "hunter2")
    assert registry.get_secret("hub-token") == "hunter2"
    assert b"hunter2" not in (tmp_path / "mlflow.db").read_bytes()
    with pytest.raises(cg.NotFound, match="set_secret"):
        registry.get_secret("other")
    with pytest.raises(cg.InvalidRequest):
        registry.get_secret("../grid/credential")


@pytest.mark.parametrize("name", ["../../../escaped", "a/../../../../escaped", "/tmp/escaped", ""])
def test_stored_names_cannot_leave_their_directory(tmp_path, name):
    cache = Cache(tmp_path / "cache", Store(str(tmp_path / "store")))
    for tree in (Tree((File(name, "0" * 64, 0),)), Tree(folders=(name,))):
        with pytest.raises(cg.StoreError, match="outside its directory"):
            cache.fetch_tree(tree.digest, tree)
    assert not list(tmp_path.rglob("escaped"))


def test_cache_is_bounded_and_a_second_load_fetches_nothing(registry, tmp_path, monkeypatch):
    monkeypatch.setenv("CORTEXGRID_CACHE_GB", str(2.5 / 1024))
    for number in range(5):
        (tmp_path / "file").write_bytes(os.urandom(2**20))
        registry.import_model(tmp_path / "file", Doubler, "m", f"s{number}")
        node = Registry(registry.versions.uri, registry.store, tmp_path / "node" / "cache")
        path = node.load_model("m", f"s{number}", cg.IMPORTED)
    assert 2 * 2**20 < sum(blob.stat().st_size for blob in (tmp_path / "node/cache/blobs").iterdir()) < 2.5 * 2**20
    monkeypatch.setattr(registry.store, "get_blob", pytest.fail)
    assert node.load_model("m", "s4", cg.IMPORTED) == path


@pytest.mark.heavy
@pytest.mark.parametrize("registry", ["directory"], indirect=True)
def test_full_disk_raises_and_keeps_earlier_versions(registry, weights, tmp_path):
    (tmp_path / "store").mkdir()
    small_disk_command = [
        "unshare",
        "-rm",
        "sh",
        "-c",
        f'mount -t tmpfs -o size=4m none {tmp_path}/store && exec "$@"',
        "sh",
    ]
    skip_unless(
        shutil.which("unshare") and subprocess.call([*small_disk_command, "true"]) == 0,
        "a small disk cannot be mounted",
    )
    script = """
import cortexgrid_nb as cg
registry.import_model("weights/head.bin", Doubler, "first", "a")
try:
    registry.import_model("weights", Doubler, "second", "a")
except cg.ServiceError as error:
    print(str(error).rpartition(": ")[2])
registry.import_model("weights/head.bin", Doubler, "third", "a")
print([saved.phase for saved in registry.list_models()], registry.load_model("first", "a", "imported").read_text())
"""
    output = start_script(registry, tmp_path, script, small_disk_command).communicate()[0]
    assert output.splitlines()[-2:] == ["No space left on device", "['ready', 'upload_failed', 'ready'] first"]


@pytest.mark.heavy
def test_2_gib_transfer_uses_bounded_memory(registry, tmp_path):
    if registry.store.uri.startswith("s3"):
        skip_unless(shutil.which("minio"), "moto's server would hold all 2 GiB in memory")
    (tmp_path / "large").mkdir()
    for number, mib in enumerate([1024] + [128] * 8):
        with (tmp_path / "large" / str(number)).open("wb") as shard:
            shard.write(b"%d" % number)
            shard.truncate(mib * 2**20)
    script = """
import resource
next(registry.versions.list_all(), None)
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
registry.import_model("large", Doubler, "m", "a")
size = sum(shard.stat().st_size for shard in registry.load_model("m", "a", "imported").iterdir())
print(size, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
registry.delete_model("m", "a", "imported")
registry.gc()
from cortexgrid_nb.store.cache import remove_tree
remove_tree(registry.cache.root)
"""
    size, extra_kib = map(int, start_script(registry, tmp_path, script).communicate()[0].splitlines()[-1].split())
    assert size == 2 * 2**30
    assert extra_kib < 300 * 1024
