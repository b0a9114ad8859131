"""Encodes an endpoint's result as JSON."""

from __future__ import annotations

import base64
import dataclasses
import io
import re
from typing import Any

import pydantic
import pydantic_core

from cortexgrid_nb.protocol import codec

SCALARS = frozenset({type(None), bool, int, float, str})
STRING_OR_NON_FINITE = re.compile(rb'"(?:[^"\\]++|\\.)*+"|NaN|-?Infinity')
NON_FINITE_JSON = {b"NaN": b"null", b"Infinity": b'"Infinity"', b"-Infinity": b'"-Infinity"'}


def to_json(value: Any, *, split_frames: bool = False) -> bytes:
    """Arrays become nested lists, bytes and images (as PNG) base64, NaN null, and infinities strings.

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


def _normalize_value(value: Any) -> Any:
    """Replace what pydantic encodes wrongly: bytes, as URL-safe base64, and `NaT`, which it takes for a datetime."""
    if isinstance(value, bytes | bytearray):
        return base64.b64encode(value).decode()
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
        value.save(image_file := io.BytesIO(), "PNG", exif=value.getexif() or b"")
        return image_file.getvalue()
    if codec.is_instance(value, "pandas", "DataFrame"):
        return _convert_frame(value, split_frames)
    if codec.is_instance(value, "pandas", "Series"):
        return _convert_series(value, split_frames)
    if codec.is_instance(value, "numpy", "ndarray", "datetime64", "timedelta64"):
        return _convert_array(value)
    if codec.is_instance(value, "pandas", "Period", "Interval"):
        return str(value)
    return codec.simplify_value(value)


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
