"""Runs the calls that `map` sends to a batched method in one request."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from cortexgrid_nb.runtime.http_error import CallNotStarted

BATCHES_PER_REQUEST = 8


async def run_map_calls(
    calls: list[dict[str, Any]], sizes: list[int], submit: Callable[[dict[str, Any]], Awaitable[bytes]], batch_size: int
) -> tuple[list[bytes], Exception | None]:
    """Return the results that precede the first call that fails, and that call's exception.

    Calls of similar encoded size share a batch, which keeps padding small. Only one batch is queued at a time, so
    other callers do not wait for all of them. The calls of a batch that raises run again alone, to find the cause.
    """
    outcomes: dict[int, bytes | BaseException] = {}
    order = sorted(range(len(calls)), key=sizes.__getitem__)
    for start in range(0, len(order), batch_size):
        indexes = order[start : start + batch_size]
        batch = await asyncio.gather(*(submit(calls[index]) for index in indexes), return_exceptions=True)
        outcomes.update(zip(indexes, batch, strict=True))
    if outcomes and all(isinstance(outcome, CallNotStarted) for outcome in outcomes.values()):
        raise CallNotStarted
    results = []
    for index, call in enumerate(calls):
        outcome = outcomes[index]
        if isinstance(outcome, Exception) and len(calls) == 1:
            return [], outcome
        try:
            results.append(outcome if isinstance(outcome, bytes) else await submit(call))
        except Exception as error:
            return results, error
    return results, None
