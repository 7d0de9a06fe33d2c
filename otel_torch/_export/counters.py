"""Counts one destination's spans by what has happened to them. Any thread may use the counters."""

from __future__ import annotations

import threading
from collections import Counter
from typing import Any, Final

WAITING: Final = "waiting"
SPOOLED: Final = "spooled"
DELIVERED: Final = "delivered"
_NOT_DROPPED = (DELIVERED, WAITING, SPOOLED)


class Dropped:
    """Reasons for drops. They are public: docs/reference/delivery.md describes each."""

    SAMPLER: Final = "sampler"
    OVERLOADED: Final = "overloaded"
    QUEUE_FULL: Final = "queue_full"
    REFUSED: Final = "refused"
    PARTIAL_SUCCESS: Final = "partial_success"
    TOO_LARGE: Final = "too_large"
    MAX_DISK: Final = "max_disk"
    DISK_ERROR: Final = "disk_error"
    EXPORT_FAILED: Final = "export_failed"
    SHUTDOWN: Final = "shutdown"
    FAULT: Final = "fault"


class ExportCounters:
    """Each span is counted in one state: waiting, spooled, delivered, or the reason why it was dropped."""

    def __init__(self) -> None:
        # Re-entrant, because a signal handler may ask for the counts while its thread is reading them.
        self._lock = threading.RLock()
        self._counts: Counter[str] = Counter()

    def add(self, count: int, state: str) -> None:
        with self._lock:
            self._counts[state] += count

    def move(self, count: int, old_state: str, state: str) -> None:
        with self._lock:
            self._counts[old_state] -= count
            self._counts[state] += count

    def counts(self) -> dict[str, Any]:
        with self._lock:
            counts = self._counts.copy()
        reasons = {state: count for state, count in counts.items() if count and state not in _NOT_DROPPED}
        others = {state: counts[state] for state in _NOT_DROPPED}
        return {**others, "dropped": sum(reasons.values()), "reasons": reasons}

    def all_delivered(self) -> bool:
        """Spans that a sampler dropped do not count, since they were never meant to arrive."""
        with self._lock:
            counts = self._counts.copy()
        return not any(count for state, count in counts.items() if state not in (DELIVERED, Dropped.SAMPLER))
