"""A form that calls a model's endpoints."""

import asyncio
import contextlib
import importlib
import time
from collections.abc import AsyncGenerator, Callable
from typing import Any

import ipywidgets as widgets

from cortexgrid_nb.bundle.manifest import Endpoint
from cortexgrid_nb.calling.examples import find_example
from cortexgrid_nb.client.deployment import Deployment
from cortexgrid_nb.errors import CortexGridError
from cortexgrid_nb.notebook.render import render
from cortexgrid_nb.notebook.widgets.argument_field import ArgumentField
from cortexgrid_nb.notebook.widgets.call_results import render_result
from cortexgrid_nb.notebook.widgets.cancellation import StoppableCall
from cortexgrid_nb.notebook.widgets.panel import Action, Panel, close_widget, create_row, set_visible
from cortexgrid_nb.protocol.codec import Upload

MAX_STREAM_ITEMS = 100_000


class TryForm:
    def __init__(self, panel: Panel, deployment: Deployment) -> None:
        self._deployment = deployment
        self._endpoints: dict[str, Endpoint] = {}
        self._fields: dict[str, ArgumentField] = {}
        self._call, self._has_error = StoppableCall(), False
        self._dropdown = widgets.Dropdown(layout={"width": "200px"})
        self._dropdown.observe(lambda _: self._on_endpoint_change(), "value")
        self._call_button = panel.create_form_button("Call", self._prepare_call, style="primary")
        self._stop_button = panel.create_button("Stop", lambda: self._call.stop())
        set_visible(self._stop_button, False)
        self._controls = create_row(self._dropdown, self._call_button, self._stop_button)
        self._field_box, self._result = widgets.VBox(), widgets.HTML()
        self._field_box.add_class("cg-arguments")
        self.box = widgets.VBox([self._controls, self._field_box, self._result])

    @property
    def endpoint(self) -> Endpoint | None:
        return self._endpoints.get(self._dropdown.value)

    def set_endpoints(self, endpoints: tuple[Endpoint, ...]) -> None:
        """Call this for each new version."""
        if self._has_error:
            self._result.value = ""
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

    def fill_example(self) -> None:
        """Show this kernel's last call in the fields that the user has never edited."""
        example = find_example(str(self._deployment.ref), self.endpoint) if self.endpoint else {}
        for name, field in self._fields.items():
            if name in example and not isinstance(example[name], Upload):
                field.show_example(example[name])

    def get_snippet_arguments(self) -> tuple[dict[str, Any], list[str]]:
        """Return the fields' values, and the names of those that are filled in but that a snippet cannot hold."""
        arguments, unknown_names = {}, []
        for name, field in self._fields.items():
            try:
                if field.text.value:
                    arguments[name] = field.find_snippet_value()
            except LookupError:
                unknown_names.append(name)
        return arguments, unknown_names

    def _on_endpoint_change(self) -> None:
        """A field keeps its text while a parameter of its name exists."""
        self._call.stop()
        previous_fields, fields, self._result.value = dict(self._fields), {}, ""
        for name, kind, is_optional, annotation in self.endpoint.parameters if self.endpoint else ():
            if not kind.startswith("VAR_"):
                fields[name] = field = previous_fields.pop(name, None) or ArgumentField(name)
                field.text.on_submit = self._call_button.click
                field.set_parameter(annotation, is_optional)
        self._fields, self._field_box.children = fields, [field.box for field in fields.values()]
        for field in previous_fields.values():
            close_widget(field.box)

    def _prepare_call(self) -> Action:
        values = {name: field.capture_value() for name, field in self._fields.items() if not field.is_omitted}
        endpoint, self._call = self.endpoint, StoppableCall()
        return lambda: self._call_endpoint(endpoint, values) if endpoint else None

    def _call_endpoint(self, endpoint: Endpoint, values: dict[str, Callable[[], Any]]) -> None:
        items: list[Any] = []
        html, shown_count, is_stream, self._has_error = "", 0, False, False

        def show_result(content: str) -> None:
            if self.endpoint is endpoint:
                self._result.value = content

        def show_items() -> None:
            nonlocal shown_count
            if len(items) > shown_count:
                shown_count = len(items)
                show_result(render_result(items))

        async def receive_result(arguments: dict[str, Any]) -> None:
            nonlocal html, is_stream
            result = await getattr(self._deployment.create_async_client(), endpoint.name)(**arguments)
            if not (is_stream := isinstance(result, AsyncGenerator)):
                html = render_result(result)
                return
            async with contextlib.aclosing(result):
                async for item in result:
                    items.append(item)
                    if len(items) >= MAX_STREAM_ITEMS:
                        return
                    await asyncio.sleep(0)

        show_result(render("parts.note", "Calling ..."))
        set_visible(self._stop_button, True)
        try:
            importlib.import_module("aiohttp")  # or the first call's time would include it
            arguments, started_at = {name: evaluate() for name, evaluate in values.items()}, time.monotonic()
            is_complete = self._call.run(receive_result(arguments), show_items) and len(items) < MAX_STREAM_ITEMS
            note = ("" if is_complete else "stopped after ") + (f"{len(items):,} items, " if is_stream else "")
            html = render_result(items) if is_stream else html
            html += render("parts.note", f"{note}{(time.monotonic() - started_at) * 1000:.0f} ms")
        except (CortexGridError, AttributeError) as error:
            html, self._has_error = (
                (render_result(items) if items else "") + render("parts.text", str(error), True),
                True,
            )
        finally:
            set_visible(self._stop_button, False)
            show_result(html)
