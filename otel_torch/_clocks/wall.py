"""Turns monotonic times into Unix times. Only the pipeline thread calls it."""

from __future__ import annotations

import time
from collections import deque
from typing import NamedTuple

# NTP slews both clocks alike, so their difference changes only when the wall clock is set.
# Less than this is the noise of reading them.
_NOISE_NS = 20_000
# A clock set back is followed at a twentieth of the time that passes, so that traces keep their order.
_CATCH_UP = 20
# Enough for traces that began before the last few changes and are still to be sent.
_REMEMBERED = 16
# Traces are asked about in bursts, and one look serves a burst.
_BETWEEN_LOOKS_NS = 1_000_000


class _Setting(NamedTuple):
    """The wall clock's offset from the monotonic time `since` on, and ours just before."""

    since: int
    offset: int
    before: int

    def at(self, monotonic_ns: int) -> int:
        return max(self.offset, self.before - max(0, monotonic_ns - self.since) // _CATCH_UP)


class WallClock:
    def __init__(self) -> None:
        self._latest_asked, self._looked_at = time.monotonic_ns(), 0
        offset = sum(_offset_bounds()) // 2
        self._never_set, self._first_offset = True, offset
        self._settings = deque([_Setting(self._latest_asked, offset, offset)], maxlen=_REMEMBERED)

    def offset_at(self, monotonic_ns: int) -> int:
        """What to add to the times of a trace that starts then. Asking again gives the same answer."""
        if (now := time.monotonic_ns()) - self._looked_at > _BETWEEN_LOOKS_NS:
            self._looked_at = now
            self._notice_change()
        if monotonic_ns > self._latest_asked:
            self._latest_asked = monotonic_ns
        if self._never_set:
            return self._first_offset
        for setting in reversed(self._settings):
            if setting.since < monotonic_ns:
                return setting.at(monotonic_ns)
        return self._settings[0].before

    def _notice_change(self) -> None:
        low, high = _offset_bounds()
        last = self._settings[-1]
        if not low - _NOISE_NS <= last.offset <= high + _NOISE_NS:
            self._never_set, since = False, self._latest_asked
            before = last.at(since) if since > last.since else last.before
            self._settings.append(_Setting(since, (low + high) // 2, before))


def _offset_bounds() -> tuple[int, int]:
    """The tightest of a few readings, since the thread may be preempted between two clocks."""
    readings = [(time.monotonic_ns(), time.time_ns(), time.monotonic_ns()) for _ in range(3)]
    before, wall, after = min(readings, key=lambda reading: reading[2] - reading[0])
    return wall - after, wall - before
