"""The inputs for a model's requirements and config, which the deploy form and the model card share."""

import argparse
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import ipywidgets as widgets

from cortexgrid_nb.errors import InvalidRequest
from cortexgrid_nb.notebook.options import OPTIONS
from cortexgrid_nb.notebook.widgets.panel import close_widget, create_row
from cortexgrid_nb.records import ModelRequirements

WIDE = {"width": "auto"}
LABELS = {"vram_gb": "VRAM, GiB", "num_gpus": "GPUs", "ram_gb": "RAM, GiB", "num_cpus": "CPUs"}
PARSERS = {option.keyword: option.parse for option in OPTIONS.values()}


class ModelFields:
    """Each number is text that the magic's parser reads, so a field neither rounds nor bounds it."""

    def __init__(self, on_change: Callable[[], None] = lambda: None) -> None:
        self._on_change = on_change
        self._inputs = {name: widgets.Text(description=label, placeholder="none") for name, label in LABELS.items()}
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
        self._initial_numbers, self._initial_config = {name: numbers.get(name, 0) for name in LABELS}, dict(config)
        for name, value in self._initial_numbers.items():
            self._inputs[name].value = str(value).removesuffix(".0") if value else ""
        for row in self._config_rows.children:
            self._remove_config_row(row)
        for key, value in config.items():
            self._add_config_row(key, value)

    @property
    def is_edited(self) -> bool:
        try:
            return (self.parse_numbers(), self.parse_config()) != (self._initial_numbers, self._initial_config)
        except InvalidRequest:
            return True

    def parse_numbers(self) -> dict[str, Any]:
        """`vram_gb` may be "auto"."""
        numbers = {}
        for name, field in self._inputs.items():
            try:
                numbers[name] = PARSERS[name](field.value) if field.value.strip() else 0
            except argparse.ArgumentTypeError as error:
                raise InvalidRequest(f"{LABELS[name]}: {error}") from None
        return numbers

    def parse_config(self) -> dict[str, str]:
        config = {}
        for key_field, value_field, _ in (row.children for row in self._config_rows.children):
            key = key_field.value.strip()
            if key in config or (value_field.value and not key):
                raise InvalidRequest(f"config has two entries for {key!r}" if key else "a config entry has no key")
            if key:
                config[key] = value_field.value
        return config

    def apply_edits(
        self, requirements: ModelRequirements, config: Mapping[str, str]
    ) -> tuple[ModelRequirements, dict[str, str]]:
        """Return the arguments with only the user's edits applied. They may be newer than what the fields show."""
        numbers = {name: value for name, value in self.parse_numbers().items() if value != self._initial_numbers[name]}
        if numbers.get("vram_gb") == "auto":
            raise InvalidRequest("a saved model needs a number for VRAM; `auto` applies when a class is deployed")
        edited, initial = self.parse_config(), self._initial_config
        kept = {key: value for key, value in config.items() if key in edited or key not in initial}
        return replace(requirements, **numbers), kept | {
            key: value for key, value in edited.items() if initial.get(key) != value
        }

    def _add_config_row(self, key: str, value: str) -> None:
        key_field = widgets.Text(
            key,
            description="Config",
            placeholder="key",
            layout={"flex": "2 1 170px", "width": "auto", "max_width": "280px"},
        )
        line_count = min(value.count("\n") + 1, 6)
        value_field = widgets.Textarea(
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
