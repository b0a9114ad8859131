"""The storage backend for S3 and compatible servers."""

from __future__ import annotations

import base64
import contextlib
import io
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import IO, Any

import boto3
import urllib3
from boto3.exceptions import Boto3Error
from boto3.s3.transfer import TransferConfig
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError, HTTPClientError, IncompleteReadError
from botocore.handlers import add_expect_header

from cortexgrid_nb.errors import NotFound, ServiceError
from cortexgrid_nb.records import MIB, redact_credentials
from cortexgrid_nb.store.backend import ObjectInfo, PartialUpload
from cortexgrid_nb.store.parts import MAX_PART_COUNT, PART_BYTES, Part, PartReader

MAX_CONCURRENT_PARTS = 4
MAX_CONCURRENT_LARGE_FILES = 2
"""With PART_BYTES and MAX_CONCURRENT_PARTS, this bounds the memory of a transfer."""
SMALL_BODY_BYTES = 64 * 1024
"""A body of this size fits in the socket's buffer, so sending it does not block."""
MAX_READ_ATTEMPTS = 5

# An unreachable server must fail the first request quickly.
_DEFAULT_CONFIG = Config(
    connect_timeout=5,
    read_timeout=60,
    retries={"total_max_attempts": 3, "mode": "standard"},
    max_pool_connections=32,
    parameter_validation=False,
    # Downloaded blobs are verified against their digest.
    request_checksum_calculation="when_required",
    response_checksum_validation="when_required",
)
_UPLOAD_CONFIG = Config(
    # urllib3 applies `connect_timeout` while it sends a body, too.
    connect_timeout=60,
    read_timeout=60,
    retries={"total_max_attempts": 5, "mode": "standard"},
    max_pool_connections=32,
    parameter_validation=False,
    # The server verifies the CRC32 of each part. A signed payload would add a SHA-256 pass on both sides.
    s3={"payload_signing_enabled": False},
)


class S3Backend:
    def __init__(self, uri: str) -> None:
        self.uri = uri
        self._bucket, _, prefix = self.uri.removeprefix("s3://").partition("/")
        self._prefix = f"{prefix}/" if prefix else ""
        self._large_file_semaphore = threading.Semaphore(MAX_CONCURRENT_LARGE_FILES)
        with self._translate_errors(""):
            session = boto3.Session()
            self._client = session.client("s3", config=_DEFAULT_CONFIG)
            self._upload_client = session.client("s3", config=_UPLOAD_CONFIG)
        # `Expect: 100-continue` doubles the round trips of a small file.
        self._client.meta.events.unregister("before-call.s3", add_expect_header)

    def write(self, key: str, source: io.RawIOBase | IO[bytes], size: int) -> None:
        with self._translate_errors(key):
            if size <= PART_BYTES:
                client = self._client if size <= SMALL_BODY_BYTES else self._upload_client
                client.put_object(Bucket=self._bucket, Key=self._prefix + key, Body=source.read())
                return
            if isinstance(source, PartReader):
                with self._large_file_semaphore:
                    self._write_parts(key, source)
                return
            config = TransferConfig(PART_BYTES, MAX_CONCURRENT_PARTS, max(PART_BYTES, size // MAX_PART_COUNT + 1))
            config.max_in_memory_upload_chunks = MAX_CONCURRENT_PARTS
            with self._large_file_semaphore:
                self._upload_client.upload_fileobj(source, self._bucket, self._prefix + key, Config=config)

    def read(self, key: str, target: IO[bytes], size: int = 0) -> None:
        with self._translate_errors(key):
            if size <= PART_BYTES:
                for chunk in self._stream_range(key, 0, None):
                    target.write(chunk)
            else:
                with self._large_file_semaphore:
                    self._read_parts(key, target, size)

    def get_info(self, key: str) -> ObjectInfo | None:
        with contextlib.suppress(NotFound), self._translate_errors(key):
            head = self._client.head_object(Bucket=self._bucket, Key=self._prefix + key)
            return ObjectInfo(key, head["ContentLength"], head["LastModified"].timestamp())
        return None

    def list_objects(self, prefix: str) -> Iterator[ObjectInfo]:
        paginator = self._client.get_paginator("list_objects_v2")
        with self._translate_errors(prefix):
            for page in paginator.paginate(Bucket=self._bucket, Prefix=self._prefix + prefix):
                for row in page.get("Contents", ()):
                    key = row["Key"].removeprefix(self._prefix)
                    yield ObjectInfo(key, row["Size"], row["LastModified"].timestamp())

    def delete(self, key: str) -> None:
        with self._translate_errors(key):
            self._client.delete_object(Bucket=self._bucket, Key=self._prefix + key)

    def list_partial_uploads(self, prefix: str, expected_keys: Iterable[str]) -> list[PartialUpload]:
        paginator = self._client.get_paginator("list_multipart_uploads")

        def list_uploads(key_prefix: str) -> list[PartialUpload]:
            return [
                PartialUpload(row["Key"].removeprefix(self._prefix), row["UploadId"], row["Initiated"].timestamp())
                for page in paginator.paginate(Bucket=self._bucket, Prefix=self._prefix + key_prefix)
                for row in page.get("Uploads", ())
            ]

        # Credentials without s3:ListBucketMultipartUploads can still free blobs.
        with self._translate_errors(prefix), _ignore_error_codes("AccessDenied", "NotImplemented"):
            return list_uploads(prefix) or [upload for key in expected_keys for upload in list_uploads(key)]
        return []

    def abort_upload(self, upload: PartialUpload) -> None:
        with self._translate_errors(upload.key), _ignore_error_codes("NoSuchUpload"):
            self._client.abort_multipart_upload(
                Bucket=self._bucket, Key=self._prefix + upload.key, UploadId=upload.upload_id
            )

    def _write_parts(self, key: str, reader: PartReader) -> None:
        """Send each part with the CRC32 from when the file was hashed. `upload_fileobj` would compute it again."""
        client = self._upload_client
        request = {"Bucket": self._bucket, "Key": self._prefix + key}
        request["UploadId"] = client.create_multipart_upload(**request, ChecksumAlgorithm="CRC32")["UploadId"]

        def upload_part(part_number: int, part: Part) -> dict[str, Any]:
            checksum = base64.b64encode(part.expected_crc32.to_bytes(4)).decode()
            try:
                response = client.upload_part(**request, PartNumber=part_number, Body=part.data, ChecksumCRC32=checksum)
            except ClientError:
                reader.verify_part(part)  # names the cause if the file has changed
                raise
            # Only a server that has verified the checksum returns it.
            if response.get("ChecksumCRC32") != checksum:
                reader.verify_part(part)
                return {"PartNumber": part_number, "ETag": response["ETag"]}
            return {"PartNumber": part_number, "ETag": response["ETag"], "ChecksumCRC32": checksum}

        try:
            with ThreadPoolExecutor(MAX_CONCURRENT_PARTS) as pool:
                futures: list[Future[dict[str, Any]]] = []
                while part := reader.read_part():
                    futures.append(pool.submit(upload_part, len(futures) + 1, part))
                    if len(futures) > MAX_CONCURRENT_PARTS + 1:
                        futures[-MAX_CONCURRENT_PARTS - 2].result()
            client.complete_multipart_upload(**request, MultipartUpload={"Parts": [f.result() for f in futures]})
        except BaseException:
            with contextlib.suppress(BotoCoreError, ClientError):  # `gc` aborts it later
                self._client.abort_multipart_upload(**request)
            raise

    def _stream_range(self, key: str, start: int, last: int | None) -> Iterator[bytes]:
        """Yield bytes `start` to `last` inclusive. botocore retries a request, but not a body that is interrupted."""
        request: dict[str, Any] = {"Bucket": self._bucket, "Key": self._prefix + key}
        offset, failure_count = start, 0
        while True:
            if offset or last is not None:
                request["Range"] = f"bytes={offset}-{'' if last is None else last}"
            response = self._client.get_object(**request)
            try:
                with contextlib.closing(response["Body"]) as body:
                    for chunk in body.iter_chunks(MIB):
                        if offset == start:  # the remainder must come from the same version of the object
                            request["IfMatch"] = response["ETag"]
                        offset += len(chunk)
                        yield chunk
                return
            except (HTTPClientError, IncompleteReadError, urllib3.exceptions.HTTPError, ConnectionError):
                failure_count += 1
                if failure_count >= MAX_READ_ATTEMPTS + (offset - start) // PART_BYTES:
                    raise

    def _read_parts(self, key: str, target: IO[bytes], size: int) -> None:
        """Write in order, so that `target` can hash. `download_fileobj` can deadlock on a target that cannot seek."""

        def fetch_part(start: int) -> list[bytes]:
            with _ignore_error_codes("InvalidRange"):  # a truncated blob, which fails the caller's digest check
                return list(self._stream_range(key, start, start + PART_BYTES - 1))
            return []

        with ThreadPoolExecutor(MAX_CONCURRENT_PARTS) as pool:
            parts: deque[Future[list[bytes]]] = deque()
            for start in range(0, size, PART_BYTES):
                parts.append(pool.submit(fetch_part, start))
                if len(parts) > MAX_CONCURRENT_PARTS:
                    target.writelines(parts.popleft().result())
            for part in parts:
                target.writelines(part.result())

    @contextmanager
    def _translate_errors(self, key: str) -> Iterator[None]:
        try:
            yield
        except ClientError as error:
            if error.response["Error"]["Code"] in ("NoSuchKey", "404"):
                raise NotFound(f"{key} is not in the store at {self.uri}") from error
            raise ServiceError(f"S3 ({self.uri}) refused: {error}") from error
        except (BotoCoreError, Boto3Error, urllib3.exceptions.HTTPError, ConnectionError) as error:
            raise ServiceError(redact_credentials(f"S3 ({self.uri}) cannot be used: {error}")) from None


@contextmanager
def _ignore_error_codes(*codes: str) -> Iterator[None]:
    try:
        yield
    except ClientError as error:
        if error.response["Error"]["Code"] not in codes:
            raise
