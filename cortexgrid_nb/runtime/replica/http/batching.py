"""Combines concurrent calls of one method into one call."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from cortexgrid_nb.runtime.http_error import CallNotStarted

Encode = Callable[[Any], Any]


class PendingCall(NamedTuple):
    arguments: dict[str, Any]
    encode: Encode
    future: asyncio.Future[bytes]


class Batcher:
    """`call_method(arguments, encode)` must apply `encode` to the method's result before the method can run again."""

    def __init__(
        self, call_method: Callable[[dict[str, Any], Encode], Awaitable[Any]], max_size: int, timeout_s: float
    ) -> None:
        self._call_method, self._max_size, self._timeout_s = call_method, max_size, timeout_s
        self._pending_calls: list[PendingCall] = []
        self._is_full = asyncio.Event()
        self._worker: asyncio.Task[None] | None = None

    async def submit(self, arguments: dict[str, Any], encode: Encode) -> bytes:
        future: asyncio.Future[bytes] = asyncio.get_running_loop().create_future()
        self._pending_calls.append(PendingCall(arguments, encode, future))
        if len(self._pending_calls) >= self._max_size:
            self._is_full.set()
        if self._worker is None or self._worker.done():
            self._is_full.clear()
            self._worker = asyncio.create_task(self._run_batches())
        return await future

    async def _run_batches(self) -> None:
        if self._max_size > 1:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._is_full.wait(), self._timeout_s)
        while self._pending_calls:
            await self._run_batch(self._take_batch())

    def _take_batch(self) -> list[PendingCall]:
        """Calls of a method with `**kwargs` can share a batch only if they pass the same names."""
        names = self._pending_calls[0].arguments.keys()
        leading_calls = itertools.takewhile(lambda call: call.arguments.keys() == names, self._pending_calls)
        batch = list(itertools.islice(leading_calls, self._max_size))
        del self._pending_calls[: len(batch)]
        return batch

    async def _run_batch(self, calls: list[PendingCall]) -> None:
        """If the method raises, run each call again alone: the exception may quote any caller's arguments."""
        if not (batch := [call for call in calls if not call.future.cancelled()]):
            return
        try:
            columns = {name: [call.arguments[name] for call in batch] for name in batch[0].arguments}
            outcomes = await self._call_method(columns, lambda results: _encode_rows(results, batch))
        except Exception as error:
            outcomes = [error] * len(batch) if len(batch) == 1 or isinstance(error, CallNotStarted) else None
        if outcomes is None:  # outside the handler, or the batch's exception would become each call's `__context__`
            for call in batch:
                await self._run_batch([call])
            return
        for call, outcome in zip(batch, outcomes, strict=True):
            if call.future.done():
                continue
            if isinstance(outcome, Exception):
                call.future.set_exception(outcome)
            else:
                call.future.set_result(outcome)


def _encode_rows(results: Any, batch: list[PendingCall]) -> list[bytes | Exception]:
    """Encode each caller's row now, since `results` may be a view of a buffer that the next batch overwrites."""
    if isinstance(results, str | dict) or not hasattr(results, "__len__") or len(results) != len(batch):
        raise ValueError(f"a batched method must return a list with one result for each of its {len(batch)} inputs")
    rows = [results.iloc[index] for index in range(len(batch))] if hasattr(results, "iloc") else results
    outcomes: list[bytes | Exception] = []
    for call, row in zip(batch, rows, strict=True):
        try:
            outcomes.append(call.encode(row))
        except Exception as error:
            outcomes.append(error)
    return outcomes
