"""The file behind a replica's standard output and error. It outlives a crash, so that the node's monitor can read it.

Unlike a pipe, a file cannot block native code that writes while it holds the GIL.
"""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from cortexgrid_nb.errors import CortexGridError
from cortexgrid_nb.runtime.node.call_file import InterruptedCall, take_interrupted_calls
from cortexgrid_nb.store.store import Store

MAX_LINE = 2000
MAX_FINAL_BYTES = 256 * 1024
MAX_CRASH_FRAMES = 4


@dataclass(frozen=True)
class FinalOutput:
    """What an exited process has left."""

    lines: tuple[tuple[int, str], ...]
    """The offset at which each line ends, and its text."""
    interrupted_calls: tuple[InterruptedCall, ...] = ()

    def list_lines_after(self, offset: int) -> list[str]:
        """An offset beyond the end is from before the file was last truncated."""
        start = offset if self.lines and offset <= self.lines[-1][0] else 0
        return [text for end, text in self.lines if end > start]


def get_output_path(cache: str, pid: int) -> Path:
    return Path(cache, "logs", f"{pid}.log")


def redact_secrets(text: str, secrets: Collection[str]) -> str:
    for secret in sorted(secrets, key=len, reverse=True):
        for part in (secret, *(line for line in secret.splitlines() if len(line) > 7)):
            text = text.replace(part, "[secret]") if part else text
    return text


def decode_line(data: bytes, secrets: Collection[str]) -> str:
    """A progress bar leaves its last state."""
    return redact_secrets(data.rstrip(b"\r\n").rpartition(b"\r")[2].decode(errors="replace"), secrets)[:MAX_LINE]


def read_final_output(cache: str, store: Store, pid: int) -> FinalOutput:
    """Read and delete the file. Only the process knew which secrets it had read, so all of the store's are masked."""
    path, lines = get_output_path(cache, pid), []
    with contextlib.suppress(OSError, CortexGridError), path.open("rb") as file:
        path.unlink()
        size = os.fstat(file.fileno()).st_size
        offset = file.seek(max(size - MAX_FINAL_BYTES, 0))
        secrets = store.read_all_tolerant("secrets/", str)[0].values() if size else ()
        for data in file.read(MAX_FINAL_BYTES).split(b"\n"):
            offset = min(offset + len(data) + 1, size)
            if data:
                lines.append((offset, decode_line(data, secrets)))
    return FinalOutput(tuple(lines), take_interrupted_calls(cache, pid))


def describe_crash(lines: list[str]) -> str:
    """Return the fatal error and the innermost frames in `faulthandler`'s output, or "" if `lines` has none."""
    for index, line in enumerate(lines):
        if match := re.search("Fatal Python error: (.*)", line):
            frames = re.findall(r'File "(?:.*/)?(.*)", line (\d+) in (.*)', "\n".join(lines[index:]))
            calls = [f"{function} ({name}, line {number})" for name, number, function in frames[:MAX_CRASH_FRAMES]]
            return match[1] + (f" in {', from '.join(calls)}" if calls else "")
    return ""
