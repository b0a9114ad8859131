"""Captures a model's printed output and formats its exceptions, with secrets redacted."""

from __future__ import annotations

import io
import os
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, TextIO

from cortexgrid_nb.bundle.source import parse_source_name
from cortexgrid_nb.errors import CortexGridError
from cortexgrid_nb.runtime.node.output_file import MAX_LINE, redact_secrets

MAX_FRAMES = 4
MAX_PARTIAL_LINE = 100 * MAX_LINE

secrets: set[str] = set()
"""Values that this process has read with `get_secret`."""


describe_cause: Callable[[BaseException], str] = lambda error: ""  # noqa: E731
"""Adds what only the replica knows, such as its GPU memory limit, to an error message."""


def redact(text: str) -> str:
    return redact_secrets(text, secrets)


class Output(io.TextIOBase):
    """Replaces stdout or stderr. Each complete line is redacted and passed to `write_line`."""

    def __init__(self, stream: TextIO, write_line: Callable[[str], None]) -> None:
        self._stream, self._write_line = stream, write_line
        self._partial_line = io.StringIO()

    def write(self, text: str) -> int:
        if "\n" not in text and "\r" not in text and self._partial_line.tell() < 2 * MAX_PARTIAL_LINE:
            return self._partial_line.write(text)
        *complete_lines, rest = (self._partial_line.getvalue() + text).split("\n")
        self._partial_line = io.StringIO()
        self._partial_line.write(rest.rpartition("\r")[2][-MAX_PARTIAL_LINE:])  # a progress bar leaves its last state
        for line in complete_lines:
            self._write_line(redact(line.rstrip("\r").rpartition("\r")[2])[:MAX_LINE])
        return len(text)

    def fileno(self) -> int:
        return self._stream.fileno()

    def writable(self) -> bool:
        return True

    @property
    def encoding(self) -> str:  # type: ignore[override]
        return "utf-8"

    @property
    def buffer(self) -> Any:
        return self._stream.buffer


def get_source_name(filename: str) -> str | None:
    """Return the cell or local module that `filename` belongs to, or None if it is not the user's code."""
    _, separator, tree_path = filename.partition(f"{os.sep}trees{os.sep}")
    if separator and "site-packages" not in filename:
        return tree_path.partition(os.sep)[2]
    return parse_source_name(filename)


def format_message(error: BaseException) -> str:
    return f"{redact(str(error))[:MAX_LINE]} {describe_cause(error)}".rstrip()


def format_frames(frames: traceback.StackSummary) -> str:
    """Format the user's own frames, from cells and local modules, and the innermost one if it is a library's."""
    user_frames = [frame for frame in frames if get_source_name(frame.filename)]
    shown = user_frames if len(user_frames) <= MAX_FRAMES else [user_frames[0], *user_frames[1 - MAX_FRAMES :]]
    if frames and not get_source_name(frames[-1].filename) and "cortexgrid_nb" not in Path(frames[-1].filename).parts:
        shown = [*shown, frames[-1]]
    lines = []
    for frame in shown:
        source_name = get_source_name(frame.filename) or "/".join(Path(frame.filename).parts[-2:])
        lines.append(f"{source_name}, line {frame.lineno}, in {frame.name}")
        if frame.line:
            lines.append(f"    {frame.line}")
    return redact("\n".join(lines))


def format_traceback(error: BaseException) -> str:
    lines = format_frames(traceback.extract_tb(error.__traceback__)).splitlines()
    if error.__cause__ and not isinstance(error, CortexGridError):
        lines.append(f"caused by {type(error.__cause__).__name__}: {format_message(error.__cause__)}")
    return "\n".join(lines)


def format_error(error: BaseException) -> str:
    return f"{format_traceback(error)}\n{type(error).__name__}: {format_message(error)}".strip()
