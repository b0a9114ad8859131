"""`METHOD.map`: many calls, in order, with a bounded number of requests in flight."""

from __future__ import annotations

import asyncio
import contextlib
import operator
import reprlib
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

from cortexgrid_nb.calling.exchange import Exchange, MapResponse, Target, encode_call
from cortexgrid_nb.calling.transports import SyncTransport, send_async
from cortexgrid_nb.errors import CortexGridError, InvalidRequest
from cortexgrid_nb.presentation import get_presenter
from cortexgrid_nb.protocol import codec
from cortexgrid_nb.records import MIB

DEFAULT_CONCURRENCY = 4
MAX_CHUNK_BYTES = 8 * MIB


class Chunk(NamedTuple):
    items: list[tuple[Any, ...]]
    exchange: Exchange | None
    """None if there are no items."""
    encoding_error: Exception | None
    """That of the item after `items`."""


class MapPlan:
    """Divides the items into requests, and the responses into results. It does no I/O."""

    def __init__(
        self,
        target: Target,
        method: str,
        iterables: tuple[Iterable[Any], ...],
        kwargs: dict[str, Any],
        limit: int,
        return_exceptions: bool,
    ) -> None:
        if not isinstance(limit, int) or limit < 1:
            raise InvalidRequest(f"concurrency must be a whole number, 1 or more, not {limit!r}")
        if not iterables or any(isinstance(iterable, str | bytes) for iterable in iterables):
            raise InvalidRequest(f"{method}.map takes an iterable of items for each positional parameter")
        self._target, self._method, self._kwargs, self.concurrency = target, method, kwargs, limit
        self._total = operator.length_hint(iterables[0]) or None
        self._items = zip(*iterables, strict=True)
        self._chunk_size = 0
        """0 until the first response has told whether the method is batched."""
        self._read_count = self._result_count = 0
        self._return_exceptions, self._is_reading = return_exceptions, True
        self._input_error: Exception | None = None

    def iterate_chunks(self, in_flight_count: int) -> Iterator[Chunk]:
        """Read only as many items as the free request slots take."""
        for _ in range((self.concurrency if self._chunk_size else 1) - in_flight_count):
            chunk = self._read_chunk()
            if chunk.items or chunk.encoding_error:
                yield chunk

    def iterate_results(self, chunk: Chunk, get_response: Callable[[], Any]) -> Iterator[Any]:
        for result, error in self._list_outcomes(chunk, get_response):
            if error and not self._return_exceptions:
                raise error
            self._result_count += 1
            yield error or result

    def _list_outcomes(self, chunk: Chunk, get_response: Callable[[], Any]) -> list[tuple[Any, Exception | None]]:
        outcomes: list[tuple[Any, Exception | None]] = []
        try:
            response = get_response()
        except CortexGridError as request_error:
            outcomes += [(None, self._name_item(request_error, self._result_count, chunk.items))] * len(chunk.items)
        else:
            if chunk.exchange:
                self._chunk_size = chunk.exchange.map_size
                outcomes += response.outcomes if type(response) is MapResponse else [(response, None)]
            for index, (_, error) in enumerate(outcomes):
                if error:
                    self._name_item(error, self._result_count + index, [chunk.items[index]])
            if missing_count := len(chunk.items) - len(outcomes):  # a replica of 0.2.0 stops at the first error
                outcomes += outcomes[-1:] * missing_count
        return [*outcomes, (None, chunk.encoding_error)] if chunk.encoding_error else outcomes

    def raise_input_error(self) -> None:
        """An iterable's own exception is raised after the results that precede it."""
        if self._input_error:
            raise self._input_error

    def show_progress(self, is_enabled: bool) -> contextlib.AbstractContextManager[Callable[[int], object]]:
        if not is_enabled:
            return contextlib.nullcontext(lambda count: None)
        return get_presenter().show_progress_bar(self._method, self._total)

    def _read_chunk(self) -> Chunk:
        items: list[tuple[Any, ...]] = []
        bodies, size, encoding_error = [], 0, None
        while self._is_reading and len(items) < (self._chunk_size or 1) and size < MAX_CHUNK_BYTES:
            try:
                args = next(self._items)
            except Exception as error:
                self._is_reading, self._input_error = False, None if isinstance(error, StopIteration) else error
                break
            self._read_count += 1
            try:
                bodies.append(encode_call(self._method, args, self._kwargs))
            except Exception as error:
                encoding_error = self._name_item(error, self._read_count - 1, [args])
                self._is_reading = self._return_exceptions
                break
            items.append(args)
            size += len(bodies[-1])
        if len(items) > 1:
            exchange = Exchange(self._target, self._method, codec.pack(bodies), codec.MAP_MEDIA_TYPE)
            return Chunk(items, exchange, encoding_error)
        return Chunk(items, Exchange(self._target, self._method, bodies[0]) if items else None, encoding_error)

    def _name_item(self, error: Exception, index: int, items: list[tuple[Any, ...]]) -> Exception:
        if len(items) > 1:
            where = f"items {index} to {index + len(items) - 1}"
        else:
            where = f"item {index} ({', '.join(map(reprlib.repr, items[0]))})"
        error.args = (f"{self._method}.map failed at {where}: {error}",)
        vars(error)["item_index"] = index
        return error


def run_map(plan: MapPlan, transport: SyncTransport, progress: bool) -> Generator[Any]:
    def send(exchange: Exchange | None) -> Any:
        response = exchange and transport.send(exchange)
        return list(response) if isinstance(response, Iterator) else response

    pool, pending = ThreadPoolExecutor(plan.concurrency, "map"), deque[tuple[Chunk, Future[Any]]]()
    try:
        with plan.show_progress(progress) as advance:
            while True:
                pending.extend((c, pool.submit(send, c.exchange)) for c in plan.iterate_chunks(len(pending)))
                if not pending:
                    return plan.raise_input_error()
                chunk, future = pending.popleft()
                for result in plan.iterate_results(chunk, future.result):
                    advance(1)
                    yield result
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


async def run_async_map(plan: MapPlan, progress: bool) -> AsyncGenerator[Any]:
    async def send(exchange: Exchange | None) -> Any:
        response = exchange and await send_async(exchange)
        return [item async for item in response] if isinstance(response, AsyncIterator) else response

    pending = deque[tuple[Chunk, asyncio.Task[Any]]]()
    try:
        with plan.show_progress(progress) as advance:
            while True:
                pending.extend((c, asyncio.create_task(send(c.exchange))) for c in plan.iterate_chunks(len(pending)))
                if not pending:
                    break
                await asyncio.wait([pending[0][1]])
                chunk, task = pending.popleft()
                for result in plan.iterate_results(chunk, task.result):
                    advance(1)
                    yield result
        plan.raise_input_error()
    finally:
        for _, task in pending:
            task.cancel()
        await asyncio.gather(*(task for _, task in pending), return_exceptions=True)
