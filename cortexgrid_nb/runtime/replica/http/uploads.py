"""Files in a request: their conversion to what a parameter's annotation names."""

from __future__ import annotations

import io
import re
import tempfile
import types
import typing
from dataclasses import replace
from pathlib import Path
from typing import IO, Annotated, Any, get_args, get_origin

from cortexgrid_nb.bundle.annotation_packages import find_annotation_kind
from cortexgrid_nb.protocol.files import FileSpan, Upload
from cortexgrid_nb.runtime.replica.http.multipart import parse_form as parse_form
from cortexgrid_nb.runtime.replica.http.tables import read_table

MAX_FILE_NAME_BYTES = 200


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
        if (kind := find_annotation_kind(alternative)) in ("bytes", "image", "frame", "path"):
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
        self._files: list[Any] = []
        self.attachments = FileSpan(io.BytesIO(), 0, 0)
        """The files that follow a call's MessagePack."""

    def create_spool(self, max_memory_bytes: int) -> IO[bytes]:
        """Return a file that moves to the disk when it outgrows `max_memory_bytes`."""
        self._files.append(spool := tempfile.SpooledTemporaryFile(max_memory_bytes))  # noqa: SIM115
        return spool

    def convert_value(self, value: Any, hint: Any) -> Any:
        """Replace an Upload, or those in a list. Raises ValueError."""
        if type(value) is list and value and type(value[0]) is Upload:
            return [self.convert_value(item, find_item_hint(hint) or Any) for item in value]
        if type(value) is not Upload:
            return value
        kind = find_file_kind(hint)
        if value.path is not None and kind is None:
            return value.path
        if isinstance(value.data, tuple):
            value = replace(value, data=self._find_attachment(*value.data))
        match kind:
            case "path":
                return self._write_file(value)
            case "frame":
                return read_table(value.read_bytes())
            case None if str in list_alternatives(hint):
                return value.read_bytes().decode()
            case None if hint is not Any:
                raise ValueError("a file needs a parameter annotated as bytes, Path, an image or a DataFrame")
        return value.read_bytes()

    def remove_files(self) -> None:
        while self._files:
            self._files.pop().__exit__(None, None, None)

    def _find_attachment(self, offset: Any = None, size: Any = None, *_: Any) -> FileSpan:
        if not (type(offset) is type(size) is int and 0 <= offset <= offset + size <= self.attachments.size):
            raise ValueError("the request does not hold the file")
        return replace(self.attachments, start=self.attachments.start + offset, size=size)

    def _write_file(self, upload: Upload) -> Path:
        """Keep the end of the name, since libraries choose a decoder by its suffix."""
        base_name = re.sub(r"[\x00-\x1f]", "_", re.split(r"[/\\]", upload.name)[-1])
        base_name = base_name.encode(errors="replace")[-MAX_FILE_NAME_BYTES:].decode(errors="ignore")
        directory = tempfile.TemporaryDirectory(prefix="cortexgrid-upload-", ignore_cleanup_errors=True)
        self._files.append(directory)
        path = Path(directory.name, base_name if base_name.strip(".") else "upload")
        with path.open("wb") as file:
            file.writelines(upload.iterate_chunks())
        return path
