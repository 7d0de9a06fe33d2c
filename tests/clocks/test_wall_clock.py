"""The offset from monotonic to Unix time, under any series of changes to the wall clock."""

import itertools
import time
from unittest import mock

from hypothesis import given
from hypothesis import strategies as st

from otel_torch._clocks.wall import WallClock
from tests.clocks.truth import DAY, MS, SECOND

changes = st.one_of(st.just(0), st.integers(-3600 * SECOND, 3600 * SECOND))


@given(st.lists(st.tuples(st.integers(MS, 100 * SECOND), changes), min_size=1, max_size=12))
def test_traces_keep_their_order_and_their_offsets_and_the_clock_is_rejoined(history):
    now, offset = SECOND, 10**18
    with mock.patch.multiple(time, monotonic_ns=lambda: now, time_ns=lambda: now + offset):
        clock = WallClock()
        given_out = {}
        for pause, change in history:
            now += pause
            offset += change
            given_out[now] = clock.offset_at(now)
        now += 30 * DAY
        assert abs(clock.offset_at(now) - offset) <= 20_000
        assert {start: clock.offset_at(start) for start in given_out} == given_out
    starts = [start + given for start, given in given_out.items()]
    assert all(first < second for first, second in itertools.pairwise(starts))
