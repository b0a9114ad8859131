"""The store on a directory."""

import pytest

import cortexgrid_nb as cg
from cortexgrid_nb.store.documents import DEPLOYMENTS, read_deployment_records
from cortexgrid_nb.store.store import Store


def test_read_all_tolerant_reports_unreadable_keys(tmp_path):
    store = Store(str(tmp_path))
    for name in ("valid", "truncated", "newer"):
        store.write(f"items/{name}.json", name)
    (tmp_path / "items/truncated.json").write_text('{"format": 1, "bo')
    (tmp_path / "items/newer.json").write_text('{"format": 99, "body": ""}')
    documents, errors = store.read_all_tolerant("items/", str)
    assert documents == {"items/valid.json": "valid"}
    assert "is damaged" in errors.pop("items/truncated.json")
    assert "format 99" in errors.pop("items/newer.json")
    assert errors == {}
    with pytest.raises(cg.StoreError, match=r"truncated\.json is damaged"):
        store.read_all("items/", str)


def test_damaged_deployment_record_is_skipped_but_a_newer_one_is_not(tmp_path):
    store = Store(str(tmp_path))
    store.write(f"{DEPLOYMENTS}damaged.json", "not a record")
    assert read_deployment_records(store) == []
    (tmp_path / DEPLOYMENTS / "newer.json").write_text('{"format": 99, "body": ""}')
    with pytest.raises(cg.StoreError, match="format 99"):
        read_deployment_records(store)
