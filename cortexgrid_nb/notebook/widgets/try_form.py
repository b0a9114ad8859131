"""A form that calls a model's endpoints."""

import contextlib
import io
import json
import re
import threading
import time
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

import ipywidgets as widgets
from IPython.core.getipython import get_ipython

from cortexgrid_nb.bundle.manifest import Endpoint
from cortexgrid_nb.calling.curl import FILE_ANNOTATION
from cortexgrid_nb.calling.examples import find_example
from cortexgrid_nb.client.deployment import Deployment
from cortexgrid_nb.errors import CortexGridError
from cortexgrid_nb.notebook.render import render
from cortexgrid_nb.notebook.widgets.call_values import (
    TEXT_ANNOTATIONS,
    accepts_file,
    format_argument,
    is_expression,
    parse_argument,
    render_result,
)
from cortexgrid_nb.notebook.widgets.panel import Panel, close_widget, create_row, on_enter, set_visible
from cortexgrid_nb.notebook.widgets.poller import RENDER_INTERVAL_S
from cortexgrid_nb.protocol.codec import Upload

MAX_STREAM_ITEMS = 100_000
LIST_ANNOTATION = re.compile(r"(\w+\.)*(list|List|Sequence)\[")


def _get_notebook_scope() -> dict[str, Any]:
    shell: Any = get_ipython()
    return shell.user_ns if shell else {}


class _ArgumentField:
    def __init__(self, name: str) -> None:
        self.text = widgets.Text(description=name)
        self.text.style.description_width = "initial"
        self.upload = widgets.FileUpload(description="File")
        self.upload.observe(lambda _: self._show_upload(), "value")
        self.box = create_row(self.text, self.upload)
        self.annotation, self.is_optional, self.example_text = "", False, ""

    def set_parameter(self, annotation: str, is_optional: bool) -> None:
        self.annotation, self.is_optional = annotation, is_optional
        is_file = accepts_file(annotation)
        hint = "a file's path" if is_file else annotation or "any value"
        self.text.placeholder = f"{hint}, or $variable" + (" (optional)" if is_optional else "")
        set_visible(self.upload, is_file)

    @property
    def is_omitted(self) -> bool:
        return not self.text.value and (self.is_optional or self.annotation not in TEXT_ANNOTATIONS)

    def parse_value(self) -> Any:
        if self._has_upload:
            file = io.BytesIO(self.upload.value[-1].content)
            file.name = self.text.value
            return self._wrap_file(file)
        value = parse_argument(self.text.value, self.annotation, _get_notebook_scope())
        return self._wrap_file(value) if isinstance(value, PurePath) else value

    def parse_curl_value(self, example: dict[str, Any]) -> Any:
        """Return a path or a JSON value. Raise KeyError if the field has neither.

        An expression is not evaluated, since it may have side effects; `example` has its value at the last call.
        """
        text, name = self.text.value, self.text.description
        if self._has_upload:
            return PurePath(text)
        if text and not is_expression(text, self.annotation, _get_notebook_scope()):
            value = parse_argument(text, self.annotation, {})
        elif text and not FILE_ANNOTATION.search(self.annotation):
            value = example[name]
        else:
            raise KeyError(name)
        try:
            return value if isinstance(value, PurePath) else json.loads(format_argument(value, ""))
        except (TypeError, ValueError):
            raise KeyError(name) from None

    @property
    def _has_upload(self) -> bool:
        return bool(self.upload.value) and self.text.value == self.upload.value[-1].name

    def _wrap_file(self, file: object) -> object:
        return [file] if LIST_ANNOTATION.match(self.annotation) else file

    def _show_upload(self) -> None:
        self.text.value = self.upload.value[-1].name if self.upload.value else ""


class TryForm:
    def __init__(self, panel: Panel, deployment: Deployment) -> None:
        self._deployment = deployment
        self._endpoints: dict[str, Endpoint] = {}
        self._fields: dict[str, _ArgumentField] = {}
        self._stop_requested = threading.Event()
        self._dropdown = widgets.Dropdown(layout={"width": "200px"})
        self._dropdown.observe(lambda _: self._on_endpoint_change(), "value")
        self._call_button = panel.create_button("Call", self._call_endpoint, style="primary")
        self._stop_button = panel.create_button("Stop", lambda: self._stop_requested.set())
        set_visible(self._stop_button, False)
        self._controls = create_row(self._dropdown, self._call_button, self._stop_button)
        self._field_box, self._result = widgets.VBox(), widgets.HTML()
        self._field_box.add_class("cg-arguments")
        self.box = widgets.VBox([self._controls, self._field_box, self._result])

    @property
    def endpoint(self) -> Endpoint | None:
        return self._endpoints.get(self._dropdown.value)

    def set_endpoints(self, endpoints: tuple[Endpoint, ...]) -> None:
        if list(endpoints) != list(self._endpoints.values()):
            selected_name = self._dropdown.value
            self._endpoints = {endpoint.name: endpoint for endpoint in endpoints}
            self._dropdown.options = list(self._endpoints)
            self._dropdown.value = (
                selected_name if selected_name in self._endpoints else next(iter(self._endpoints), None)
            )
            self._on_endpoint_change()
        set_visible(self._controls, endpoints)
        if not endpoints:
            self._result.value = render("parts.note", f"It has its own routes; see {self._deployment.url}/docs")

    def fill_example(self) -> dict[str, Any]:
        """Show this kernel's last call in the fields that the user has not edited. Return it as JSON values."""
        example = find_example(str(self._deployment.ref), self.endpoint) if self.endpoint else {}
        example = {name: value for name, value in example.items() if not isinstance(value, Upload)}
        for name, field in self._fields.items():
            if (
                name in example
                and field.text.value == field.example_text
                and not FILE_ANNOTATION.search(field.annotation)
            ):
                with contextlib.suppress(TypeError, ValueError):
                    field.text.value = field.example_text = format_argument(example[name], field.annotation)
        arguments = {}
        for name, field in self._fields.items():
            with contextlib.suppress(KeyError):
                arguments[name] = field.parse_curl_value(example)
        return arguments

    def _on_endpoint_change(self) -> None:
        """A field keeps its text while a parameter of its name exists."""
        self._stop_requested.set()
        previous_fields, self._fields, self._result.value = self._fields, {}, ""
        for name, kind, is_optional, annotation in self.endpoint.parameters if self.endpoint else ():
            if not kind.startswith("VAR_"):
                if (field := previous_fields.pop(name, None)) is None:
                    on_enter((field := _ArgumentField(name)).text, self._call_button)
                field.set_parameter(annotation, is_optional)
                self._fields[name] = field
        self._field_box.children = [field.box for field in self._fields.values()]
        for field in previous_fields.values():
            close_widget(field.box)

    def _call_endpoint(self) -> None:
        endpoint, started_at, items = self.endpoint, time.monotonic(), []
        stop_requested = self._stop_requested = threading.Event()
        self._result.value, html, note = render("parts.note", "Calling ..."), "", ""

        def show_result(content: str) -> None:
            if self.endpoint is endpoint:
                self._result.value = content

        try:
            arguments = {name: field.parse_value() for name, field in self._fields.items() if not field.is_omitted}
            result = getattr(self._deployment.client, self._dropdown.value)(**arguments)
            if isinstance(result, Iterator):
                set_visible(self._stop_button, True)
                shown_at = 0.0
                with contextlib.closing(result):  # type: ignore[type-var]
                    for item in result:
                        items.append(item)
                        if stop_requested.is_set() or len(items) == MAX_STREAM_ITEMS:
                            note = "stopped after "
                            break
                        if time.monotonic() > shown_at + RENDER_INTERVAL_S:
                            show_result(render_result(items))
                            shown_at = time.monotonic()
                result, note = items, f"{note}{len(items):,} items, "
            html = render_result(result) + render(
                "parts.note", f"{note}{(time.monotonic() - started_at) * 1000:.0f} ms"
            )
        except (CortexGridError, AttributeError) as error:
            html = (render_result(items) if items else "") + render("parts.text", str(error), True)
        finally:
            set_visible(self._stop_button, False)
            show_result(html)
