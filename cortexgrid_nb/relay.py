"""Relays an ASGI request, HTTP or WebSocket, to another server. Both bodies are streamed."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from typing import Any

import aiohttp
from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive, Scope, Send
from yarl import URL

HOP_HEADERS = {b"connection", b"keep-alive", b"transfer-encoding", b"expect", b"upgrade", b"date", b"server"}
AUTOMATIC_HEADERS = ("Accept", "Accept-Encoding", "Content-Type", "User-Agent")


class RelayFailed(Exception):
    """The server sent no response. It may have received the request."""


async def run_until_first_completes(*awaitables: Awaitable[object]) -> None:
    """Raise what the first to complete raises, and cancel the others."""
    tasks = [asyncio.ensure_future(awaitable) for awaitable in awaitables]
    try:
        for task in (await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED))[0]:
            task.result()
    finally:
        for task in tasks:
            task.cancel()


def prepend_messages(messages: Iterable[Message], receive: Receive) -> Receive:
    """Return a `receive` that first returns `messages`."""
    iterator = iter(messages)

    async def receive_again() -> Message:
        return next(iterator, None) or await receive()

    return receive_again


class Relay:
    def __init__(self, address: str) -> None:
        """`address` is HOST:PORT, or the path of a Unix socket."""
        self._address = address
        self._session: aiohttp.ClientSession | None = None

    async def relay_request(
        self, scope: Scope, receive: Receive, send: Send, on_sent: Callable[[], None] = lambda: None
    ) -> None:
        """Return when the response is complete or the caller has left. Raises RelayFailed."""
        host = "localhost" if self._address.startswith("/") else self._address
        query = b"?" + scope["query_string"] if scope["query_string"] else b""
        url = URL(f"http://{host}{(scope['raw_path'] + query).decode('latin-1')}", encoded=True)
        headers = [
            (name.decode("latin-1"), value.decode(errors="replace"))
            for name, value in scope["headers"]
            if name not in HOP_HEADERS and not name.startswith(b"sec-websocket-")
        ]
        if scope["type"] == "websocket":
            await self._relay_websocket(url, headers, scope, receive, send, on_sent)
            return
        first, is_body_read = await receive(), asyncio.Event()

        async def iterate_body(message: Message) -> AsyncIterator[bytes]:
            while message["type"] == "http.request":
                yield message.get("body", b"")
                if not message.get("more_body"):
                    is_body_read.set()
                    return
                message = await receive()
            raise ClientDisconnect

        async def wait_for_disconnect() -> None:
            await is_body_read.wait()
            await receive()

        if first["type"] == "http.request":
            if not first.get("more_body"):
                is_body_read.set()
            body = first.get("body") or None if is_body_read.is_set() else iterate_body(first)
            request = self._get_session().request(
                scope["method"], url, headers=headers, data=body, allow_redirects=False, trace_request_ctx=on_sent
            )
            await run_until_first_completes(_relay_response(request, send), wait_for_disconnect())

    async def _relay_websocket(
        self, url: URL, headers: Any, scope: Scope, receive: Receive, send: Send, on_sent: Callable[[], None]
    ) -> None:
        try:
            protocols = scope.get("subprotocols") or ()
            socket = await self._get_session().ws_connect(url, headers=headers, protocols=protocols, max_msg_size=0)
        except aiohttp.ClientError as error:
            raise RelayFailed(str(error)) from error
        on_sent()

        async def relay_to_server() -> None:
            while (message := await receive())["type"] != "websocket.disconnect":
                if (text := message.get("text")) is not None:
                    await socket.send_str(text)
                elif (data := message.get("bytes")) is not None:
                    await socket.send_bytes(data)
            await socket.close(code=message.get("code", 1000))

        async def relay_to_caller() -> None:
            async for message in socket:
                await send({"type": "websocket.send", "text" if type(message.data) is str else "bytes": message.data})
            await send({"type": "websocket.close", "code": socket.close_code or 1000})

        async with socket:
            await send({"type": "websocket.accept", "subprotocol": socket.protocol})
            await run_until_first_completes(relay_to_server(), relay_to_caller())

    def _get_session(self) -> aiohttp.ClientSession:
        """Each request has a connection of its own, since aiohttp repeats some requests if a reused one closes."""

        async def notify_sent(_session: Any, context: Any, _parameters: Any) -> None:
            if context.trace_request_ctx:
                context.trace_request_ctx()

        if self._session is None:
            trace, options = aiohttp.TraceConfig(), dict[str, Any](limit=0, force_close=True)
            trace.on_request_headers_sent.append(notify_sent)
            self._session = aiohttp.ClientSession(
                connector=aiohttp.UnixConnector(self._address, **options)
                if self._address.startswith("/")
                else aiohttp.TCPConnector(**options),
                timeout=aiohttp.ClientTimeout(),
                auto_decompress=False,
                cookie_jar=aiohttp.DummyCookieJar(),
                skip_auto_headers=AUTOMATIC_HEADERS,
                trace_configs=[trace],
            )
        return self._session


async def _relay_response(request: Awaitable[aiohttp.ClientResponse], send: Send) -> None:
    try:
        response = await request
    except aiohttp.ClientError as error:
        raise RelayFailed(str(error)) from error
    with contextlib.closing(response):
        headers = [(name.lower(), value) for name, value in response.raw_headers if name.lower() not in HOP_HEADERS]
        await send({"type": "http.response.start", "status": response.status, "headers": headers})
        async for chunk in response.content.iter_any():
            await send({"type": "http.response.body", "body": chunk, "more_body": True})
    await send({"type": "http.response.body", "body": b""})
