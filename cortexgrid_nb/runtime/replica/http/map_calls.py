"""Runs the many calls of one request, such as those of `map`, without making other callers wait for all of them."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Sequence, Sized
from typing import Any

from cortexgrid_nb.protocol import codec
from cortexgrid_nb.runtime.http_error import CallNotStarted, HTTPError

BATCHES_PER_REQUEST = 8


def group_by_length(items: Sequence[Sized], group_size: int) -> list[list[int]]:
    """Return groups of indexes into `items`. Items of similar length share a group, which keeps padding small."""
    indexes = list(range(len(items)))
    if len(items) > group_size:
        indexes.sort(key=lambda index: len(items[index]))
    return [indexes[start : start + group_size] for start in range(0, len(items), group_size)]


async def run_in_batches[T: Sized](
    items: Sequence[T], submit: Callable[[T], Awaitable[Any]], batch_size: int, *, return_exceptions: bool = False
) -> list[Any]:
    """Return the outcome of `submit` for each item, in order. Only one batch is queued at a time."""
    outcomes: list[Any] = [None] * len(items)
    for indexes in group_by_length(items, batch_size):
        batch = await asyncio.gather(*(submit(items[index]) for index in indexes), return_exceptions=True)
        for index, outcome in zip(indexes, batch, strict=True):
            if isinstance(outcome, BaseException) and not return_exceptions:
                raise outcome
            outcomes[index] = outcome
    if outcomes and all(isinstance(outcome, CallNotStarted) for outcome in outcomes):
        raise CallNotStarted
    return outcomes


def encode_map_response(outcomes: list[bytes | Exception], report_error: Callable[[Exception], HTTPError]) -> bytes:
    """Encode the leading results and the first error, which is all that a client of 0.2.0 reads.

    That error holds the outcomes that follow it.
    """
    encoded: list[Any] = []
    for outcome in outcomes:
        if isinstance(outcome, Exception):
            error = report_error(outcome)
            encoded.append((error.status, error.error))
        else:
            encoded.append(outcome)
    for index, entry in enumerate(encoded):
        if isinstance(entry, tuple):
            return codec.pack((encoded[:index], (entry[0], entry[1] | {"later_outcomes": encoded[index + 1 :]})))
    return codec.pack((encoded, None))
