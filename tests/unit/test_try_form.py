"""What the fields of the Try it form send, what they put in the snippets, and how results are shown."""

import base64
import io
import re
from pathlib import Path, PurePath

import numpy as np
import pytest
from PIL import Image

import cortexgrid_nb as cg
from cortexgrid_nb.notebook.widgets import argument_field
from cortexgrid_nb.notebook.widgets.call_results import render_result
from cortexgrid_nb.notebook.widgets.panel import close_widget


@pytest.fixture
def scope():
    return {"rows": [3, 4, 5], "photo": b"pixels", "X": np.array([[1, 2], [3, 4]])}


@pytest.fixture
def create_field(monkeypatch, tmp_path, scope):
    monkeypatch.chdir(tmp_path)
    Path("a.csv").touch()
    monkeypatch.setattr(argument_field, "get_notebook_scope", lambda: scope)
    field = argument_field.ArgumentField("value")

    def create_field(annotation, text):
        field.set_parameter(annotation, False)
        field.text.value = text
        return field

    yield create_field
    close_widget(field.box)


@pytest.mark.parametrize(
    ("annotation", "text", "expected"),
    [
        ("list[int]", "rows[:2]", [3, 4]),
        ("", "rows[:2]", [3, 4]),
        ("list[int]", "[rows[0]]", [3]),
        ("list[int]", "list(rows[:2])", [3, 4]),
        ("list[int]", "$rows[:2]", [3, 4]),
        ("dict", "{'on': true, 'n': rows[0]}", {"on": True, "n": 3}),
        ("str", "rows", "rows"),
        ("str", "$5 off", "$5 off"),
        ("str", "$rows", [3, 4, 5]),
        ("Literal['rows']", "rows", "rows"),
        ("bytes", "photo", b"pixels"),
        ("pd.DataFrame", "a.csv", Path("a.csv")),
        ("pd.DataFrame", '[{"a": 1}]', [{"a": 1}]),
        ("list[Path]", "a.csv", [Path("a.csv")]),
    ],
)
def test_text_is_parsed_by_one_rule(create_field, annotation, text, expected):
    assert create_field(annotation, text).capture_value()() == expected


def test_misspelt_name_is_reported_as_such(create_field):
    with pytest.raises(cg.InvalidRequest, match="value: NameError: name 'rowz'"):
        create_field("list[int]", "rowz").capture_value()()


def test_preview_describes_the_value(create_field):
    assert "sends ndarray of shape (1, 2)" in create_field("", "X[:1]").preview.value


def test_preview_runs_no_call(create_field, scope):
    create_field("", "rows.pop()")
    assert scope["rows"] == [3, 4, 5]


def test_cleared_field_is_not_refilled(create_field):
    field = create_field("float", "")
    field.show_example(0.1)
    field.text.value = ""
    field.show_example(0.1)
    assert field.text.value == ""


def test_snippet_follows_the_field_and_not_the_last_call(create_field):
    create_field("", "list(X[:1])").capture_value()()
    assert create_field("", "X[1]").find_snippet_value() == [3, 4]
    with pytest.raises(LookupError):
        create_field("", "list(X[1:])").find_snippet_value()


def test_call_is_refused_until_the_upload_is_complete(create_field):
    field = create_field("Path", "")
    field.upload._handle_custom_msg({"event": "start", "id": 1, "files": [{"name": "b.csv", "size": 2}]}, [])
    with pytest.raises(cg.InvalidRequest, match="still uploading"):
        field.capture_value()
    field.upload._handle_custom_msg({"event": "chunk", "id": 1}, [memoryview(b"b\n")])
    assert (field.capture_value()().read_bytes(), field.find_snippet_value()) == (b"b\n", PurePath("b.csv"))


@pytest.mark.parametrize("pixels", [np.array([[1000, 3000]], "uint16"), np.array([[0.1, 0.3]], "float32")])
def test_image_with_wide_pixels_is_scaled_to_its_range(pixels):
    data = re.search(r'base64,([^"]+)', render_result(Image.fromarray(pixels)))[1]
    assert np.asarray(Image.open(io.BytesIO(base64.b64decode(data))).convert("L")).tolist() == [[0, 255]]


def test_images_inside_a_result_are_shown():
    assert render_result({"masks": [Image.new("L", (2, 2))] * 2}).count("<img") == 2


@pytest.mark.parametrize("result", ["one\n<two>", {"text": "one\n<two>"}])
def test_text_is_shown_as_text(result):
    assert "one\n&lt;two&gt;" in render_result(result)


def test_bytes_have_a_download_link():
    assert re.search(r'download="result.bin" href="[^"]*,AAE="', render_result(b"\0\1"))
