"""How a replica describes its oldest call."""

import time
from types import SimpleNamespace

import pytest

from cortexgrid_nb.runtime.replica.model import threads
from cortexgrid_nb.runtime.replica.model.long_calls import LongCallDetector


@pytest.mark.parametrize(
    ("thread_ages_s", "expected"),
    [([], "has run"), ([7], "has run"), ([0.5], "has been queued or running")],
)
def test_time_in_the_queue_is_not_reported_as_run_time(thread_ages_s, expected, monkeypatch):
    now = time.monotonic()
    calls = {index: threads.ThreadCall(now - age_s, None, None) for index, age_s in enumerate(thread_ages_s)}
    monkeypatch.setattr(threads, "running_calls", calls)
    request = SimpleNamespace(started_at=now - 7, task=None, scope={"path": "/r/a/b/c/echo"})
    call = LongCallDetector().find_long_call([request])
    assert str(call).startswith(f"a call to echo {expected} for ")
