"""Converts request values to the arrays, frames and images that annotations name."""

from __future__ import annotations

import base64
import functools
import math
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, get_args, get_origin

from pydantic import ValidationInfo

from cortexgrid_nb.bundle.annotation_packages import find_annotation_kind
from cortexgrid_nb.protocol import codec, frames
from cortexgrid_nb.runtime.replica.http.images import decode_image
from cortexgrid_nb.runtime.replica.http.tables import create_frame

Converter = Callable[[Any, ValidationInfo], Any]
NON_FINITE_VALUES = {None: math.nan, "Infinity": math.inf, "-Infinity": -math.inf}
"""How JSON results write these values."""
FILE_HINT = (
    "; a string is not read as a path. Pass a Path or an open file to the client; "
    "over HTTP, use curl -F NAME=@FILE, or base64 in JSON"
)
ABSTRACT_DTYPES = ("floating", "integer", "number", "generic", "Any")


def find_converter(hint: Any) -> Converter | None:
    origin = get_origin(hint) or hint
    library, name = getattr(origin, "__module__", "").partition(".")[0], getattr(origin, "__name__", "")
    if library == "numpy" and name in ("ndarray", "NDArray"):
        last_argument = get_args(hint)[-1] if get_args(hint) else None
        dtype = get_args(last_argument)[0] if get_args(last_argument) else last_argument
        is_abstract = not isinstance(dtype, type) or dtype.__name__ in ABSTRACT_DTYPES
        return functools.partial(_to_array, dtype=None if is_abstract else dtype)
    if library == "torch" and name.endswith("Tensor"):
        return functools.partial(_to_tensor, dtype=None if name == "Tensor" else origin.dtype)
    match find_annotation_kind(origin):
        case "path":
            return to_path
        case "image":
            return to_image
        case "sparse":
            return functools.partial(_to_sparse, kind=origin)
        case "frame" | "column" as kind if library == "pandas":
            return _to_frame if kind == "frame" else _to_series
        case "frame" | "column":
            return functools.partial(_to_arrow_data, kind=origin)
    return None


def to_path(value: Any, _info: ValidationInfo) -> Path:
    """Only an upload gives a Path. A string would let a caller name any file of the replica's node."""
    if not isinstance(value, Path):
        raise ValueError(
            "expected a file; a string is not read as a path. Pass a Path or an open file to the client, or use "
            "curl -F NAME=@FILE. For the name of a file on the node, annotate the parameter as str"
        )
    return value


def to_image(value: Any, _info: ValidationInfo) -> Any:
    images = sys.modules["PIL.Image"]
    if isinstance(value, images.Image):
        return value
    try:
        # A browser's `toDataURL` and `readAsDataURL` put a media type before the base64.
        text = re.sub(r"^data:[^,]*;base64,", "", value) if isinstance(value, str) else None
        return decode_image(value if text is None else base64.urlsafe_b64decode(text))
    except (OSError, EOFError, SyntaxError, TypeError, ValueError, images.DecompressionBombError) as error:
        raise ValueError(f"expected an image file{FILE_HINT if isinstance(value, str) else ''}") from error


def _to_array(value: Any, _info: ValidationInfo, *, dtype: Any = None) -> Any:
    import numpy

    if isinstance(value, str | dict) or value is None:
        raise ValueError("expected an array, as nested lists")
    value = _to_dense(value)
    array = _convert_lists(value) if isinstance(value, list) else numpy.asanyarray(value)
    if dtype is None:
        return array
    try:
        with numpy.errstate(invalid="ignore"):
            cast = array.astype(dtype, copy=False)
    except (TypeError, OverflowError) as error:
        raise ValueError(f"the values do not fit {numpy.dtype(dtype)}") from error
    if cast.dtype.kind in "iub" and not numpy.array_equal(cast, array):
        raise ValueError(f"the values do not fit {cast.dtype}")
    return cast


def _to_dense(value: Any) -> Any:
    if not frames.is_sparse(value):
        return value
    if math.prod(value.shape) * value.dtype.itemsize > codec.MAX_REQUEST_BYTES:
        raise ValueError(f"a sparse {value.shape} is too large to make dense; annotate the parameter as a sparse type")
    return value.toarray()


def _to_sparse(value: Any, info: ValidationInfo, *, kind: type) -> Any:
    """JSON gives nested lists, or an object of `shape`, `coords` and `data`."""
    sparse = sys.modules["scipy.sparse"]
    try:
        if isinstance(value, dict):
            value = frames.decode_sparse(value, "coo", is_matrix=False)
        elif not frames.is_sparse(value):
            value = sparse.csr_array(_to_array(value, info))
        concrete_kind = {sparse.spmatrix: sparse.csr_matrix, sparse.sparray: sparse.csr_array}.get(kind, kind)
        return value if isinstance(value, kind) else concrete_kind(value)
    except (KeyError, TypeError) as error:
        raise ValueError(
            f"expected nested lists of numbers, or an object of shape, coords and data: {error}"
        ) from error


def _to_arrow_data(value: Any, info: ValidationInfo, *, kind: type) -> Any:
    """Convert to a frame or a column of polars or pyarrow."""
    if isinstance(value, kind):
        return value
    is_frame = find_annotation_kind(kind) == "frame"
    if not frames.is_arrow_data(value) or frames.is_column(value) == is_frame:
        value = _to_frame(value, info) if is_frame else _to_series(value, info).reset_index(drop=True)
    try:
        table = frames.to_arrow_table(value)
    except (TypeError, NotImplementedError, OverflowError) as error:
        raise ValueError(f"a column has no Arrow type: {error}") from error
    if kind.__module__.startswith("pyarrow"):
        return table if is_frame else table.column(0).combine_chunks() if kind.__name__ == "Array" else table.column(0)
    frame = sys.modules["polars"].DataFrame(table)
    if not is_frame:
        return frame.to_series().rename(table.column_names[0])
    return frame.lazy() if kind.__name__ == "LazyFrame" else frame


def _convert_lists(lists: list[Any]) -> Any:
    """Return an array that keeps each item's type, where NumPy would turn numbers into strings."""
    import numpy

    objects = numpy.array(lists, object)
    item_types = set(map(type, objects.ravel().tolist()))
    if list in item_types:
        raise ValueError("expected an array, but the nested lists differ in length")
    if item_types <= {bool, int, float} or (item_types == {str} and not _is_numeric(objects.ravel())):
        return numpy.array(lists)
    if _is_numeric(objects.ravel()):
        return numpy.array([NON_FINITE_VALUES.get(item, item) for item in objects.flat], float).reshape(objects.shape)
    return objects if item_types & {str, type(None), dict} else numpy.array(lists)


def _is_numeric(items: Any) -> bool:
    """Return whether every item is a number that a float holds exactly, or JSON's form of NaN or an infinity."""
    return all(
        type(item) is float
        or (type(item) is int and abs(item) <= 2**53)
        or (isinstance(item, str | None) and item in NON_FINITE_VALUES)
        for item in items
    )


def _to_tensor(value: Any, info: ValidationInfo, *, dtype: Any) -> Any:
    """JSON does not distinguish 1 from 1.0, so without `dtype` its numbers get torch's default dtype."""
    torch = sys.modules["torch"]
    try:
        if info.mode == "json" and isinstance(value, list):
            source = torch.as_tensor(_convert_lists(value))
            target_dtype = dtype or (torch.bool if source.dtype is torch.bool else torch.get_default_dtype())
        else:
            source = torch.as_tensor(_to_array(value, info) if frames.is_arrow_data(value) else _to_dense(value))
            target_dtype = dtype or source.dtype
    except (TypeError, RuntimeError) as error:
        raise ValueError(str(error)) from error
    tensor = source.to(target_dtype)
    is_rounded_float = source.is_floating_point() and tensor.is_floating_point()
    if tensor is source or is_rounded_float or torch.equal(tensor.to(source.dtype), source):
        return tensor
    if dtype is None:  # integers that the default dtype would round
        return source
    raise ValueError(f"the values do not fit {dtype}")


def _to_frame(value: Any, info: ValidationInfo) -> Any:
    pandas = sys.modules["pandas"]
    value = frames.to_pandas(value) if frames.is_arrow_data(value) else _to_dense(value)
    if isinstance(value, pandas.DataFrame):
        return value
    if isinstance(value, str):
        raise ValueError("expected a table, not a string; to send a CSV or Parquet file, pass a Path to the client")
    frame = create_frame(value)
    if info.mode == "json":
        for index, dtype in enumerate(frame.dtypes):
            if dtype.kind == "O":
                frame.isetitem(index, _restore_infinities(frame.iloc[:, index]))
    return frame


def _to_series(value: Any, info: ValidationInfo) -> Any:
    pandas = sys.modules["pandas"]
    if isinstance(value, str):
        raise ValueError("expected a table, not a string; to send a CSV or Parquet file, pass a Path to the client")
    value = frames.to_pandas(value) if frames.is_arrow_data(value) else value
    is_split = isinstance(value, dict) and value.keys() == {"index", "data"} and isinstance(value["data"], list)
    series = pandas.Series(**value) if is_split else pandas.Series(value)
    return _restore_infinities(series) if info.mode == "json" and series.dtype.kind == "O" else series


def _restore_infinities(column: Any) -> Any:
    items = column.tolist()
    return column.astype(float) if _is_numeric(items) and str in map(type, items) else column
