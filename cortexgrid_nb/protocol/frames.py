"""Frames and columns of libraries other than pandas, which are sent and converted as Arrow, and sparse matrices."""

from __future__ import annotations

import importlib.util
import sys
from typing import Any

SPARSE_FORMATS = ("bsr", "coo", "csc", "csr", "dia", "dok", "lil")


def get_library_name(value: Any) -> str:
    return type(value).__module__.partition(".")[0]


def is_arrow_data(value: Any) -> bool:
    """Return whether `value` is a frame or a column of polars, pyarrow, or another library that exports Arrow."""
    kind = type(value)
    exports_arrow = hasattr(kind, "__arrow_c_stream__") or hasattr(kind, "__arrow_c_array__")
    is_lazy = get_library_name(value) == "polars" and kind.__name__ == "LazyFrame"
    return is_lazy or (exports_arrow and not isinstance(value, _get_pandas_types()))


def is_column(value: Any) -> bool:
    return not any(hasattr(type(value), name) for name in ("columns", "schema"))


def is_sparse(value: Any) -> bool:
    return "scipy.sparse" in sys.modules and bool(sys.modules["scipy.sparse"].issparse(value))


def encode_arrow(value: Any) -> dict[str, Any]:
    """Polars writes and reads Arrow by itself, so it needs no pyarrow on either side."""
    if get_library_name(value) == "polars":
        return {"library": "polars", "is_column": is_column(value), "data": _write_polars(value)}
    import pyarrow

    table, sink = to_arrow_table(value), pyarrow.BufferOutputStream()
    with pyarrow.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return {"library": "pyarrow", "is_column": is_column(value), "data": memoryview(sink.getvalue()).cast("B")}


def decode_arrow(node: dict[str, Any]) -> Any:
    """Return an object of the sender's library. Where polars is not installed, pandas takes its place."""
    if node["library"] == "polars" and importlib.util.find_spec("polars"):
        frame = importlib.import_module("polars").read_ipc_stream(bytes(node["data"]))
        return frame.to_series() if node["is_column"] else frame
    if not importlib.util.find_spec("pyarrow"):
        raise ValueError(f"{node['library']} is not installed here; annotate the parameter as a frame, or use --pip")
    import pyarrow

    table = pyarrow.ipc.open_stream(node["data"]).read_all()
    table.validate(full=True)
    if node["library"] == "polars":
        return to_pandas(table).iloc[:, 0] if node["is_column"] else to_pandas(table)
    return table.column(0) if node["is_column"] else table


def to_arrow_table(value: Any) -> Any:
    """Convert a frame of any library. A column becomes a table that has only it."""
    import pyarrow

    if get_library_name(value) == "polars":
        return pyarrow.ipc.open_stream(_write_polars(value)).read_all()
    if isinstance(value, _get_pandas_types()):
        frame = value.to_frame("" if value.name is None else value.name) if value.ndim == 1 else value
        has_labels = any(name is not None for name in frame.index.names)
        table = pyarrow.Table.from_pandas(frame.reset_index() if has_labels else frame, preserve_index=False)
        return table.replace_schema_metadata()
    if is_column(value):
        return pyarrow.table({"": value if get_library_name(value) == "pyarrow" else pyarrow.chunked_array(value)})
    return pyarrow.table(value)


def to_pandas(value: Any) -> Any:
    """Integers and booleans with nulls get pandas' nullable dtypes, since floats would round them."""
    import pandas
    import pyarrow

    table = to_arrow_table(value)
    frame = table.to_pandas()
    for name, column in zip(table.column_names, table.columns, strict=True):
        is_exact = pyarrow.types.is_integer(column.type) or pyarrow.types.is_boolean(column.type)
        if is_exact and column.null_count and table.schema.pandas_metadata is None:
            frame[name] = column.to_pandas(types_mapper=pandas.ArrowDtype).convert_dtypes(
                dtype_backend="numpy_nullable"
            )
    return frame.iloc[:, 0].rename(table.column_names[0] or None) if is_column(value) else frame


def list_rows(value: Any, *, as_records: bool) -> list[Any]:
    """Return a frame's rows as dicts or as lists, or a column's items."""
    columns = _list_columns(value)
    if is_column(value):
        return columns[0][1]
    rows = zip(*(items for _, items in columns), strict=True)
    names = [name for name, _ in columns]
    return [dict(zip(names, row, strict=True)) if as_records else list(row) for row in rows]


def list_column_names(frame: Any) -> list[str]:
    is_polars = get_library_name(frame) == "polars"
    return list(frame.collect_schema().names() if is_polars else to_arrow_table(frame).column_names)


def _list_columns(value: Any) -> list[tuple[str, list[Any]]]:
    if get_library_name(value) == "polars":
        return [(column.name, column.to_list()) for column in _collect_polars(value).get_columns()]
    table = to_arrow_table(value)
    return [(name, column.to_pylist()) for name, column in zip(table.column_names, table.columns, strict=True)]


def encode_sparse(matrix: Any) -> dict[str, Any]:
    entries = matrix.tocoo()
    return {"shape": entries.shape, "coords": entries.coords, "data": entries.data}


def decode_sparse(node: dict[str, Any], sparse_format: str, *, is_matrix: bool) -> Any:
    """The constructor of the coordinate format checks every index against the shape."""
    if sparse_format not in SPARSE_FORMATS:
        raise ValueError(f"unknown sparse format {sparse_format!r}")
    try:
        sparse = importlib.import_module("scipy.sparse")
    except ImportError:
        raise ValueError("scipy is not installed here; annotate the parameter as a sparse type, or use --pip") from None
    constructor = sparse.coo_matrix if is_matrix else sparse.coo_array
    return constructor((node["data"], tuple(node["coords"])), shape=tuple(node["shape"])).asformat(sparse_format)


def _get_pandas_types() -> Any:
    pandas = sys.modules.get("pandas")
    return (pandas.DataFrame, pandas.Series) if pandas else ()


def _collect_polars(value: Any) -> Any:
    return value.to_frame() if is_column(value) else value.collect() if hasattr(value, "collect") else value


def _write_polars(value: Any) -> bytes:
    oldest = sys.modules["polars"].CompatLevel.oldest()
    data: bytes = _collect_polars(value).write_ipc_stream(None, compat_level=oldest).getvalue()
    return data
