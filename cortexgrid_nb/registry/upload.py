"""The creation of one version: `uploading` during the transfer, then `ready` in one write."""

import contextlib
import functools
import hashlib
import io
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from types import TracebackType
from typing import Self

from cortexgrid_nb.bundle.build import Bundle
from cortexgrid_nb.errors import CortexGridError, WaitTimeout
from cortexgrid_nb.presentation import get_presenter
from cortexgrid_nb.records import RegistryPhase, SavedModel
from cortexgrid_nb.registry import versions as mlflow_versions
from cortexgrid_nb.registry.lease import wait_for_collections
from cortexgrid_nb.registry.versions import Versions
from cortexgrid_nb.store.store import Store, TransferCallback, create_progress_counter, encode_document, map_in_parallel
from cortexgrid_nb.store.tree import SourceFile, Tree
from cortexgrid_nb.store.versions import Contents, get_contents_key

_BlobSource = bytes | memoryview | SourceFile


@dataclass(frozen=True)
class Weights:
    tree: Tree
    sources: dict[str, SourceFile] = field(default_factory=dict)
    """A file for each digest. Empty for weights that are already stored."""


class Upload:
    """A context manager that sends heartbeats for the new version `saved`, and marks it failed on an exception."""

    def __init__(self, versions: Versions, store: Store, saved: SavedModel) -> None:
        self.saved = saved
        self._versions = versions
        self._store = store
        self._key = get_contents_key(saved.ref, saved.upload_id)
        self._pending_contents: Contents | None = None
        self._finished = threading.Event()
        self._write_lock = threading.Lock()
        threading.Thread(target=self._send_heartbeats, daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        with self._write_lock:
            self._finished.set()
        if error is not None and self.saved.phase is not RegistryPhase.READY:
            with contextlib.suppress(CortexGridError):  # the version then becomes `broken` without its heartbeats
                self._versions.set_tags(self.saved, {"lifecycle": RegistryPhase.UPLOAD_FAILED.value})
            with contextlib.suppress(CortexGridError):
                self._store.backend.delete(self._key)

    def finish(
        self, bundle: Bundle, weights: Weights | None, config: dict[str, str], report: TransferCallback
    ) -> Contents:
        manifest = encode_document(bundle.manifest)
        manifest_digest = hashlib.sha256(manifest).hexdigest()
        documents = {manifest_digest: manifest}
        if weights:
            documents[weights.tree.digest] = encode_document(weights.tree)
        sources: dict[str, _BlobSource] = {**documents, **bundle.blobs, **(weights.sources if weights else {})}
        content_sizes = get_blob_sizes(bundle, weights)
        sizes = content_sizes | {digest: len(data) for digest, data in documents.items()}
        contents = Contents(
            version=self.saved.version,
            bundle=manifest_digest,
            content=bundle.manifest.content_digest,
            weights=weights.tree.digest if weights else None,
            config=config,
            registry_id=self._versions.registry_id,
        )
        # Reference the blobs before looking them up, so that `gc` cannot delete one that was found.
        self._pending_contents = replace(contents, uploading=tuple(sizes))
        self._store.write(self._key, self._pending_contents)
        wait_for_collections(self._store, sizes, self._create_wait_callback(report))
        digests = self._store.find_blobs_to_upload({digest: sizes[digest] for digest in sources})
        self._upload_blobs({digest: sources[digest] for digest in digests}, sizes, report)
        self._store.clear_damage_markers(digests)
        if (size_bytes := sum(content_sizes.values())) != self.saved.size_bytes:
            self._versions.set_tags(self.saved, {"size_bytes": str(size_bytes)})
        with self._write_lock:
            self._finished.set()
            self._store.write(self._key, contents)
        self._versions.set_tags(self.saved, {"lifecycle": RegistryPhase.READY.value})
        self.saved = replace(self.saved, phase=RegistryPhase.READY, size_bytes=size_bytes)
        return contents

    def _create_wait_callback(self, report: TransferCallback) -> Callable[[], None]:
        reason = f"a garbage collection of store={self._store.uri!r} holds a lease on blobs of {self.saved.ref}"
        announce_once = functools.cache(lambda: get_presenter().report_progress(f"Waiting: {reason}."))

        def on_wait() -> None:
            announce_once()
            try:
                report(0, 0)  # the caller's timeout and cancellation raise from here
            except WaitTimeout as error:
                raise WaitTimeout(f"{error} ({reason})") from None

        return on_wait

    def _upload_blobs(self, sources: dict[str, _BlobSource], sizes: dict[str, int], report: TransferCallback) -> None:
        def report_unless_finished(transferred_bytes: int, total_bytes: int) -> None:
            if self._finished.is_set():
                raise CortexGridError("the upload was stopped")
            report(transferred_bytes, total_bytes)

        progress = create_progress_counter(sum(sizes[digest] for digest in sources), report_unless_finished)

        def upload_blob(digest: str) -> None:
            source = sources[digest]
            if isinstance(source, SourceFile):
                with source.path.open("rb") as file:
                    self._store.put_blob(digest, file, sizes[digest], progress, source.part_crc32s)
            else:
                self._store.put_blob(digest, io.BytesIO(source), sizes[digest], progress)

        map_in_parallel(upload_blob, sorted(sources, key=lambda digest: -sizes[digest]))

    def _send_heartbeats(self) -> None:
        while not self._finished.wait(mlflow_versions.HEARTBEAT_S):
            with self._write_lock, contextlib.suppress(CortexGridError):
                if not self._finished.is_set():
                    if self._pending_contents:
                        self._store.write(self._key, self._pending_contents)
                    self._versions.set_tags(self.saved, {"heartbeat": str(time.time())})


def get_blob_sizes(bundle: Bundle, weights: Weights | None) -> dict[str, int]:
    sizes = {digest: len(data) for digest, data in bundle.blobs.items()}
    return sizes | {file.digest: file.size for file in (weights.tree.files if weights else ())}
