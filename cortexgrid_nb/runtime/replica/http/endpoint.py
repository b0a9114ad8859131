"""One method of the served instance, and how a call reaches it."""

from __future__ import annotations

import asyncio
import contextlib
import inspect
import time
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

from starlette.responses import Response

from cortexgrid_nb.runtime.replica.http.arguments import Arguments
from cortexgrid_nb.runtime.replica.http.batching import Batcher
from cortexgrid_nb.runtime.replica.http.request_log import current_trace
from cortexgrid_nb.runtime.replica.model.streams import ThreadStream, to_future_exception
from cortexgrid_nb.runtime.replica.model.threads import ModelThreads
from cortexgrid_nb.serve import BATCH_MARK


class Endpoint:
    def __init__(self, method: Callable[..., Any], threads: ModelThreads) -> None:
        self.method, self._threads = method, threads
        batch_options = getattr(method, BATCH_MARK, None)
        self.arguments = Arguments(method, batched=batch_options is not None)
        self._is_async = inspect.iscoroutinefunction(method) or inspect.isasyncgenfunction(method)
        self._batcher = Batcher(self._call_batch, *batch_options) if batch_options else None
        self._batch_start_times: list[float] = []
        """The `start_times` of the batch that finished last."""
        self.batch_size: int = batch_options[0] if batch_options else 0

    async def handle_call(
        self,
        kwargs: dict[str, Any],
        encode_result: Callable[[Any], Any],
        encode_item: Callable[[Any], bytes] | None = None,
        *,
        allow_response: bool = False,
    ) -> Any:
        """Return the encoded result, an async iterator of encoded stream items, or the method's own Response."""

        def encode(result: Any) -> Any:
            if allow_response and isinstance(result, Response):
                return result
            if encode_item and not self._batcher:
                if isinstance(result, AsyncIterator):
                    return _encode_items(result, encode_item)
                if isinstance(result, Iterator):
                    return ThreadStream(result, encode_item, self._threads.loop)
            return encode_result(result)

        submitted_at = time.monotonic()
        start_times: list[float] = []
        try:
            if self._batcher:
                return await self._batcher.submit(kwargs, encode)
            return await self._call_method(kwargs, encode, start_times)
        finally:
            if (trace := current_trace.get()) and not trace.thread_wait_s:
                start_times = start_times or self._batch_start_times
                has_started = start_times and start_times[0] >= submitted_at
                trace.thread_wait_s = (start_times[0] if has_started else time.monotonic()) - submitted_at

    async def _call_batch(self, columns: dict[str, Any], encode: Callable[[Any], Any]) -> Any:
        start_times: list[float] = []
        try:
            return await self._call_method(columns, encode, start_times)
        finally:
            self._batch_start_times = start_times

    async def _call_method(self, kwargs: dict[str, Any], encode: Callable[[Any], Any], start_times: list[float]) -> Any:
        """Append the monotonic time to `start_times` when the method starts."""

        def call_and_encode() -> Any:
            start_times.append(time.monotonic())
            # The next call may reuse the array that this one returned, so it is encoded on the same thread.
            result = self.arguments.call(self.method, kwargs)
            return result if inspect.isawaitable(result) else encode(result)

        outcome = call_and_encode() if self._is_async else await self._run_on_thread(call_and_encode)
        if not inspect.isawaitable(outcome):
            return outcome
        try:
            encoded = encode(await outcome)
        except SystemExit as error:
            raise to_future_exception(error) from None
        return await self._run_on_thread(lambda: encoded) if isinstance(encoded, ThreadStream) else encoded

    async def _run_on_thread(self, call: Callable[[], Any]) -> Any:
        future = self._threads.submit(call)
        try:
            return await future
        except asyncio.CancelledError:
            if future.done() and not future.cancelled() and not future.exception():
                with contextlib.suppress(AttributeError):
                    future.result().close()
            raise


async def _encode_items(source: Any, encode: Callable[[Any], bytes]) -> AsyncIterator[bytes]:
    async with contextlib.aclosing(source) if hasattr(source, "aclose") else contextlib.nullcontext():
        async for item in source:
            yield encode(item)
