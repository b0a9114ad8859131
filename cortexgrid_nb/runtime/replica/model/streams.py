"""Carries the items of a synchronous iterator from a model thread to the event loop."""

from __future__ import annotations

import asyncio
import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

MAX_BUFFER_BYTES = 2**20
UNREAD_TIMEOUT_S = 30.0
"""How long a stream with a full buffer may keep its thread while other calls wait for one."""


class ThreadStream:
    """An async iterator of encoded items. Its source runs to the end on one thread, with no other call in between."""

    def __init__(self, source: Iterator[Any], encode: Callable[[Any], bytes], loop: asyncio.AbstractEventLoop) -> None:
        self._source, self._encode, self._loop = source, encode, loop
        self._condition = threading.Condition()
        self._readable = asyncio.Event()
        self._chunks: list[bytes] = []
        self._buffered_bytes = 0
        self.is_closed = self._is_finished = False
        self._error: BaseException | None = None

    def produce_items(self, has_waiting_calls: Callable[[], bool]) -> None:
        """Run the source on the current thread until it ends, the reader closes the stream, or the timeout passes."""
        try:
            with contextlib.ExitStack() as cleanup:
                if close := getattr(self._source, "close", None):
                    cleanup.callback(close)
                for item in () if self.is_closed else self._source:
                    if not self._append_chunk(self._encode(item), has_waiting_calls):
                        break
        except BaseException as error:
            self._error = error
        self._is_finished = True
        self._loop.call_soon_threadsafe(self._readable.set)

    def _append_chunk(self, chunk: bytes, has_waiting_calls: Callable[[], bool]) -> bool:
        """Buffer `chunk`, then wait for free capacity. Return whether the stream is still open."""
        with self._condition:
            if not self._chunks:
                self._loop.call_soon_threadsafe(self._readable.set)
            self._chunks.append(chunk)
            self._buffered_bytes += len(chunk)
            deadline = time.monotonic() + UNREAD_TIMEOUT_S
            while self._buffered_bytes >= MAX_BUFFER_BYTES and not self.is_closed:
                if time.monotonic() > deadline and has_waiting_calls():
                    raise TimeoutError(
                        f"the stream was closed: its caller read nothing for {UNREAD_TIMEOUT_S:g} s "
                        "while other calls waited for the model's thread"
                    )
                self._condition.wait(0.1)
            return not self.is_closed

    def __aiter__(self) -> ThreadStream:
        return self

    async def __anext__(self) -> bytes:
        while True:
            self._readable.clear()
            is_finished = self._is_finished
            with self._condition:
                chunks, self._chunks, self._buffered_bytes = self._chunks, [], 0
                self._condition.notify()
            if chunks:
                return b"".join(chunks)
            if is_finished:
                raise to_future_exception(self._error) if self._error else StopAsyncIteration
            await self._readable.wait()

    def close(self) -> None:
        with self._condition:
            self.is_closed = True
            self._condition.notify()

    async def aclose(self) -> None:
        self.close()


def to_future_exception(error: BaseException) -> Exception:
    """Wrap what asyncio cannot propagate: SystemExit stops the event loop, and a future rejects StopIteration."""
    if isinstance(error, Exception) and not isinstance(error, StopIteration | StopAsyncIteration):
        return error
    return RuntimeError(f"the model raised {error!r}").with_traceback(error.__traceback__)
