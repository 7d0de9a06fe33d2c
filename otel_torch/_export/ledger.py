"""Where each of one destination's spans is. Any thread may use a ledger."""

from __future__ import annotations

import threading
from collections import Counter
from typing import Any, Final

WAITING: Final = "waiting"
SPOOLED: Final = "spooled"
DELIVERED: Final = "delivered"
_STATES = (DELIVERED, WAITING, SPOOLED)


class Dropped:
    """Reasons for drops. They are public: docs/delivery.md describes each."""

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


class Ledger:
    """A span's place is one of the three states, or the reason why it was dropped."""

    def __init__(self) -> None:
        # Re-entrant, because a signal handler may ask for the counts while its thread is reading them.
        self._lock = threading.RLock()
        self._places: Counter[str] = Counter()

    def add(self, count: int, place: str) -> None:
        with self._lock:
            self._places[place] += count

    def move(self, count: int, origin: str, place: str) -> None:
        with self._lock:
            self._places[origin] -= count
            self._places[place] += count

    def counts(self) -> dict[str, Any]:
        with self._lock:
            places = self._places.copy()
        reasons = {place: count for place, count in places.items() if count and place not in _STATES}
        states = {state: places[state] for state in _STATES}
        return {**states, "dropped": sum(reasons.values()), "reasons": reasons}

    def all_delivered(self) -> bool:
        """What a sampler passed over was never meant to arrive."""
        with self._lock:
            places = self._places.copy()
        return not any(count for place, count in places.items() if place not in (DELIVERED, Dropped.SAMPLER))
