"""Frames, sparse matrices, files and images reach the method, and the caller, unchanged."""

import asyncio
import base64
import datetime
import io
import os
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pydantic
import pytest
import requests
from PIL import Image
from scipy import sparse
from support.endpoints import serve_endpoints

import cortexgrid_nb as cg
from cortexgrid_nb.bundle.build import build_bundle
from cortexgrid_nb.protocol import codec

LARGE_ID = 1234567890123456789
COLUMNS = {"age": [60, 30], "income": [1e4, 2.5], "id": [LARGE_ID, None], "name": ["é", None]}
FRAMES = {
    "pandas": pd.DataFrame(COLUMNS | {"id": pd.array(COLUMNS["id"], "Int64")}),
    "polars": pl.DataFrame(COLUMNS),
    "lazy": pl.LazyFrame(COLUMNS),
    "arrow": pa.table(COLUMNS),
}
RECORDS = FRAMES["polars"].to_dicts()
MATRIX = np.array([[0, 1.5, 0], [2, 0, 0]], "float32")


class Job(pydantic.BaseModel):
    output: Path


class Model:
    def echo(self, value):
        return value

    def as_pandas(self, frame: pd.DataFrame):
        return frame

    def as_polars(self, frame: pl.DataFrame):
        return frame

    def as_arrow(self, frame: pa.Table):
        return frame

    def as_series(self, column: pl.Series):
        return column

    def as_records(self, rows: list[dict]):
        return rows

    def as_csr(self, matrix: sparse.csr_matrix):
        return matrix

    def as_array(self, matrix: np.ndarray):
        return matrix

    def return_file(self, file: Path, nested: bool = False):
        return {"files": [file]} if nested else file

    def return_job(self, job: Job):
        return job

    def measure_file(self, file: Path):
        return file.stat().st_size

    def measure_image(self, image: Image.Image):
        return image.size

    def draw(self, mode: str):
        return Image.new(mode, (3, 2), 70_000 if mode in ("I", "F") else 0)


@pytest.fixture(scope="module")
def url():
    with serve_endpoints(Model) as url:
        yield url


@pytest.fixture(scope="module")
def client(url):
    return cg.Client(url)


@pytest.mark.parametrize("library", FRAMES)
def test_pandas_parameter_keeps_names_and_dtypes(client, library):
    pd.testing.assert_frame_equal(client.as_pandas(FRAMES[library]), FRAMES["pandas"])


@pytest.mark.parametrize("library", FRAMES)
def test_polars_parameter_keeps_names_and_dtypes(client, library):
    frame = client.as_polars(FRAMES[library])
    assert (frame.schema, frame.to_dicts()) == (FRAMES["polars"].schema, RECORDS)


@pytest.mark.parametrize("library", FRAMES)
def test_arrow_parameter_keeps_values(client, library):
    assert client.as_arrow(FRAMES[library]).to_pylist() == RECORDS


@pytest.mark.parametrize("method", ["as_pandas", "as_polars", "as_arrow"])
def test_frame_round_trips_as_json_records(url, method):
    assert requests.post(f"{url}/{method}", json={"frame": RECORDS}).json() == RECORDS


def test_unannotated_parameter_receives_the_callers_library(client):
    frame = pl.DataFrame({"day": [datetime.date(2024, 1, 1)], "kind": pl.Series(["a"], dtype=pl.Categorical)})
    result = client.echo({"frame": frame})["frame"]
    assert (result.schema, result.rows()) == (frame.schema, frame.rows())


def test_series_keeps_its_name(client):
    assert client.as_series(FRAMES["pandas"]["id"]).equals(FRAMES["polars"]["id"], check_names=True)


def test_polars_frame_fills_a_list_of_records(client):
    assert client.as_records(FRAMES["polars"]) == RECORDS


@pytest.mark.parametrize("kind", [sparse.csr_matrix, sparse.csc_array, sparse.lil_matrix])
def test_sparse_matrix_keeps_its_type(client, kind):
    result = client.echo(kind(MATRIX))
    assert type(result) is kind
    np.testing.assert_array_equal(result.toarray(), MATRIX, strict=True)


def test_sparse_parameter_takes_its_own_json(url):
    entries = requests.post(f"{url}/as_csr", json={"matrix": MATRIX.tolist()}).json()
    assert entries == {"shape": [2, 3], "coords": [[0, 1], [1, 0]], "data": [1.5, 2]}
    assert requests.post(f"{url}/as_csr", json={"matrix": entries}).json() == entries


def test_array_parameter_takes_a_sparse_matrix(client):
    np.testing.assert_array_equal(client.as_array(sparse.coo_array(MATRIX)), MATRIX, strict=True)


@pytest.mark.parametrize("annotation", ["pd.DataFrame", "'list[pd.DataFrame] | None'"])
def test_frame_annotation_makes_its_decoders_requirements(nb, annotation):
    cls = nb.define_class(f"import pandas as pd\nclass Model:\n    def run(self, frame: {annotation}): pass")
    assert {"pyarrow", "clevercsv", "chardet"} <= {item.name for item in build_bundle(cls).manifest.requirements}


def test_client_receives_the_contents_of_a_returned_path(client):
    assert client.return_file(io.BytesIO(b"\0a"), nested=True) == {"files": [b"\0a"]}


def test_http_caller_receives_a_returned_path_as_a_download(url):
    response = requests.post(f"{url}/return_file", files={"file": ("a.png", b"\0a")})
    assert (response.content, response.headers["content-type"]) == (b"\0a", "image/png")


def test_path_field_takes_no_string(url, tmp_path):
    (tmp_path / "private").write_text("on the node")
    response = requests.post(f"{url}/return_job", json={"job": {"output": str(tmp_path / "private")}})
    assert (response.status_code, "not read as a path" in response.text) == (422, True)


def save_rotated_photo(image_format):
    (exif := Image.Exif())[0x0112] = 6
    Image.new("RGB", (64, 32)).save(file := io.BytesIO(), image_format, exif=exif.tobytes())
    return file.getvalue()


def test_uploaded_photo_is_upright(url):
    assert requests.post(f"{url}/measure_image", files={"image": save_rotated_photo("JPEG")}).json() == [32, 64]


def test_heic_photo_is_decoded(url):
    import pillow_heif

    pillow_heif.from_pillow(Image.new("RGB", (64, 32))).save(file := io.BytesIO())
    assert requests.post(f"{url}/measure_image", data=file.getvalue()).json() == [64, 32]


def test_image_may_be_a_data_url(url):
    text = "data:image/jpeg;base64," + base64.b64encode(save_rotated_photo("JPEG")).decode()
    assert requests.post(f"{url}/measure_image", json={"image": text}).json() == [32, 64]


@pytest.mark.parametrize(("mode", "expected"), [("CMYK", (255, 255, 255)), ("HSV", (0, 0, 0)), ("F", 70_000)])
def test_returned_image_of_any_mode_is_encoded(url, mode, expected):
    data = base64.b64decode(requests.post(f"{url}/draw", json={"mode": mode}).json())
    assert Image.open(io.BytesIO(data)).getpixel((0, 0)) == expected


def post_form(url, path):
    def iterate_parts():
        yield b'--b\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n'
        with path.open("rb") as file:
            yield from iter(lambda: file.read(2**16), b"")
        yield b"\r\n--b--\r\n"

    return requests.post(url, iterate_parts(), headers={"Content-Type": "multipart/form-data; boundary=b"})


def post_raw(url, path):
    with path.open("rb") as file:
        return requests.post(url, file)


SENDERS = {
    "raw": lambda url, path: post_raw(f"{url}/measure_file", path).json(),
    "form": lambda url, path: post_form(f"{url}/measure_file", path).json(),
    "client": lambda url, path: cg.Client(url).measure_file(path),
    "async_client": lambda url, path: asyncio.run(cg.AsyncClient(url).measure_file(path)),
}


@pytest.mark.parametrize("sender", SENDERS)
def test_upload_to_a_path_is_not_held_in_memory(url, tmp_path, sender):
    (path := tmp_path / "large").write_bytes(b"small")
    SENDERS[sender](url, path)  # imports what it needs
    os.truncate(path, size := 48 * 2**20)
    tracemalloc.start()
    try:
        assert SENDERS[sender](url, path) == size
        assert tracemalloc.get_traced_memory()[1] < size / 6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("size", range(2**18 - 76, 2**18 - 62, 2))
def test_form_delimiter_across_two_chunks_is_found(url, tmp_path, size):
    (path := tmp_path / "file").write_bytes(data := os.urandom(size))
    assert post_form(f"{url}/return_file", path).content == data


def test_polars_frame_arrives_as_pandas_where_polars_is_not_installed(monkeypatch):
    body = codec.pack(FRAMES["polars"])
    monkeypatch.setitem(sys.modules, "polars", None)
    pd.testing.assert_frame_equal(codec.unpack(body), FRAMES["pandas"])
