"""The binary encoding between `Deployment.client` and a replica: MessagePack, extended with arrays and frames.

Decoding builds plain data only, and never unpickles.
"""

from __future__ import annotations

import dataclasses
import datetime
import decimal
import enum
import fractions
import importlib
import sys
import uuid
import zoneinfo
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import msgpack
import pydantic_core

from cortexgrid_nb.protocol import frames
from cortexgrid_nb.protocol.files import Upload as Upload
from cortexgrid_nb.protocol.files import read_returned_file
from cortexgrid_nb.records import MIB

MEDIA_TYPE = "application/vnd.cortexgrid+msgpack"
MAP_MEDIA_TYPE = f"{MEDIA_TYPE}; map"
FILES_MEDIA_TYPE = f"{MEDIA_TYPE}; files"
STREAM_MEDIA_TYPE = f"{MEDIA_TYPE}; stream"
TAG = "\0cortexgrid"
MAX_REQUEST_BYTES = 512 * MIB
NATIVE = (dict, list, tuple, str, bytes, int, float, type(None))
TEXT_TYPES: dict[str, type] = {
    "complex": complex,
    "decimal": decimal.Decimal,
    "fraction": fractions.Fraction,
    "uuid": uuid.UUID,
}
"""Types whose constructor parses their `str`."""


def pack(value: Any) -> bytes:
    packed: bytes = msgpack.packb(value, default=_to_packable, unicode_errors="surrogatepass")
    return packed


def pack_result(value: Any) -> bytes:
    """Like `pack`, with the contents of each `Path` in place of its name."""
    packed: bytes = msgpack.packb(value, default=_to_packable_result, unicode_errors="surrogatepass")
    return packed


def unpack(data: bytes | bytearray) -> Any:
    return msgpack.unpackb(data, **_UNPACK_OPTIONS)


def create_unpacker() -> Any:
    """Return a decoder for a stream of values."""
    return msgpack.Unpacker(max_buffer_size=0, **_UNPACK_OPTIONS)


def is_instance(value: Any, module: str, *names: str) -> bool:
    """`isinstance`, without importing a library that nothing has used."""
    library = sys.modules.get(module)
    return library is not None and isinstance(value, tuple(getattr(library, name, ()) for name in names))


def simplify_value(value: Any) -> Any:
    """Convert one level of `value` to a type that both the JSON and the MessagePack encoder support."""
    if is_instance(value, "torch", "Tensor"):
        tensor = value.detach().cpu()
        return (tensor.float() if str(tensor.dtype) == "torch.bfloat16" else tensor).numpy()
    if is_instance(value, "numpy", "longdouble"):  # its `item` is itself
        return float(value)
    if is_instance(value, "numpy", "generic") and value.dtype.kind != "c":
        return value.item()
    if hasattr(value, "__array__") and not is_instance(value, "numpy", "ndarray"):
        return value.__array__()
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"{type(value).__name__} objects cannot be sent; use plain data, arrays, frames, images or models")


def _to_packable(value: Any) -> Any:
    """Convert repeatedly: MessagePack calls `default` once per value, and a tensor first becomes an array."""
    while not isinstance(value := _encode_value(value), NATIVE):
        pass
    return value


def _to_packable_result(value: Any) -> Any:
    return read_returned_file(value) if isinstance(value, Path) else _to_packable(value)


def _encode_value(value: Any) -> Any:
    if type(value) is Upload:
        return {TAG: "upload", "fields": (value.name, value.data, value.path)}
    if is_instance(value, "PIL.Image", "Image"):
        palette = value.palette and (value.getpalette(None), value.palette.mode)
        pixels = value.mode, value.size, value.tobytes()
        info = {key: item for key, item in value.info.items() if _is_scalar_or_tuple(item)}
        if exif := value.getexif():
            info["exif"] = exif.tobytes()
        return {TAG: "image", "pixels": pixels, "palette": palette, "info": info, "format": value.format}
    if is_instance(value, "numpy", "ndarray"):
        return _encode_array(value)
    if is_instance(value, "numpy", "datetime64", "timedelta64", "complexfloating"):
        return {TAG: "scalar", "array": sys.modules["numpy"].asarray(value)}
    if "pandas" in sys.modules and (encoded := _encode_pandas(value)):
        return encoded
    if frames.is_sparse(value):
        is_matrix = is_instance(value, "scipy.sparse", "spmatrix")
        return {TAG: "sparse", "format": value.format, "is_matrix": is_matrix} | frames.encode_sparse(value)
    if frames.is_arrow_data(value):
        return {TAG: "arrow"} | frames.encode_arrow(value)
    if isinstance(value, datetime.date | datetime.time):
        kind = "datetime" if isinstance(value, datetime.datetime) else type(value).__name__
        zone = getattr(getattr(value, "tzinfo", None), "key", None)
        return {TAG: kind, "text": value.isoformat(), "zone": zone}
    if isinstance(value, datetime.timedelta):
        return {TAG: "timedelta", "parts": (value.days, value.seconds, value.microseconds)}
    for kind, text_type in TEXT_TYPES.items():
        if isinstance(value, text_type):
            return {TAG: kind, "text": str(value)}
    if isinstance(value, int):
        return {TAG: "int", "text": hex(value)}
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, set | frozenset | range | Iterator):
        return list(value)
    if hasattr(value, "model_dump"):
        return value.model_dump(by_alias=True)
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    try:
        return simplify_value(value)
    except TypeError:
        return pydantic_core.to_jsonable_python(value, fallback=simplify_value)


def _is_scalar_or_tuple(value: Any) -> bool:
    return all(isinstance(item, str | bytes | int | float) for item in (value if type(value) is tuple else [value]))


def _encode_array(array: Any) -> dict[str, Any]:
    numpy = sys.modules["numpy"]
    if is_instance(array, "numpy.ma", "MaskedArray"):
        return {TAG: "masked", "data": array.data, "mask": numpy.ma.getmaskarray(array)}
    if array.dtype.hasobject or array.dtype.kind == "T":
        return {TAG: "objects", "shape": array.shape, "items": array.ravel().tolist()}
    data = numpy.ascontiguousarray(array).reshape(-1).view("uint8").data if array.nbytes else b""
    return {TAG: "array", "dtype": numpy.lib.format.dtype_to_descr(array.dtype), "shape": array.shape, "data": data}


def _encode_pandas(value: Any) -> dict[str, Any] | None:
    pandas = sys.modules["pandas"]
    if isinstance(value, pandas.DataFrame):
        data = [_encode_column(column) for _, column in value.items()]
        return {TAG: "frame", "columns": value.columns, "index": value.index, "data": data}
    if isinstance(value, pandas.Series):
        return {TAG: "series", "name": value.name, "index": value.index, "data": _encode_column(value)}
    if isinstance(value, pandas.RangeIndex):
        return {TAG: "range", "name": value.name, "range": (value.start, value.stop, value.step)}
    if isinstance(value, pandas.MultiIndex):
        return {TAG: "levels", "levels": [value.get_level_values(level) for level in range(value.nlevels)]}
    if isinstance(value, pandas.Index):
        frequency = value.freqstr if isinstance(value, pandas.DatetimeIndex) else None
        return {TAG: "index", "name": value.name, "data": _encode_column(value), "freq": frequency}
    if isinstance(value, pandas.Timestamp):
        zone = getattr(value.tzinfo, "key", None)
        return {TAG: "timestamp", "text": value.isoformat(), "zone": zone, "unit": value.unit}
    if isinstance(value, pandas.Timedelta):
        return {TAG: "duration", "value": value.to_timedelta64()}
    if isinstance(value, pandas.Interval):
        return {TAG: "interval", "bounds": (value.left, value.right, value.closed)}
    if isinstance(value, pandas.Period):
        return {TAG: "period", "parts": (str(value), value.freqstr)}
    if value is pandas.NA or value is pandas.NaT:
        return {TAG: "missing", "name": "NA" if value is pandas.NA else "NaT"}
    return None


def _encode_column(column: Any) -> Any:
    pandas, dtype = sys.modules["pandas"], column.dtype
    if isinstance(dtype, pandas.CategoricalDtype):
        return {TAG: "category", "codes": column.array.codes, "of": dtype.categories, "ordered": dtype.ordered}
    if isinstance(dtype, pandas.DatetimeTZDtype):
        return {TAG: "zoned", "utc": column.array.tz_convert(None).to_numpy(), "zone": str(dtype.tz)}
    if isinstance(dtype, pandas.api.extensions.ExtensionDtype):
        return {TAG: "extension", "dtype": str(dtype), "items": column.to_numpy(object, na_value=None).tolist()}
    return column.to_numpy()


def _decode_value(node: dict[Any, Any]) -> Any:
    kind = node.get(TAG)
    if kind is None:
        return node
    if kind in ("datetime", "date", "time"):
        value = getattr(datetime, kind).fromisoformat(node["text"])
        if zone := _find_zone(node.get("zone")):
            return value.astimezone(zone) if kind == "datetime" else value.replace(tzinfo=zone)
        return value
    if kind == "timedelta":
        return datetime.timedelta(*node["parts"])
    if kind in TEXT_TYPES:
        return TEXT_TYPES[kind](node["text"])
    if kind == "int":
        return int(node["text"], 16)
    if kind == "upload":
        name, data, path = node["fields"]
        return Upload(name, tuple(data) if type(data) is list else data, path)
    if kind == "arrow":
        return frames.decode_arrow(node)
    if kind == "sparse":
        return frames.decode_sparse(node, node["format"], is_matrix=node["is_matrix"])
    if kind == "image":
        image = importlib.import_module("PIL.Image").frombytes(*node["pixels"])
        if node["palette"]:
            image.putpalette(*node["palette"])
        image.info = {key: tuple(item) if type(item) is list else item for key, item in node.get("info", {}).items()}
        image.format = node.get("format")
        return image
    import numpy

    match kind:
        case "array":
            dtype = numpy.lib.format.descr_to_dtype(node["dtype"])
            return numpy.frombuffer(node["data"], dtype).reshape(node["shape"]).copy()
        case "objects":
            return numpy.fromiter(node["items"], object, len(node["items"])).reshape(node["shape"])
        case "masked":
            return numpy.ma.MaskedArray(node["data"], node["mask"])
        case "scalar":
            return node["array"][()]
    return _decode_pandas(kind, node)


def _find_zone(key: str | None) -> zoneinfo.ZoneInfo | None:
    """Return None if this machine lacks the zone. The value then keeps its UTC offset."""
    try:
        return zoneinfo.ZoneInfo(key) if key else None
    except zoneinfo.ZoneInfoNotFoundError:
        return None


def _decode_pandas(kind: str, node: dict[Any, Any]) -> Any:
    import pandas

    name = tuple(node["name"]) if isinstance(node.get("name"), list) else node.get("name")
    match kind:
        case "frame":
            columns = {index: pandas.Series(data, dtype=data.dtype) for index, data in enumerate(node["data"])}
            frame = pandas.DataFrame(columns, index=pandas.RangeIndex(len(node["index"])))
            return frame.set_axis(node["columns"], axis=1).set_axis(node["index"], axis=0)
        case "series":
            return pandas.Series(node["data"], node["index"], node["data"].dtype, name)
        case "range":
            return pandas.RangeIndex(*node["range"], name=name)
        case "levels":
            return pandas.MultiIndex.from_arrays(node["levels"])
        case "index":
            index = pandas.Index(node["data"], node["data"].dtype, name=name)
            return pandas.DatetimeIndex(index, node["freq"]) if node["freq"] else index
        case "category":
            return pandas.Categorical.from_codes(node["codes"], node["of"], node["ordered"])
        case "zoned":
            return pandas.DatetimeIndex(node["utc"], tz="UTC").tz_convert(node["zone"]).array
        case "extension":
            return pandas.array(node["items"], node["dtype"])
        case "timestamp":
            timestamp = pandas.Timestamp(node["text"]).as_unit(node["unit"])
            return timestamp.tz_convert(zone) if (zone := _find_zone(node["zone"])) else timestamp
        case "duration":
            return pandas.Timedelta(node["value"])
        case "interval":
            return pandas.Interval(*node["bounds"])
        case "period":
            return pandas.Period(*node["parts"])
        case "missing":
            return pandas.NA if name == "NA" else pandas.NaT
    raise ValueError(f"unknown kind of value {kind!r}")


def _decode_mapping(pairs: Any) -> Any:
    """Tuples arrive as lists, which cannot be keys."""
    return _decode_value({tuple(key) if type(key) is list else key: value for key, value in pairs})


_UNPACK_OPTIONS = {"object_pairs_hook": _decode_mapping, "strict_map_key": False, "unicode_errors": "surrogatepass"}
