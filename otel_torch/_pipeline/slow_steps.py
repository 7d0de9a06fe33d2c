"""Tells a step that was unusually slow for this rank."""

from __future__ import annotations

from collections import deque

# Well under the 3 times at which every rank must agree, and well over ordinary jitter.
_SLOW_FACTOR = 2
_REMEMBERED = 64
_ENOUGH = 4
_BETWEEN_SORTS = 16


class SlowSteps:
    def __init__(self) -> None:
        self._recent: deque[int] = deque(maxlen=_REMEMBERED)
        self._limit = float("inf")
        self._count = 0

    def is_slow(self, duration: int) -> bool:
        """Against the median of recent steps, so that a lasting change soon becomes the usual."""
        slow = duration > self._limit
        self._recent.append(duration)
        self._count += 1
        if self._count % (_ENOUGH if self._count < _REMEMBERED else _BETWEEN_SORTS) == 0:
            self._limit = _SLOW_FACTOR * sorted(self._recent)[(len(self._recent) - 1) // 2]
        return slow
