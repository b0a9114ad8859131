"""Files in a request: multipart forms and their conversion to what a parameter's annotation names."""

from __future__ import annotations

import contextlib
import email.parser
import email.policy
import io
import re
import shutil
import sys
import tempfile
import types
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, get_args, get_origin

from cortexgrid_nb.protocol.codec import Upload
from cortexgrid_nb.runtime.http_error import HTTPError

FILE_KINDS = {"builtins.bytes": "bytes", "PIL.Image": "image", "pandas.DataFrame": "frame"}
MAX_FILE_NAME_BYTES = 200
MAX_FORM_PARTS = 10_000
MAX_PART_HEADER_BYTES = 16_384


def parse_form(body: bytes, content_type: bytes) -> Iterator[tuple[str, str | Upload]]:
    """Yield each field of a multipart form. Starlette's parser needs python-multipart, which a node may lack."""
    parser = email.parser.HeaderParser(policy=email.policy.compat32)
    boundary = parser.parsestr(f"Content-Type: {content_type.decode('latin-1')}").get_boundary()
    if not boundary:
        raise HTTPError(400, "the Content-Type of the multipart form has no boundary")
    _, *parts = (b"\r\n" + body).split(b"\r\n--" + boundary.encode("latin-1"), MAX_FORM_PARTS + 1)
    if not parts or not parts.pop().startswith(b"--"):
        raise HTTPError(400, f"the multipart form is incomplete, or has more than {MAX_FORM_PARTS} parts")
    for part in parts:
        head, separator, data = part.partition(b"\r\n\r\n")
        headers = parser.parsestr(head[:MAX_PART_HEADER_BYTES].decode(errors="replace").lstrip())
        name, file_name = headers.get_param("name", header="content-disposition"), headers.get_filename()
        if not separator or not isinstance(name, str):
            raise HTTPError(400, "a part of the multipart form has no name")
        try:
            yield name, data.decode() if file_name is None else Upload(file_name, data)
        except UnicodeDecodeError:
            yield name, Upload("", data)


def list_alternatives(hint: Any) -> list[Any]:
    """Return the members of a union, without `Annotated` and None."""
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is Annotated:
        return list_alternatives(arguments[0])
    if origin in (typing.Union, types.UnionType):
        return [alternative for argument in arguments for alternative in list_alternatives(argument)]
    return [] if hint is type(None) else [hint]


def find_file_kind(hint: Any) -> str | None:
    """Return "bytes", "image", "frame" or "path" if a file can fill a parameter with this annotation."""
    for alternative in list_alternatives(hint):
        if isinstance(alternative, type):
            name = f"{alternative.__module__.partition('.')[0]}.{alternative.__name__}"
            if kind := "path" if issubclass(alternative, Path) else FILE_KINDS.get(name):
                return kind
    return None


def find_item_hint(hint: Any) -> Any:
    """Return the annotation of the items of a list annotation, or None for any other annotation."""
    for alternative in list_alternatives(hint):
        if getattr(alternative, "__name__", "") in ("list", "List", "tuple", "Sequence", "Iterable"):
            return next(iter(get_args(alternative)), Any)
    return None


class UploadConverter:
    """Owns the temporary files of one request."""

    def __init__(self) -> None:
        self._directories: list[str] = []

    def convert_value(self, value: Any, hint: Any) -> Any:
        """Replace an Upload, or those in a list. Raises ValueError."""
        if type(value) is list and value and type(value[0]) is Upload:
            return [self.convert_value(item, find_item_hint(hint) or Any) for item in value]
        if type(value) is not Upload:
            return value
        kind = find_file_kind(hint)
        if value.path is not None and kind is None:
            return value.path
        if value.data is None:
            raise ValueError(f"{value.path!r} is not a file on the caller's machine")
        match kind:
            case "path":
                return self._write_file(value.name, value.data)
            case "frame":
                return _read_frame(value.name, value.data)
            case None if str in list_alternatives(hint):
                return value.data.decode()
            case None if hint is not Any:
                raise ValueError("a file needs a parameter annotated as bytes, Path, an image or a DataFrame")
        return value.data

    def remove_files(self) -> None:
        while self._directories:
            shutil.rmtree(self._directories.pop(), ignore_errors=True)

    def _write_file(self, name: str, data: bytes) -> Path:
        """Keep the end of the name, since libraries choose a decoder by its suffix."""
        base_name = re.sub(r"[\x00-\x1f]", "_", re.split(r"[/\\]", name)[-1])
        base_name = base_name.encode(errors="replace")[-MAX_FILE_NAME_BYTES:].decode(errors="ignore")
        self._directories.append(directory := tempfile.mkdtemp(prefix="cortexgrid-upload-"))
        path = Path(directory, base_name if base_name.strip(".") else "upload")
        path.write_bytes(data)
        return path


def _read_frame(name: str, data: bytes) -> Any:
    pandas = sys.modules["pandas"]
    if not data.startswith(b"PAR1"):
        return pandas.read_csv(io.BytesIO(data), sep="\t" if name.lower().endswith(".tsv") else ",")
    try:
        with contextlib.suppress(OSError):
            return pandas.read_parquet(io.BytesIO(data))
    except ImportError:
        raise ValueError("reading Parquet needs pyarrow; deploy the model with --pip pyarrow") from None
    raise ValueError("the Parquet file is damaged")
