"""Values between the client and a replica, in binary and as JSON."""

import base64
import dataclasses
import datetime
import decimal
import enum
import importlib.util
import io
import json
import pickle
import tracemalloc
import typing
import uuid
import zoneinfo

import numpy as np
import numpy.typing as npt
import pandas as pd
import pydantic
import pytest
from PIL import Image
from support import skip_unless

from cortexgrid_nb import ModelError
from cortexgrid_nb.protocol import codec
from cortexgrid_nb.runtime.http_error import HTTPError
from cortexgrid_nb.runtime.replica.http.arguments import Arguments
from cortexgrid_nb.runtime.replica.http.results import to_json

ARRAYS = [
    np.arange(6, dtype=">i2").reshape(2, 3).T,
    np.array([np.nan, np.inf, -0.0], "float16"),
    np.empty((0, 3)),
    np.array(1 + 2j),
    np.array(["é", ""]),
    np.array([{"a": 1}, None, "x"], object),
    np.array(["2024-01-01", "NaT"], "datetime64[D]"),
    np.zeros(2, [("a", "i4"), ("b", "f8", (2,))]),
]
FRAMES = [
    pd.DataFrame(),
    pd.DataFrame({"a": pd.array([1, None], "Int32"), "b": pd.array([None, True], "boolean"), 3: [b"x", None]}),
    pd.DataFrame([[1, 2.5]], columns=["same", "same"], index=pd.Index(["r"], name="row")),
    pd.DataFrame([[1, 2]], pd.MultiIndex.from_tuples([("a", 1)]), pd.MultiIndex.from_tuples([("x", 1), ("x", 2)])),
    pd.DataFrame({"bin": pd.cut([1, 5], 2), "took": pd.to_timedelta([1, None], "s")}),
    pd.DataFrame({"month": pd.period_range("2024-01", periods=2, freq="M"), "day": [datetime.date(2024, 1, 1), None]}),
]


def round_trip(value):
    return codec.unpack(codec.pack(value))


@pytest.mark.parametrize("array", ARRAYS, ids=lambda array: str(array.dtype))
def test_arrays(array):
    np.testing.assert_array_equal(decoded := round_trip(array), array, strict=True)
    assert decoded.flags.writeable


@pytest.mark.parametrize("frame", FRAMES)
def test_frames_and_series(frame):
    pd.testing.assert_frame_equal(round_trip(frame), frame)
    for _, column in frame.items():
        pd.testing.assert_series_equal(round_trip(column), column)


@pytest.mark.parametrize("mode", ["RGB", "P", "1", "I;16"])
def test_images(mode):
    def endpoint(x: Image.Image):
        return x

    image = Image.radial_gradient("L").resize((5, 3)).convert(mode)
    from_json = Arguments(endpoint, batched=False).from_json(to_json({"x": image}))["x"]
    for decoded in (round_trip(image), from_json):
        assert (decoded.mode, decoded.convert("RGB").tobytes()) == (mode, image.convert("RGB").tobytes())


@pytest.mark.heavy
def test_tensors_decode_as_arrays():
    skip_unless(importlib.util.find_spec("torch"), "torch is not installed; it is in the `torch` extra")
    import torch

    tensors = [torch.ones(2, requires_grad=True), {"half": torch.tensor(0.5, dtype=torch.bfloat16)}]
    assert repr(round_trip(tensors)) == repr([np.ones(2, "float32"), {"half": np.array(0.5, "float32")}])
    assert json.loads(to_json(tensors)) == [[1, 1], {"half": 0.5}]


def test_values_with_multistep_conversion():
    class Day(enum.Enum):
        FIRST = datetime.date(2024, 1, 1)

    values = [Day.FIRST, np.longdouble(0.5), np.complex64(1j), np.bool_(True)]
    assert round_trip(values) == [datetime.date(2024, 1, 1), 0.5, 1j, True]


def test_plain_values():
    value = {1: 2**80, (1, 2): "\ud800", "at": datetime.datetime(2024, 1, 1, tzinfo=datetime.UTC), None: [b"\0"]}
    assert round_trip(value) == value


def test_json_results():
    @dataclasses.dataclass
    class Picture:
        data: bytes

    frame = pd.DataFrame({"a": [1, 2], "b": [np.nan, 0.5]})
    value = [np.float32(0.5), np.array([[np.nan]]), frame, Picture(b"\xfb\xff"), {"k": (b"\xff",)}]
    expected = [0.5, [[None]], [{"a": 1, "b": None}, {"a": 2, "b": 0.5}], {"data": "+/8="}, {"k": ["/w=="]}]
    assert json.loads(to_json(value)) == expected


class Node(typing.TypedDict):
    weights: np.ndarray
    children: typing.NotRequired[list["Node"]]  # noqa: UP037  (users still quote it)


class Named(typing.Protocol):
    name: str


@pytest.mark.parametrize(
    ("hint", "valid", "expected", "invalid"),
    [
        (Node, {"weights": [1], "children": [{}]}, {"weights": np.array([1]), "children": [{}]}, {}),
        (list[Named] | None, [{"name": "a"}], [{"name": "a"}], 3),
        (npt.NDArray[np.uint8], [255], np.array([255], "uint8"), [256]),
        (dict[int, tuple[str, float]], {"1": ["a", 2]}, {1: ("a", 2.0)}, {"x": []}),
        (typing.Literal["a", "b"], "b", "b", "c"),
        ("datetime.date", "2024-01-31", datetime.date(2024, 1, 31), "2024-01-32"),
    ],
)
def test_annotations_convert_json(hint, valid, expected, invalid):
    def endpoint(x: hint):
        return x

    arguments = Arguments(endpoint, batched=False)
    assert repr(arguments.from_json(json.dumps({"x": valid}).encode())["x"]) == repr(expected)
    with pytest.raises(HTTPError, match="endpoint: x"):
        arguments.from_json(json.dumps({"x": invalid}).encode())


def test_positional_arguments_reach_star_args():
    def endpoint(a: int, /, b: float = 0, *rest, c=3):
        return a, b, rest, c

    arguments = Arguments(endpoint, batched=False)
    assert arguments.call(endpoint, arguments.from_msgpack(codec.pack((["1", 2, "x"], {"c": 4})))) == (
        1,
        2.0,
        ("x",),
        4,
    )
    assert arguments.call(endpoint, arguments.from_json(b'{"a": 1}')) == (1, 0, (), 3)


def test_request_is_never_unpickled(tmp_path):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "opened"), "w")

    def endpoint(x):
        return x

    arguments, payload = Arguments(endpoint, batched=False), pickle.dumps(Payload())
    as_array = codec.pack(([{codec.TAG: "array", "dtype": "|O", "shape": [1], "data": payload[:8]}], {}))
    for decode, body in [
        (arguments.from_msgpack, payload),
        (arguments.from_json, payload),
        (arguments.from_msgpack, as_array),
    ]:
        with pytest.raises(HTTPError):
            decode(body)
    assert not (tmp_path / "opened").exists()


def decode_argument(hint, value, *, binary=False):
    def endpoint(x: hint):
        return x

    arguments = Arguments(endpoint, batched=False)
    if binary:
        return arguments.from_msgpack(codec.pack(([value], {})))["x"]
    return arguments.from_json(json.dumps({"x": value}).encode())["x"]


GROUPS = pd.DataFrame({"id": [7, 7, 2], "v": [1, 3, 5]})


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (pd.Series([7, 7, 7, 2]).value_counts(), {"7": 3, "2": 1}),
        (pd.Series([0, 0, 1]).value_counts(), {"0": 2, "1": 1}),
        (GROUPS.groupby("id").v.mean(), {"2": 5, "7": 2}),
        (GROUPS.groupby("id").mean(), [{"id": 2, "v": 5}, {"id": 7, "v": 2}]),
        (GROUPS[["v"]].groupby(np.array([7, 7, 2])).mean(), [{"index": 2, "v": 5}, {"index": 7, "v": 2}]),
        (GROUPS.v, [1, 3, 5]),
        (pd.Series([1, 2], ["a", "a"]), [{"index": "a", "value": 1}, {"index": "a", "value": 2}]),
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), {"columns": ["a", "a"], "index": [0], "data": [[1, 2]]}),
        (
            [np.inf, np.array([-np.inf, np.nan]), 'a "NaN" Infinity'],
            ["Infinity", ["-Infinity", None], 'a "NaN" Infinity'],
        ),
        ({"a": pd.NaT, "b": [pd.NA], "c": np.datetime64("NaT", "s")}, {"a": None, "b": [None], "c": None}),
        (np.array(["2024-01-01", "NaT"], "M8[D]"), ["2024-01-01", None]),
        (np.array([10**9], "m8[ns]"), ["PT1S"]),
    ],
)
def test_json_result_loses_no_information(value, expected):
    assert json.loads(to_json(value), parse_constant=pytest.fail) == expected


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (["007", None], np.array(["007", None], object)),
        ([1, "a"], np.array([1, "a"], object)),
        ([2**60 + 1, None], np.array([2**60 + 1, None], object)),
        (["007"], np.array(["007"])),
        ([[1, None], ["Infinity", "-Infinity"]], np.array([[1, np.nan], [np.inf, -np.inf]])),
    ],
)
def test_json_array_keeps_item_types(value, expected):
    np.testing.assert_array_equal(decode_argument(np.ndarray, value), expected, strict=True)


@pytest.mark.heavy
def test_json_tensor_dtype_follows_the_annotation():
    skip_unless(importlib.util.find_spec("torch"), "torch is not installed; it is in the `torch` extra")
    import torch

    assert torch.nn.Linear(2, 1)(decode_argument(torch.Tensor, [[1, 1]])).shape == (1, 1)
    assert decode_argument(torch.Tensor, [2**40 + 1]).item() == 2**40 + 1
    assert decode_argument(torch.LongTensor, [1, 2]).dtype is torch.int64
    assert decode_argument(torch.Tensor, np.array([1, 2]), binary=True).dtype is torch.int64
    with pytest.raises(HTTPError, match="do not fit"):
        decode_argument(torch.LongTensor, [1.5])


PARIS = zoneinfo.ZoneInfo("Europe/Paris")


@pytest.mark.parametrize(
    "value",
    [
        datetime.timedelta(-1, 2, 3),
        decimal.Decimal("1.10"),
        1 - 2j,
        uuid.UUID(int=5),
        datetime.datetime(2024, 10, 27, 2, 30, tzinfo=PARIS, fold=1),
        datetime.time(1, tzinfo=PARIS),
        pd.Timestamp("2024-01-01 00:00:00.000000001", tz=PARIS),
        pd.Timedelta(1, "ns"),
    ],
    ids=repr,
)
def test_client_keeps_scalar_types(value):
    assert repr(round_trip(value)) == repr(value)


def test_image_object_keeps_its_exif_orientation():
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (4, 2)).save(photo_file := io.BytesIO(), "JPEG", exif=exif)
    photo = Image.open(photo_file)
    for decoded in (round_trip(photo), Image.open(io.BytesIO(base64.b64decode(json.loads(to_json(photo)))))):
        assert decoded.getexif()[0x0112] == 6


class Upload(pydantic.BaseModel):
    data: bytes = b""
    numbers: list[int] = []


@pytest.mark.parametrize(("hint", "value"), [(bytes, "data/cat"), (list[bytes], ["abcd"]), (Upload, {"data": "abcd"})])
def test_client_string_is_not_decoded_as_bytes(hint, value):
    with pytest.raises(HTTPError, match="valid bytes"):
        decode_argument(hint, value, binary=True)


@pytest.mark.parametrize("binary", [False, True])
@pytest.mark.parametrize("hint", [list[int], list[list[int]], Upload])
def test_validation_stops_at_the_first_invalid_item(hint, binary):
    items = ["a"] * 100_000
    tracemalloc.start()
    try:
        with pytest.raises(HTTPError, match=r"x\.(numbers\.)?0: ") as caught:
            decode_argument(hint, {"numbers": items} if hint is Upload else items, binary=binary)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(caught.value.error["detail"]) == 1
    assert peak_bytes < 10 * 2**20


@pytest.mark.parametrize("type_name", ["KeyError", "FileNotFoundError", "CustomError"])
def test_model_error_can_be_pickled(type_name):
    error = ModelError.create(type_name, "message", "traceback")
    restored = pickle.loads(pickle.dumps(error))
    assert (str(restored), vars(restored), type(restored).__bases__) == (str(error), vars(error), type(error).__bases__)
