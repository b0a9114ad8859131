"""Holds the body of a request that waits, without the process's memory growing with the body's size."""

from __future__ import annotations

import asyncio
import contextlib
import tempfile
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from typing import IO

from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive, Scope

from cortexgrid_nb.relay import prepend_messages
from cortexgrid_nb.runtime import asgi

MAX_HELD_BYTES = 128 * 1024


async def read_until_disconnect(receive: Receive, messages: list[Message]) -> None:
    """Raise ClientDisconnect when the caller leaves. A body beyond `MAX_HELD_BYTES` stays unread, and hides that."""
    size = 0
    while size < MAX_HELD_BYTES or not messages[-1].get("more_body"):
        if (message := await receive())["type"].endswith(".disconnect"):
            raise ClientDisconnect
        messages.append(message)
        size += len(message.get("body", b""))
    await asyncio.Future()


@dataclass(frozen=True)
class SpooledBody:
    file: IO[bytes]
    size: int

    def iterate_chunks(self) -> Iterator[bytes]:
        self.file.seek(0)
        return iter(lambda: self.file.read(MAX_HELD_BYTES), b"")

    def create_receive(self, receive: Receive) -> Receive:
        """Return a `receive` that returns the body again."""
        chunks = self.iterate_chunks() if self.size else [b""]
        messages = ({"type": "http.request", "body": c, "more_body": self.file.tell() < self.size} for c in chunks)
        return prepend_messages(messages, receive)


@contextlib.asynccontextmanager
async def spool_body(scope: Scope, receive: Receive) -> AsyncIterator[SpooledBody]:
    """Read the whole body, into a temporary file if it is large."""
    with tempfile.SpooledTemporaryFile(MAX_HELD_BYTES) as file:
        async for chunk in asgi.iterate_body(scope, receive):
            file.write(chunk)
        yield SpooledBody(file, file.tell())
