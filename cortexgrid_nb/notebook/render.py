"""The one HTML renderer, for live panels and static output. Every value is escaped."""

import re
import time
from datetime import datetime
from functools import cache
from typing import Any

import jinja2

from cortexgrid_nb.notebook import figures
from cortexgrid_nb.placement.preview import PlacementPreview
from cortexgrid_nb.records import Records, format_duration, format_gib, format_size

STYLE_CLASSES = {
    "good": ("running", "ready", "chosen", "RUNNING"),
    "busy": ("deploying", "not_started", "uploading", "fallback", "STARTING"),
    "warn": ("waiting", "unhealthy", "fits after pausing", "drained", "stale"),
    "bad": ("failed", "failed to start", "upload_failed", "broken"),
}


def _get_style_class(status: object) -> str:
    return next((style_class for style_class, statuses in STYLE_CLASSES.items() if str(status) in statuses), "quiet")


def _bind_units(text: str) -> str:
    """Put no-break spaces in quantities such as `idle 3 s` and `4 GiB`."""
    quantity = r"(idle )?\d+ (s|min|h|d|[KMG]iB)\b"
    return re.sub(quantity, lambda match: match[0].replace(" ", "\N{NO-BREAK SPACE}"), text)


def _format_cell(value: Any, column: str) -> str:
    if column.endswith("_mib"):
        return format_gib(value)
    if isinstance(value, datetime):
        return value.astimezone().strftime("%Y-%m-%d %H:%M:%S" if column == "time" else "%Y-%m-%d %H:%M")
    if isinstance(value, tuple):
        return ", ".join(map(str, value))
    if column == "size_bytes":
        return format_size(value)
    if value is None:
        return ""
    return str(value)[:8] if column == "node_id" else str(value)


@cache
def _get_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("cortexgrid_nb.notebook"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "gib": format_gib,
        "size": format_size,
        "duration": format_duration,
        "clock": lambda seconds: time.strftime("%H:%M:%S", time.localtime(seconds)),
        "moment": lambda seconds: time.strftime("%Y-%m-%d %H:%M", time.localtime(seconds)),
        "short": figures.shorten_name,
        "shorten_names": figures.shorten_names,
        "hue": figures.get_hue,
        "bind_units": _bind_units,
        "tone": _get_style_class,
        "cell": _format_cell,
        "heading": lambda column: re.sub("_(mib|bytes)$", "", column).replace("_", " "),
    }
    environment.globals["figures"] = figures
    return environment


def compile_templates() -> None:
    for name in _get_environment().list_templates(["html"]):
        _get_environment().get_template(name)


def render(macro: str, *args: Any, **kwargs: Any) -> str:
    """`macro` is `template.name`."""
    template, _, name = macro.partition(".")
    return str(getattr(_get_environment().get_template(f"{template}.html").module, name)(*args, **kwargs))


def render_record(record: Any) -> str:
    if isinstance(record, PlacementPreview):
        body = render("placement.preview", record)
    else:
        records = record if isinstance(record, Records) else Records([record])
        rows = records.get_displayed().to_rows()
        body = render("parts.records", rows, omitted_count=len(records) - len(rows))
    return render("parts.standalone", body)
