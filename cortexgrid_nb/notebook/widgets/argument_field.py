"""One parameter in the Try it form: its text or its uploaded files, and a line that says what will be sent."""

import contextlib
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import PurePath
from typing import Any

import ipywidgets as widgets
from IPython.core.getipython import get_ipython

from cortexgrid_nb.calling.curl import FILE_ANNOTATION
from cortexgrid_nb.calling.examples import MAX_EXAMPLE_BYTES
from cortexgrid_nb.errors import InvalidRequest
from cortexgrid_nb.notebook.render import render
from cortexgrid_nb.notebook.widgets import call_values
from cortexgrid_nb.notebook.widgets.elements import FileField, TextField
from cortexgrid_nb.notebook.widgets.panel import create_row, set_visible


def get_notebook_scope() -> dict[str, Any]:
    shell: Any = get_ipython()
    return shell.user_ns if shell else {}


class ArgumentField:
    def __init__(self, name: str) -> None:
        self.text, self.upload = TextField(description=name), FileField(self._on_upload_change)
        self.preview = widgets.HTML()
        self.box = create_row(self.text, self.upload, self.preview)
        self._annotation, self._is_optional = "", False
        self._example_text: str | None = ""
        """None once the user has edited the field."""
        self._last_sent: dict[str, Any] = {}
        """By text, the value of the last call."""
        self.text.observe(lambda _: self._on_text_change(), "value")

    def set_parameter(self, annotation: str, is_optional: bool) -> None:
        self._annotation, self._is_optional = annotation, is_optional
        if is_file := call_values.accepts_file(annotation):
            hint = "a file's path, or an expression"
        elif annotation in call_values.TEXT_ANNOTATIONS:
            hint = "text, or $expression"
        else:
            hint = f"{annotation or 'any value'}, as Python or JSON"
        self.text.placeholder = hint + (" (optional)" if is_optional else "")
        self.upload.multiple = self._takes_list
        set_visible(self.upload, is_file)
        self._show_preview()

    @property
    def is_omitted(self) -> bool:
        return not self.text.value and (self._is_optional or self._annotation not in call_values.TEXT_ANNOTATIONS)

    def show_example(self, value: Any) -> None:
        if self._example_text is not None and not FILE_ANNOTATION.search(self._annotation):
            with contextlib.suppress(TypeError, ValueError):
                self._example_text = call_values.format_argument(value, self._annotation)
                self.text.value = self._example_text

    def capture_value(self) -> Callable[[], Any]:
        """Return a function that evaluates what the field holds now. Both raise InvalidRequest."""
        text, self._example_text = self.text.value, None
        with self._name_errors():
            paths = self._get_uploaded_paths()

        def evaluate() -> Any:
            with self._name_errors():
                value = self._parse_value(text, paths, pure_only=False)
            self._last_sent = {text: value}
            self._show_preview()
            return value

        return evaluate

    def find_snippet_value(self) -> Any:
        """Return paths or a JSON value. Raise LookupError if the field has none that a snippet can hold."""
        try:
            uploaded = [PurePath(path.name) for path in self._get_uploaded_paths()]
            value = self._parse_value(self.text.value, uploaded, pure_only=True)
        except call_values.HasSideEffects:
            value = self._last_sent[self.text.value]
        except InvalidRequest:
            raise LookupError from None
        items = value if isinstance(value, list) else [value]
        if items and all(isinstance(item, PurePath) for item in items):
            return value
        size = getattr(value, "size", 0)
        if not FILE_ANNOTATION.search(self._annotation) and not (isinstance(size, int) and size > MAX_EXAMPLE_BYTES):
            with contextlib.suppress(TypeError, ValueError):
                if len(text := call_values.format_argument(value, "")) <= MAX_EXAMPLE_BYTES:
                    return json.loads(text)
        raise LookupError

    @property
    def _takes_list(self) -> bool:
        return bool(call_values.LIST_ANNOTATION.match(self._annotation))

    @contextlib.contextmanager
    def _name_errors(self) -> Iterator[None]:
        try:
            yield
        except InvalidRequest as error:
            raise InvalidRequest(f"{self.text.description}: {error}") from None

    def _get_uploaded_paths(self) -> Sequence[PurePath]:
        return self.upload.get_paths() if self.upload.label else []

    def _parse_value(self, text: str, paths: Sequence[PurePath], *, pure_only: bool) -> Any:
        if paths:
            return list(paths) if self._takes_list else paths[0]
        value = call_values.parse_argument(text, self._annotation, get_notebook_scope(), pure_only=pure_only)
        return [value] if isinstance(value, PurePath) and self._takes_list else value

    def _on_text_change(self) -> None:
        if self.text.value != self._example_text:
            self._example_text = None
        if self.text.value != self.upload.label:
            self.upload.clear()
        self._show_preview()

    def _on_upload_change(self) -> None:
        self.text.value = self.upload.label
        self._show_preview()

    def _show_preview(self) -> None:
        text, has_failed = self.text.value, False
        try:
            value = self._parse_value(text, self._get_uploaded_paths(), pure_only=True) if text else text
            note = "" if value is text else f"sends {call_values.describe_argument(value)}"
        except call_values.HasSideEffects:
            note = "sends the expression's value, computed on Call"
            if text in self._last_sent:
                note += f"; last {call_values.describe_argument(self._last_sent[text])}"
        except InvalidRequest as error:
            note, has_failed = str(error), True
        self.preview.value = render("parts.hint", note, has_failed)
