"""`gc` with errors, slow listings, killed processes and concurrent deletions."""

import contextlib
import os
import shutil
import sqlite3
import time

import mlflow
import pytest
from programs.doubler import Doubler, Tripler
from support.registries import list_blobs, read_directory, start_script

import cortexgrid_nb as cg
from cortexgrid_nb.bundle.build import build_bundle
from cortexgrid_nb.records import ModelRef
from cortexgrid_nb.registry import garbage
from cortexgrid_nb.registry.models import Registry
from cortexgrid_nb.store.documents import DEPLOYMENTS, DeploymentRecord, Release
from cortexgrid_nb.store.versions import read_newest_contents

on_directory = pytest.mark.parametrize("registry", ["directory"], indirect=True)


def create_garbage(registry, weights):
    registry.import_model(weights, Doubler, "deleted", "a")
    registry.delete_model("deleted", "a", cg.IMPORTED)


@on_directory
def test_gc_frees_nothing_after_listing_error(registry, weights, monkeypatch, tmp_path):
    create_garbage(registry, weights / "head.bin")
    registry.import_model(weights, Tripler, "m", "a")
    expected, scandir = list_blobs(registry), os.scandir

    def deny_listing(path):
        if "m__a__imported" in str(path):
            raise PermissionError(13, "Permission denied")
        return scandir(path)

    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", deny_listing)
        with pytest.raises(cg.ServiceError, match="Permission denied"):
            garbage.collect_garbage(registry.store)
    (tmp_path / "store/versions").rename(tmp_path / "unmounted")
    (tmp_path / "store/versions").symlink_to(tmp_path / "mount")
    with pytest.raises(cg.ServiceError, match="broken symbolic link"):
        registry.gc()
    assert list_blobs(registry) == expected


@on_directory
def test_gc_ignores_deployment_of_collected_version(registry, weights):
    saved = registry.import_model(weights, Doubler, "m", "a")
    contents = registry.read_contents(saved)
    registry.delete_model("m", "a", cg.IMPORTED)
    registry.gc()
    release = Release("id", 1, contents.bundle, "", "", contents.weights, {}, cg.ModelRequirements(), False)
    registry.store.write(f"{DEPLOYMENTS}{saved.ref.app_name}.json", DeploymentRecord(saved.ref, "u", "k", release))
    (weights / "head.bin").write_bytes(b"other")
    (weights / "extra.bin").write_bytes(b"extra")
    registry.import_model(weights, Tripler, "other", "a")
    registry.delete_model("other", "a", cg.IMPORTED)
    assert registry.gc()[0] > 0
    assert list_blobs(registry) == {}


@on_directory
def test_gc_renews_lease_during_slow_listing(registry, weights, monkeypatch):
    create_garbage(registry, weights)
    monkeypatch.setattr("cortexgrid_nb.registry.lease.LEASE_TTL_S", 2)
    monkeypatch.setattr("cortexgrid_nb.registry.lease.RENEW_INTERVAL_S", 0.05)
    list_objects = registry.store.backend.list_objects

    def list_slowly(prefix):
        if prefix == DEPLOYMENTS:
            time.sleep(1.1)
        return list_objects(prefix)

    registry.store.backend.list_objects = list_slowly
    assert registry.gc()[0] > 0
    assert list_blobs(registry) == {}


@on_directory
def test_gc_deletes_nothing_with_lapsed_lease(registry, weights, monkeypatch):
    create_garbage(registry, weights)
    expected = list_blobs(registry)
    monkeypatch.setattr("cortexgrid_nb.registry.lease.LEASE_TTL_S", 0)
    with pytest.raises(cg.ServiceError, match="lease was last renewed"):
        registry.gc()
    assert list_blobs(registry) == expected


@on_directory
@pytest.mark.timeout(60)
def test_gc_blocks_only_its_own_blobs_and_only_while_alive(registry, weights, tmp_path):
    create_garbage(registry, weights)
    script = """
from cortexgrid_nb.registry.garbage import collect_garbage
delete = registry.store.backend.delete
def hang(key):
    if key.startswith("blobs/"):
        print(flush=True)
        time.sleep(600)
    delete(key)
registry.store.backend.delete = hang
collect_garbage(registry.store)
"""

    def time_out(transferred_bytes, total_bytes):
        raise cg.WaitTimeout("timed out")

    with start_script(registry, tmp_path, script) as collector:
        try:
            collector.stdout.readline()
            with pytest.raises(cg.WaitTimeout, match="garbage collection"):
                bundle = build_bundle(Doubler)
                registry.ensure_version(ModelRef("m", "a", "r"), bundle, None, cg.ModelRequirements(), {}, time_out)
            from cortexgrid_nb.registry.lease import wait_for_collections

            wait_for_collections(registry.store, ["0" * 64], pytest.fail)
        finally:
            collector.kill()
    registry.import_model(weights, Doubler, "m", "a")
    assert read_directory(registry.load_model("m", "a", cg.IMPORTED)) == read_directory(weights)


def test_gc_removes_abandoned_partial_uploads(registry, weights, tmp_path, monkeypatch, request):
    script = """
import contextlib
import os
from cortexgrid_nb.bundle.build import build_bundle
from cortexgrid_nb.records import ModelRef, ModelRequirements
with open("large", "wb") as file:
    file.truncate(200 * 2**20)
def exit_midway(transferred_bytes, total_bytes):
    if transferred_bytes > 120 * 2**20:
        os._exit(0)
weights = registry.scan_weights(pathlib.Path("large"))
registry.ensure_version(ModelRef("m", "a", "r"), build_bundle(Doubler), weights, ModelRequirements(), {}, exit_midway)
"""
    start_script(registry, tmp_path, script).communicate()

    def count_partial_uploads():
        if not registry.store.uri.startswith("s3://"):
            return len(list((tmp_path / "store/blobs").glob(".part-*")))
        prefix = f"{registry.store.uri.removeprefix('s3://models/')}/blobs/{digest}"
        client = request.getfixturevalue("s3").client
        return len(client.list_multipart_uploads(Bucket="models", Prefix=prefix).get("Uploads", ()))

    digest = registry.scan_weights(tmp_path / "large").tree.files[0].digest
    registry.gc()
    assert count_partial_uploads() == 1
    monkeypatch.setattr(garbage, "ABANDONED_AFTER_S", -5)
    registry.gc()
    assert count_partial_uploads() == 0


@on_directory
def test_version_deleted_in_mlflow_is_hidden_from_replicas_and_freed(registry, weights):
    with mlflow.start_run(run_name="r"):
        first = registry.save_model(weights, Doubler, "m", "a")
        expected = list_blobs(registry)
        (weights / "head.bin").write_bytes(b"second")
        registry.save_model(weights, Doubler, "m", "a")
    client = mlflow.MlflowClient()
    client.delete_model_version("m__a", "2")
    assert (registry.load_model("m", "a", "r") / "head.bin").read_bytes() == b"first"
    assert read_newest_contents(registry.store, first.ref).version == 1
    registry.gc()
    assert list_blobs(registry) == expected
    client.delete_registered_model("m__a")
    registry.gc()
    assert list_blobs(registry) == {}


@on_directory
def test_gc_with_another_mlflow_database_frees_nothing(registry, weights, tmp_path, empty_database):
    registry.import_model(weights, Doubler, "m", "a")
    other_uri = f"sqlite:///{shutil.copy(empty_database, tmp_path / 'other.db')}"
    with contextlib.closing(sqlite3.connect(tmp_path / "other.db")) as database, database:
        database.execute("UPDATE experiments SET creation_time = creation_time + 1")
    assert Registry(other_uri, registry.store, tmp_path / "other" / "cache").gc() == (0, 0)
    assert read_directory(registry.load_model("m", "a", cg.IMPORTED)) == read_directory(weights)
