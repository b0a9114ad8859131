"""The complete sample of format 1 holds every stored name, and each of its documents is read without loss."""

import inspect
import json
import pickletools
from dataclasses import replace
from pathlib import Path

import pytest

from cortexgrid_nb import serve
from cortexgrid_nb.bundle import rebuild
from cortexgrid_nb.bundle.build import build_bundle
from cortexgrid_nb.bundle.load import LoadedBundle
from cortexgrid_nb.bundle.manifest import Manifest
from cortexgrid_nb.servers.pyfunc import PyfuncModel
from cortexgrid_nb.store.store import decode_document, encode_document
from cortexgrid_nb.store.tree import Tree

STORE = Path(__file__).parents[1] / "data" / "format_1_complete" / "store"
VERSIONS = [json.loads(path.read_text())["body"] for path in sorted(STORE.glob("versions/*/*.json"))]
READY_VERSIONS = [version for version in VERSIONS if not version["uploading"]]


def read_blob(digest):
    return (STORE / "blobs" / digest).read_bytes()


def test_sample_holds_every_stored_name():
    names = set()
    for version in READY_VERSIONS:
        for unit in decode_document(read_blob(version["bundle"]), Manifest, "manifest").units.values():
            names |= {unit.name, *(str(argument) for _, argument, _ in pickletools.genops(read_blob(unit.blob)))}
    functions = {name for name, _ in inspect.getmembers(rebuild, inspect.isfunction) if not name.startswith("_")}
    pickled_functions = functions - {"contextmanager", "finish", "restore_state"} - {"torch_device"}  # added since
    assert len(pickled_functions) == 24
    assert pickled_functions <= names
    assert {"scope", "unit", "source", "bytecode", "variable"} <= names
    assert {"members", "enum_members", "virtual", "dataclass", "pydantic"} <= names
    assert {serve.APP_MARK, serve.BATCH_MARK, serve.THREADS_MARK} <= names


@pytest.mark.parametrize("version", READY_VERSIONS, ids=lambda version: version["bundle"][:8])
def test_manifest_and_tree_keep_field_names_and_digests(version):
    manifest = decode_document(read_blob(version["bundle"]), Manifest, "manifest")
    stored_fields = json.loads(read_blob(version["bundle"]))["body"]
    written_fields = json.loads(encode_document(manifest))["body"]
    assert {name: written_fields[name] for name in stored_fields} == stored_fields
    assert manifest.content_digest == version["content"]
    if version["weights"]:
        assert decode_document(read_blob(version["weights"]), Tree, "tree").digest == version["weights"]


def test_attribute_named_like_a_submodule_is_not_imported(nb):
    cls = nb.define_class("""
        import numpy, numpy.random, xml.dom.minidom
        class Model:
            def run(self):
                self.store = self.random = [cg.IMPORTED, numpy.pi, xml.dom.minidom.parseString]
    """)
    imports = set(build_bundle(cls).manifest.imports)
    assert {"xml.dom", "xml.dom.minidom"} <= imports
    assert not {"cortexgrid_nb.store", "numpy.random"} & imports


def test_pyfunc_bundle_that_names_the_moved_module_loads():
    manifest = build_bundle(PyfuncModel).manifest
    stored_manifest = replace(manifest, own_routes=True)
    loaded = LoadedBundle(stored_manifest, lambda digest: bytearray(b"ccortexgrid_nb.pyfunc\nPyfuncModel\n."))
    assert (loaded.cls, loaded.manifest.own_routes) == (PyfuncModel, False)
