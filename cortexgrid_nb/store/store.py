"""Blobs by content, and documents that carry a format version."""

from __future__ import annotations

import contextlib
import hashlib
import io
import json
import re
import threading
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, cached_property
from pathlib import Path
from typing import IO, Any

from pydantic import TypeAdapter, ValidationError

from cortexgrid_nb.errors import CortexGridError, InvalidRequest, NotFound, StoreError
from cortexgrid_nb.records import check_name, redact_credentials
from cortexgrid_nb.store.backend import Backend, DirectoryBackend
from cortexgrid_nb.store.parts import PartReader, create_changed_error

FORMAT = 1
BLOBS = "blobs/"
DAMAGED = "damaged/"
"""A marker for each blob that a reader found not to match its digest. The next upload replaces that blob."""
MAX_SINGLE_LOOKUPS = 100
"""Above this number of blobs, listing them all takes fewer requests."""
TRANSFER_THREADS = 8

ProgressCallback = Callable[[int], None]
"""Called with the size of each transferred chunk. It may raise, to stop the transfer."""
TransferCallback = Callable[[int, int], None]
"""Called with the transferred and the total number of bytes."""


def create_progress_counter(total_bytes: int, report: TransferCallback) -> ProgressCallback:
    """Return a callback that sums the progress of parallel transfers."""
    transferred_bytes = 0
    lock = threading.Lock()

    def add_bytes(byte_count: int) -> None:
        nonlocal transferred_bytes
        with lock:
            transferred_bytes += byte_count
            report(transferred_bytes, total_bytes)

    return add_bytes


class DamagedDocument(StoreError):
    """No release can read it, unlike one in a newer format."""


@cache
def get_adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def encode_document(document: Any) -> bytes:
    kind: Any = type(document)
    body = get_adapter(kind).dump_python(document, mode="json")
    return json.dumps({"format": FORMAT, "body": body}).encode()


def check_format(stored_format: int, description: str) -> None:
    if stored_format > FORMAT:
        raise StoreError(
            f"{description} is stored in format {stored_format}, and this cortexgrid-nb reads up to format {FORMAT}; "
            "upgrade cortexgrid-nb"
        )


def decode_document[T](data: bytes, kind: type[T], description: str) -> T:
    try:
        envelope = json.loads(data)
        check_format(envelope["format"], description)
        document: T = get_adapter(kind).validate_python(envelope["body"])  # type: ignore[arg-type]
    except (ValueError, KeyError, TypeError) as error:
        # Pydantic's message quotes the input, which may hold a key.
        cause = "it has the wrong fields" if isinstance(error, ValidationError) else error
        raise DamagedDocument(f"{description} is damaged: {cause}") from None
    return document


def get_blob_key(digest: str) -> str:
    if not re.fullmatch("[0-9a-f]{64}", digest):
        raise StoreError(f"{digest!r} is not a blob digest")
    return BLOBS + digest


def map_in_parallel[T, R](function: Callable[[T], R], items: Iterable[T], *, wait_on_error: bool = False) -> list[R]:
    """Like `map`, in threads. After an exception or KeyboardInterrupt, no further item starts.

    With `wait_on_error`, the items that have started finish before the exception propagates.
    """
    items = list(items)
    if len(items) < 2:
        return [function(item) for item in items]
    pool = ThreadPoolExecutor(TRANSFER_THREADS)
    try:
        return list(pool.map(function, items))
    finally:
        pool.shutdown(wait=wait_on_error, cancel_futures=True)


class _VerifyingReader(io.RawIOBase):
    """Raises before the write completes if `source` differs from the bytes that `digest` was computed from."""

    def __init__(self, source: IO[bytes], digest: str, size: int, progress: ProgressCallback) -> None:
        self._source = source
        self._progress = progress
        self._remaining_bytes = size
        self._expected_digest = digest
        self._hash = hashlib.sha256()

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        data = self._source.read(size)
        self._hash.update(data)
        self._remaining_bytes -= len(data)
        self._progress(len(data))
        if (self._remaining_bytes <= 0 or not data) and self._hash.hexdigest() != self._expected_digest:
            raise create_changed_error(self._source)
        return data


class _HashingWriter(io.RawIOBase):
    def __init__(self, target: IO[bytes], progress: ProgressCallback) -> None:
        self._target, self._progress = target, progress
        self.hash = hashlib.sha256()

    def write(self, data: Any) -> int:
        self.hash.update(data)
        self._progress(len(data))
        return self._target.write(data)


class Store:
    def __init__(self, uri: str) -> None:
        if uri.startswith("s3://") and redact_credentials(uri) != uri:
            raise InvalidRequest(
                f"store={redact_credentials(uri)!r} contains credentials; "
                "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY instead"
            )
        if re.match("s3://[^/]", uri):
            self.uri = uri.rstrip("/")
        elif "://" in uri.removeprefix("file://"):
            raise InvalidRequest(
                f"the store must be s3://BUCKET/PREFIX or a directory, not {redact_credentials(uri)!r}"
            )
        else:
            self.uri = str(Path(uri.removeprefix("file://")).expanduser().absolute())

    @cached_property
    def backend(self) -> Backend:
        """Created on first use, so that a replica that resumes from its node's cache does not import boto3."""
        if not self.uri.startswith("s3://"):
            return DirectoryBackend(Path(self.uri))
        from cortexgrid_nb.store.s3 import S3Backend

        return S3Backend(self.uri)

    def find_blobs_to_upload(self, sizes: Mapping[str, int | None]) -> set[str]:
        """Return the digests in `sizes` whose blob is absent, has another size, or is marked as damaged."""
        if len(sizes) > MAX_SINGLE_LOOKUPS:
            objects = list(self.backend.list_objects(BLOBS))
        else:
            objects = list(filter(None, map_in_parallel(self.backend.get_info, map(get_blob_key, sizes))))
        stored_sizes = {info.key.removeprefix(BLOBS): info.size for info in objects}
        intact = {digest for digest, size in stored_sizes.items() if sizes.get(digest) in (None, size)}
        return sizes.keys() - (intact - self.list_damaged_blobs())

    def list_damaged_blobs(self) -> set[str]:
        return {info.key.removeprefix(DAMAGED) for info in self.backend.list_objects(DAMAGED)}

    def clear_damage_markers(self, digests: Iterable[str]) -> None:
        for digest in self.list_damaged_blobs().intersection(digests):
            self.backend.delete(DAMAGED + digest)

    def put_blob(
        self, digest: str, source: IO[bytes], size: int, progress: ProgressCallback, part_crc32s: Sequence[int] = ()
    ) -> None:
        """`part_crc32s`, if computed in the same pass as `digest`, verify `source` without a second SHA-256."""
        reader: io.RawIOBase
        if part_crc32s:
            reader = PartReader(source, part_crc32s, progress)
        else:
            reader = _VerifyingReader(source, digest, size, progress)
        self.backend.write(get_blob_key(digest), reader, size)

    def get_blob(
        self, digest: str, target: IO[bytes], size: int = 0, progress: ProgressCallback = lambda _: None
    ) -> None:
        writer: Any = _HashingWriter(target, progress)
        self.backend.read(get_blob_key(digest), writer, size)
        if writer.hash.hexdigest() != digest:
            with contextlib.suppress(CortexGridError):  # the reader may lack write access
                self.backend.write(DAMAGED + digest, io.BytesIO(), 0)
            raise StoreError(
                f"{get_blob_key(digest)} in {self.uri} is damaged: it does not match its hash. "
                "Save, import or deploy the same content again to replace it"
            )

    def get_document[T](self, digest: str, kind: type[T]) -> T:
        self.get_blob(digest, data := io.BytesIO())
        return decode_document(data.getvalue(), kind, get_blob_key(digest))

    def write(self, key: str, document: Any) -> None:
        data = encode_document(document)
        self.backend.write(key, io.BytesIO(data), len(data))

    def read[T](self, key: str, kind: type[T]) -> T:
        self.backend.read(key, data := io.BytesIO())
        return decode_document(data.getvalue(), kind, key)

    def read_all[T](self, prefix: str, kind: type[T]) -> dict[str, T]:
        """Return every document under `prefix` by key. Raise StoreError if one cannot be decoded."""
        documents, errors = self.read_all_tolerant(prefix, kind)
        if errors:
            raise StoreError("; ".join(errors.values()))
        return documents

    def read_all_tolerant[T](
        self, prefix: str, kind: type[T], tolerated: type[StoreError] = StoreError
    ) -> tuple[dict[str, T], dict[str, str]]:
        """Return the documents under `prefix`, and an error message for each key that raises `tolerated`.

        An outage of the store still raises ServiceError, since it says nothing about the documents.
        """
        documents: dict[str, T] = {}
        errors: dict[str, str] = {}

        def read_document(key: str) -> None:
            try:
                documents[key] = self.read(key, kind)
            except NotFound:  # deleted since it was listed
                pass
            except tolerated as error:
                errors[key] = str(error)

        keys = [key for key, _, _ in self.backend.list_objects(prefix) if key.endswith(".json")]
        map_in_parallel(read_document, keys)
        return dict(sorted(documents.items())), dict(sorted(errors.items()))

    def check_access(self) -> None:
        """Raise unless this process can write, read, list and delete."""
        key = f"doctor/{uuid.uuid4().hex}.json"
        self.write(key, "probe")
        self.read(key, str)
        list(self.backend.list_objects("doctor/"))
        self.backend.delete(key)

    def set_secret(self, name: str, value: str) -> None:
        if not isinstance(value, str):
            raise InvalidRequest(f"a secret must be a string, not {type(value).__name__}")
        self.write(f"secrets/{check_name('secret name', name)}.json", value)

    def get_secret(self, name: str) -> str:
        try:
            return self.read(f"secrets/{check_name('secret name', name)}.json", str)
        except NotFound:
            raise NotFound(f"there is no secret {name!r}; store it with cg.set_secret({name!r}, ...)") from None
