"""How a replica describes its oldest call."""

import time

import pytest

from cortexgrid_nb.runtime.replica.model.long_calls import LongCallDetector


@pytest.mark.parametrize(
    ("thread_ages_s", "expected"),
    [([], "has run"), ([7], "has run"), ([0.5], "has been queued or running")],
)
def test_time_in_the_queue_is_not_reported_as_run_time(thread_ages_s, expected):
    now = time.monotonic()
    detector = LongCallDetector({thread_id: now - age_s for thread_id, age_s in enumerate(thread_ages_s)})
    call = detector.find_long_call({None: (now - 7, "/r/a/b/c/echo")})
    assert str(call).startswith(f"a call to echo {expected} for ")
