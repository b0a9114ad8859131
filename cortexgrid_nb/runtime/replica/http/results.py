"""Encodes an endpoint's result as JSON."""

from __future__ import annotations

import base64
import dataclasses
import mimetypes
import re
from pathlib import Path
from typing import Any
from urllib.parse import quote

import pydantic
import pydantic_core
from starlette.responses import Response

from cortexgrid_nb.protocol import codec, frames
from cortexgrid_nb.protocol.files import read_returned_file
from cortexgrid_nb.runtime.replica.http.images import encode_image

SCALARS = frozenset({type(None), bool, int, float, str})
STRING_OR_NON_FINITE = re.compile(rb'"(?:[^"\\]++|\\.)*+"|NaN|-?Infinity')
NON_FINITE_JSON = {b"NaN": b"null", b"Infinity": b'"Infinity"', b"-Infinity": b'"-Infinity"'}


def to_json(value: Any, *, split_frames: bool = False) -> bytes:
    """Arrays become nested lists, bytes, files and images base64, NaN null, and infinities strings.

    A frame becomes a list of records, or with `split_frames` an object of `columns`, `index` and `data`.
    """

    def convert_unknown(item: Any) -> Any:
        plain = _to_builtin(item, split_frames)
        is_numeric = codec.is_instance(item, "numpy", "ndarray") and item.dtype.kind in "biuf"
        return plain if is_numeric else _normalize_value(plain)

    text = pydantic_core.to_json(
        _normalize_value(value), bytes_mode="base64", inf_nan_mode="constants", fallback=convert_unknown
    )
    if b"NaN" in text or b"Infinity" in text:
        return STRING_OR_NON_FINITE.sub(lambda match: NON_FINITE_JSON.get(match[0], match[0]), text)
    return text


def create_file_response(path: Path) -> Response:
    """The file is read at once, since the model's next call may write to the same path."""
    headers = {"content-disposition": f"attachment; filename*=utf-8''{quote(path.name, errors='replace')}"}
    media_type, compression = mimetypes.guess_file_type(path)
    media_type = media_type if media_type and not compression else "application/octet-stream"
    return Response(read_returned_file(path), headers=headers, media_type=media_type)


def _normalize_value(value: Any) -> Any:
    """Replace what pydantic encodes wrongly: bytes, as URL-safe base64, and `NaT`, which it takes for a datetime."""
    if isinstance(value, bytes | bytearray):
        return base64.b64encode(value).decode()
    if isinstance(value, Path):
        return _normalize_value(read_returned_file(value))
    if isinstance(value, dict) and not SCALARS.issuperset(map(type, value.values())):
        return {key: _normalize_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset) and not SCALARS.issuperset(map(type, value)):
        return list(map(_normalize_value, value))
    if hasattr(type(value), "__dataclass_fields__"):
        return {field.name: _normalize_value(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, pydantic.BaseModel):
        return _normalize_value(value.model_dump(by_alias=True))
    return None if type(value).__name__ in ("NaTType", "NAType") else value


def _to_builtin(value: Any, split_frames: bool) -> Any:
    if codec.is_instance(value, "PIL.Image", "Image"):
        return encode_image(value)
    if frames.is_sparse(value):
        return frames.encode_sparse(value)
    if frames.is_arrow_data(value):
        return _convert_arrow_data(value, split_frames)
    if codec.is_instance(value, "pandas", "DataFrame"):
        return _convert_frame(value, split_frames)
    if codec.is_instance(value, "pandas", "Series"):
        return _convert_series(value, split_frames)
    if codec.is_instance(value, "numpy", "ndarray", "datetime64", "timedelta64"):
        return _convert_array(value)
    if codec.is_instance(value, "pandas", "Period", "Interval"):
        return str(value)
    return codec.simplify_value(value)


def _convert_arrow_data(value: Any, split: bool) -> Any:
    if frames.is_column(value) or (not split and _has_unique_json_keys(frames.list_column_names(value))):
        return frames.list_rows(value, as_records=True)
    rows = frames.list_rows(value, as_records=False)
    return {"columns": frames.list_column_names(value), "index": list(range(len(rows))), "data": rows}


def _convert_array(array: Any) -> Any:
    import numpy

    if array.dtype.kind == "M":
        texts = numpy.array(array.astype(str), object)
        texts[numpy.isnat(array)] = None
        return texts.tolist()
    # `tolist` gives integers, not durations, for units below a microsecond.
    return (array.astype("m8[us]") if array.dtype.kind == "m" else array).tolist()


def _has_default_index(value: Any) -> bool:
    """Return whether the row labels are only positions. Those of `value_counts` never are."""
    index = value.index
    is_counts = value.ndim == 1 and isinstance(value.name, str) and value.name in ("count", "proportion")
    if index.names != [None] or is_counts:
        return False
    return len(index) == 0 or (index.dtype.kind == "i" and index.tolist() == list(range(len(index))))


def _has_unique_json_keys(labels: Any) -> bool:
    return len(set(map(str, labels))) == len(labels)


def _replace_missing(value: Any) -> Any:
    return value.astype(object).where(value.notna(), None)


def _convert_frame(frame: Any, split: bool) -> Any:
    if not split:
        with_labels = frame if _has_default_index(frame) else frame.reset_index(allow_duplicates=True)
        if _has_unique_json_keys(with_labels.columns):
            return _replace_missing(with_labels).to_dict("records")
    rows = _replace_missing(frame).to_numpy().tolist()
    return {"columns": frame.columns.tolist(), "index": frame.index.tolist(), "data": rows}


def _convert_series(series: Any, split: bool) -> Any:
    values = _replace_missing(series).tolist()
    if split:
        return {"index": series.index.tolist(), "data": values}
    if _has_default_index(series):
        return values
    if series.index.nlevels == 1 and _has_unique_json_keys(series.index):
        return dict(zip(series.index.tolist(), values, strict=True))
    return _convert_frame(series.to_frame("value" if series.name is None else series.name), split=False)
