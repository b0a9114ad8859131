"""Ends a child process with its parent."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable

PR_SET_PDEATHSIG = 1


def create_parent_watch(signal_number: int) -> Callable[[], object]:
    """Return a `preexec_fn`, after which the child gets `signal_number` when the thread that started it ends."""
    return functools.partial(ctypes.CDLL(None).prctl, PR_SET_PDEATHSIG, signal_number)
