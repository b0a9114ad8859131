"""What the fields of the Try it form send, and what they put in the curl command."""

from pathlib import Path, PurePath

import numpy as np
import pytest

from cortexgrid_nb.notebook.widgets import try_form
from cortexgrid_nb.notebook.widgets.panel import close_widget


@pytest.fixture
def create_field(monkeypatch):
    monkeypatch.setattr(try_form, "_get_notebook_scope", lambda: {"rows": [3, 4, 5], "photo": b"pixels"})
    field = try_form._ArgumentField("value")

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
        ("str", "rows", "rows"),
        ("str", "$rows", [3, 4, 5]),
        ("Literal['rows']", "rows", "rows"),
        ("bytes", "photo", b"pixels"),
        ("pd.DataFrame", "table.csv", Path("table.csv")),
        ("pd.DataFrame", '[{"a": 1}]', [{"a": 1}]),
        ("list[Path]", "a.txt", [Path("a.txt")]),
        ("Path", "~absent-user/a.txt", Path("~absent-user/a.txt")),
    ],
)
def test_text_is_parsed_by_annotation(create_field, annotation, text, expected):
    assert create_field(annotation, text).parse_value() == expected


@pytest.mark.parametrize("annotation", ["Path", "pd.DataFrame", "bytes"])
def test_upload_is_sent_as_a_named_file(create_field, annotation):
    field = create_field(annotation, "")
    upload = {"name": "a.csv", "type": "", "size": 2, "content": memoryview(b"a\n"), "last_modified": 0}
    field.upload.set_state({"value": [upload]})
    file = field.parse_value()
    assert (file.name, file.read(), field.parse_curl_value({})) == ("a.csv", b"a\n", PurePath("a.csv"))


@pytest.mark.parametrize("text", ["rows[:2]", "$rows"])
def test_curl_command_has_the_last_value_of_an_expression_and_never_its_text(create_field, text):
    field = create_field("np.ndarray", text)
    assert field.parse_curl_value({"value": np.array([3, 4])}) == [3, 4]
    with pytest.raises(KeyError):
        field.parse_curl_value({})
