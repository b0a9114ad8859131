"""The inputs for a model's requirements and config, which the deploy form and the model card share."""

import argparse
import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import ipywidgets as widgets

from cortexgrid_nb.errors import InvalidRequest
from cortexgrid_nb.notebook.options import OPTIONS
from cortexgrid_nb.notebook.widgets.elements import TextField
from cortexgrid_nb.notebook.widgets.panel import close_widget, create_row
from cortexgrid_nb.records import ModelRequirements

WIDE = {"width": "auto"}
LABELS = {"vram_gb": "VRAM, GiB", "num_gpus": "GPUs", "ram_gb": "RAM, GiB", "num_cpus": "CPUs"}
PARSERS = {option.keyword: option.parse for option in OPTIONS.values()}


def parse_number_field(label: str, keyword: str, text: str) -> Any:
    """Parse it as the magic's option of that keyword."""
    try:
        return PARSERS[keyword](text)
    except argparse.ArgumentTypeError as error:
        raise InvalidRequest(f"{label}: {error}") from None


def _format_number(value: Any) -> str:
    return str(value).removesuffix(".0") if value else ""


@dataclass(frozen=True)
class Edits:
    """What the fields held at one moment, and what they had started with."""

    initial_numbers: dict[str, Any]
    initial_config: dict[str, str]
    numbers: dict[str, Any]
    config: dict[str, str]

    def apply(
        self, requirements: ModelRequirements, config: Mapping[str, str]
    ) -> tuple[ModelRequirements, dict[str, str]]:
        """Return the arguments with only the user's edits applied. They may be newer than what the fields show."""
        numbers = {name: value for name, value in self.numbers.items() if value != self.initial_numbers[name]}
        if numbers.get("vram_gb") == "auto":
            raise InvalidRequest("a saved model needs a number for VRAM; `auto` applies when a class is deployed")
        kept = {key: value for key, value in config.items() if key in self.config or key not in self.initial_config}
        changed = {key: value for key, value in self.config.items() if self.initial_config.get(key) != value}
        return replace(requirements, **numbers), kept | changed


class ModelFields:
    """Each number is text that the magic's parser reads, so a field neither rounds nor bounds it."""

    def __init__(self, on_change: Callable[[], None] = lambda: None) -> None:
        self._on_change = on_change
        self._inputs = {name: TextField(description=label, placeholder="none") for name, label in LABELS.items()}
        self._initial_numbers: dict[str, Any] = {}
        self._initial_config: dict[str, str] = {}
        self._config_rows = widgets.VBox()
        add_button = widgets.Button(description="Add config entry")
        add_button.on_click(lambda _: self._add_config_row("", ""))
        self.numbers = create_row(widgets.Label("Resources"), *self._inputs.values())
        self.numbers.add_class("cg-numbers")
        self.box = widgets.VBox([self.numbers, self._config_rows, create_row(add_button)])
        for field in self._inputs.values():
            field.observe(lambda _: on_change(), "value")

    def set_values(self, numbers: Mapping[str, Any], config: Mapping[str, str]) -> None:
        """Show these, and count later edits from them."""
        self._initial_numbers = {name: numbers.get(name, 0) for name in LABELS}
        for name, value in self._initial_numbers.items():
            self._inputs[name].value = _format_number(value)
        self._show_config(config)

    def parse_numbers(self) -> dict[str, Any]:
        """`vram_gb` may be "auto"."""
        texts = {name: field.value.strip() for name, field in self._inputs.items()}
        return {name: parse_number_field(LABELS[name], name, text) if text else 0 for name, text in texts.items()}

    def parse_config(self) -> dict[str, str]:
        config = {}
        for key_field, value_field, _ in (row.children for row in self._config_rows.children):
            key = key_field.value.strip()
            if key in config or (value_field.value and not key):
                raise InvalidRequest(f"config has two entries for {key!r}" if key else "a config entry has no key")
            if "=" in key:
                raise InvalidRequest(f"the config key {key!r} cannot contain '='")
            if key:
                config[key] = value_field.value
        return config

    def read_edits(self) -> Edits:
        return Edits(self._initial_numbers, self._initial_config, self.parse_numbers(), self.parse_config())

    def mark_saved(self, edits: Edits) -> None:
        """What has been typed since `edits` were read stays an edit."""
        self._initial_numbers, self._initial_config = edits.numbers, edits.config

    def follow_values(self, numbers: Mapping[str, Any], config: Mapping[str, str]) -> None:
        """Show each number, and the config, unless the user has edited it."""
        for name, field in self._inputs.items():
            value, initial = numbers.get(name, 0), self._initial_numbers[name]
            if value != initial and field.value.strip() == _format_number(initial):
                self._initial_numbers = self._initial_numbers | {name: value}
                field.value = _format_number(value)
        with contextlib.suppress(InvalidRequest):
            if config != self._initial_config == self.parse_config():
                self._show_config(config)

    def _show_config(self, config: Mapping[str, str]) -> None:
        self._initial_config = dict(config)
        for row in self._config_rows.children:
            self._remove_config_row(row)
        for key, value in config.items():
            self._add_config_row(key, value)

    def _add_config_row(self, key: str, value: str) -> None:
        key_field = TextField(
            key,
            description="Config",
            placeholder="key",
            layout={"flex": "2 1 170px", "width": "auto", "max_width": "280px"},
        )
        line_count = min(value.count("\n") + 1, 6)
        value_field = TextField(
            value, placeholder="value", rows=line_count, layout={"flex": "3 1 120px", "width": "auto"}
        )
        remove_button = widgets.Button(description="Remove")
        row = create_row(key_field, value_field, remove_button)
        row.add_class("cg-config")
        remove_button.on_click(lambda _: self._remove_config_row(row))
        for field in (key_field, value_field):
            field.observe(lambda _: self._on_change(), "value")
        self._config_rows.children += (row,)

    def _remove_config_row(self, row: Any) -> None:
        self._config_rows.children = [other for other in self._config_rows.children if other is not row]
        close_widget(row)
        self._on_change()
