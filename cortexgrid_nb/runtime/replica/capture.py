"""Collects everything that a replica writes: Python's streams, file descriptors 1 and 2, and its subprocesses."""

from __future__ import annotations

import contextlib
import faulthandler
import os
import sys
import time
from collections import deque
from collections.abc import Callable

from cortexgrid_nb.runtime.node.disk import register_replica_files
from cortexgrid_nb.runtime.node.output_file import decode_line, get_output_path
from cortexgrid_nb.runtime.replica import output

MAX_READ_BYTES = 2**20
"""For one report. Of more output than this, the oldest is dropped."""
MAX_UNWRITTEN_LINES = 1000


class OutputCapture:
    def __init__(self) -> None:
        self.offset = 0
        """How much of the file `read_lines` has returned."""
        self._file: int | None = None
        self._ray_log = 2
        self._unwritten_lines: deque[bytes] = deque(maxlen=MAX_UNWRITTEN_LINES)

    def start(self, cache: str, replica_id: str, notify: Callable[[], object]) -> None:
        """Without a file, as on a full disk, only Python's streams are captured."""
        with contextlib.suppress(OSError):
            path = get_output_path(cache, os.getpid())
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            register_replica_files(cache, replica_id)
            self._file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND, 0o600)
            self._ray_log = os.dup(2)
            os.dup2(self._file, 1)
            os.dup2(self._file, 2)
        with open(os.devnull) as null:  # `input` and a debugger get an end of file, and do not wait
            os.dup2(null.fileno(), 0)

        def write_line(line: str) -> None:
            self._write_line(line.encode(errors="replace") + b"\n")
            notify()

        sys.stdout, sys.stderr = output.Output(sys.stdout, write_line), output.Output(sys.stderr, write_line)
        sys.breakpointhook = _skip_breakpoint
        faulthandler.disable()
        faulthandler.enable(2, all_threads=False, **{"c_stack": False} if sys.version_info >= (3, 14) else {})

    def read_lines(self) -> tuple[tuple[float, str], ...]:
        """Return the time and the text of each complete line since the last call, and copy them to Ray's log."""
        chunks = [self._read_file(), *(self._unwritten_lines.popleft() for _ in range(len(self._unwritten_lines)))]
        secrets = tuple(output.secrets)
        lines = [decode_line(line, secrets) for line in b"".join(chunks).split(b"\n")[:-1]]
        if lines:
            with contextlib.suppress(OSError):
                os.write(self._ray_log, "\n".join([*lines, ""]).encode())
        now = round(time.time(), 3)
        return tuple((now, line) for line in lines)

    def _write_line(self, data: bytes) -> None:
        with contextlib.suppress(OSError):
            if self._file is not None and os.write(self._file, data) == len(data):
                return
        self._unwritten_lines.append(data)

    def _read_file(self) -> bytes:
        if self._file is None:
            return b""
        size = os.fstat(self._file).st_size
        offset = self.offset if self.offset <= size else 0  # a shell's `> /dev/stderr` truncates the file
        start = max(offset, size - MAX_READ_BYTES)
        data = os.pread(self._file, size - start, start)
        if start > offset:  # the partial first line could hold the end of a secret
            data = b"[%d bytes of output were dropped]\n%s\n" % (start - offset, data.partition(b"\n")[2].rstrip())
            self.offset = size
        else:
            data = data[: data.rfind(b"\n") + 1]
            self.offset = start + len(data)
        if self.offset >= MAX_READ_BYTES and (start > offset or os.fstat(self._file).st_size == self.offset):
            os.ftruncate(self._file, 0)
            self.offset = 0
        return data


def _skip_breakpoint(*args: object, **kwargs: object) -> None:
    frame = sys._getframe(1)
    source_name = output.get_source_name(frame.f_code.co_filename) or frame.f_code.co_filename
    print(f"Skipped breakpoint() at {source_name}, line {frame.f_lineno}: a replica has no terminal", file=sys.stderr)
