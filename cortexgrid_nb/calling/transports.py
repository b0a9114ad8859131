"""Sends an `Exchange` with requests, or with aiohttp."""

from __future__ import annotations

import asyncio
import contextlib
import io
import os
import ssl
import time
from collections.abc import AsyncGenerator, Iterator
from typing import Any
from urllib.parse import urlsplit

import requests
import urllib3

from cortexgrid_nb.calling.call_body import StreamedBody
from cortexgrid_nb.calling.exchange import CONNECT_TIMEOUT_S, MAX_IDLE_CONNECTION_S, Exchange, StreamDecoder
from cortexgrid_nb.errors import InvalidRequest, ServiceError
from cortexgrid_nb.protocol import codec
from cortexgrid_nb.protocol.sessions import LOOPBACK, create_session, translate_connection_errors
from cortexgrid_nb.records import redact_credentials


class SyncTransport:
    def __init__(self) -> None:
        self._session: requests.Session | None = None
        self._last_used_at = 0.0

    def send(self, exchange: Exchange) -> Any:
        """Return the result, or an iterator of a stream's items."""
        while True:
            url, headers = exchange.create_request()
            with self._translate_errors(exchange, url):
                response = self._post(url, headers, exchange)
                if response.headers.get("content-type") == codec.STREAM_MEDIA_TYPE:
                    return self._read_stream(response, exchange, url)
                body = response.raw.read(decode_content=True)
            if (delay_s := exchange.get_retry_delay(response.status_code, response.headers)) is None:
                return exchange.decode_response(response.status_code, response.headers, body)
            time.sleep(delay_s)

    def _post(self, url: str, headers: dict[str, str], exchange: Exchange) -> requests.Response:
        request = requests.PreparedRequest()
        body: Any = exchange.body
        request.method, request.url, request.body = "POST", url, body
        request.prepare_headers(headers)
        session = self._session = self._session or create_session(url.rpartition("/")[0])
        idle_s, self._last_used_at = time.monotonic() - self._last_used_at, time.monotonic()
        if idle_s > MAX_IDLE_CONNECTION_S:
            session.close()
        timeouts: Any = (CONNECT_TIMEOUT_S, exchange.get_remaining_s())
        return session.get_adapter(url).send(request, True, timeouts, session.verify or False, None, session.proxies)

    def _read_stream(self, response: requests.Response, exchange: Exchange, url: str) -> Iterator[Any]:
        decoder = StreamDecoder(exchange)
        with response, self._translate_errors(exchange, url):
            for chunk in response.iter_content(None):
                yield from decoder.decode_chunk(chunk)
        decoder.check_complete()

    @contextlib.contextmanager
    def _translate_errors(self, exchange: Exchange, url: str) -> Iterator[None]:
        try:
            yield
        except (requests.RequestException, urllib3.exceptions.HTTPError) as error:
            for cause in (error, *error.args):
                if isinstance(cause, urllib3.exceptions.ReadTimeoutError):
                    raise exchange.create_timeout_error() from None
                if isinstance(cause, urllib3.exceptions.ProtocolError):
                    raise exchange.create_disconnect_error() from None
            with translate_connection_errors("the model", url):
                raise
        finally:
            self._last_used_at = time.monotonic()


def _create_ssl_context(url: str) -> ssl.SSLContext | bool:
    """Trust the certificates that the synchronous client trusts, such as those in REQUESTS_CA_BUNDLE."""
    path = create_session(url).verify
    if not isinstance(path, str):
        return True
    return ssl.create_default_context(capath=path) if os.path.isdir(path) else ssl.create_default_context(cafile=path)


_sessions: dict[tuple[asyncio.AbstractEventLoop, bool], tuple[Any, AsyncGenerator[None]]] = {}


async def get_session(url: str) -> Any:
    """Return this event loop's session. An async generator holds it, so the loop closes it when it shuts down."""
    import aiohttp

    use_proxy = urlsplit(url).hostname not in LOOPBACK
    key = (asyncio.get_running_loop(), use_proxy)
    if key not in _sessions:
        connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=MAX_IDLE_CONNECTION_S, ssl=_create_ssl_context(url))
        session = aiohttp.ClientSession(connector=connector, trust_env=use_proxy, cookie_jar=aiohttp.DummyCookieJar())

        async def hold_session() -> AsyncGenerator[None]:
            try:
                yield
            finally:
                del _sessions[key]
                await session.close()

        _sessions[key] = session, hold_session()
        await anext(_sessions[key][1])
    return _sessions[key][0]


async def send_async(exchange: Exchange) -> Any:
    """Return the result, or an async iterator of a stream's items."""
    import aiohttp

    while True:
        blocks = exchange.needs_new_address
        url, headers = await asyncio.to_thread(exchange.create_request) if blocks else exchange.create_request()
        timeout = aiohttp.ClientTimeout(sock_connect=CONNECT_TIMEOUT_S, sock_read=exchange.get_remaining_s())
        with _translate_async_errors(exchange, url):
            data, session = _create_payload(exchange.body), await get_session(url)
            response = await session.post(url, data=data, headers=headers, timeout=timeout, allow_redirects=False)
            if response.headers.get("content-type") == codec.STREAM_MEDIA_TYPE:
                return _read_async_stream(response, exchange, url)
            body = await response.read()
        if (delay_s := exchange.get_retry_delay(response.status, response.headers)) is None:
            return exchange.decode_response(response.status, response.headers, body)
        await asyncio.sleep(delay_s)


def _create_payload(body: bytes | StreamedBody) -> Any:
    import aiohttp

    if isinstance(body, bytes):
        return aiohttp.BytesPayload(body) if len(body) < 2**20 else io.BytesIO(body)

    async def read_chunks() -> AsyncGenerator[bytes]:
        chunks = iter(body)
        while chunk := await asyncio.to_thread(next, chunks, b""):
            yield chunk

    return read_chunks()


async def _read_async_stream(response: Any, exchange: Exchange, url: str) -> AsyncGenerator[Any]:
    decoder = StreamDecoder(exchange)
    with contextlib.closing(response), _translate_async_errors(exchange, url):
        async for chunk in response.content.iter_any():
            for item in decoder.decode_chunk(chunk):
                yield item
    decoder.check_complete()


@contextlib.contextmanager
def _translate_async_errors(exchange: Exchange, url: str) -> Iterator[None]:
    import aiohttp

    try:
        yield
    except aiohttp.SocketTimeoutError:
        raise exchange.create_timeout_error() from None
    except aiohttp.ClientError as error:
        if isinstance(error.__cause__, InvalidRequest):  # from reading a file
            raise error.__cause__ from None
        disconnects = (aiohttp.ServerDisconnectedError, aiohttp.ClientPayloadError, aiohttp.ClientOSError)
        if isinstance(error, disconnects) and not isinstance(error, aiohttp.ClientConnectorError):
            raise exchange.create_disconnect_error() from None
        raise ServiceError(redact_credentials(f"the model at {url} did not respond: {error}")) from None
