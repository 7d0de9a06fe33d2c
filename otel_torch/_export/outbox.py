"""Encoded requests that the backend has not yet acknowledged: in memory at first, then in the spool.

The lane's thread adds requests and spools those that are overdue. The courier's thread takes and settles
them. `_lock` guards all of it, the spool included, and is never held during a request.
"""

from __future__ import annotations

import threading
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from otel_torch._export.disk import OverBudget, reason_for
from otel_torch._export.encoding import Document
from otel_torch._export.ledger import SPOOLED, WAITING, Dropped, Ledger
from otel_torch._export.spool import Slot, Spool
from otel_torch._export.spool_format import RELEASED
from otel_torch._faults import warn_once
from otel_torch._pacing import Pacer

# With the half second that a step takes to get here, a killed process loses under a second of steps.
OVERDUE_S = 0.4
# Held in memory while the spool cannot be written. Beyond it the backlog fills, and sheds whole traces.
_MEMORY = 4_000_000


@dataclass(eq=False)
class Parcel:
    request: bytes
    spans: int
    slot: Slot | None = None  # set once it is in the spool
    place: str = WAITING  # until then


class Outbox:
    def __init__(self, spool: Spool, ledger: Ledger) -> None:
        self._spool = spool
        self._ledger = ledger
        self._lock = threading.Lock()
        # Those only in memory, in order, with when they came. Some may be on their way to the backend.
        self._held: dict[Parcel, tuple[float, Document]] = {}
        self._held_bytes = 0
        self._disk_problem = Dropped.DISK_ERROR
        self._released = False
        self.emptied = threading.Event()
        self.emptied.set()

    @property
    def full(self) -> bool:
        return self._held_bytes > _MEMORY

    @property
    def folder(self) -> Path | None:
        return self._spool.folder

    def add(self, document: Document) -> None:
        with self._lock:
            self._spool.follow(document.source)
            self._held[Parcel(document.content, document.spans)] = time.monotonic(), document
            self._held_bytes += len(document.content)
            self.emptied.clear()

    def spool_overdue(self, pacer: Pacer, age: float = OVERDUE_S) -> float | None:
        """Spool what has waited this long. Return the seconds until there will be more, or None."""
        with self._lock:
            for parcel, (added, document) in list(self._held.items()):
                if (left := added + age - time.monotonic()) > 0 and not self.full:
                    return left
                try:
                    parcel.slot = self._spool.append(document, pacer)
                except (OSError, OverBudget) as error:
                    cause = getattr(error, "strerror", None) or error
                    warn_once("cannot spool to %s (%s), so an outage may lose spans", self.folder, cause)
                    self._disk_problem = reason_for(error)
                    return OVERDUE_S
                self._let_go(parcel, SPOOLED)
                pacer.breathe()
            return None

    def take(self, size: int) -> list[Parcel]:
        """The oldest requests, of about `size` bytes in all. Settle them before taking more."""
        with self._lock:
            parcels = [Parcel(request, slot.spans, slot) for slot, request in self._spool.take(size)]
            if parcels:
                return parcels
            for parcel in self._held:
                size -= len(parcel.request)
                if parcels and size < 0:
                    break
                parcels.append(parcel)
            if not parcels:
                self.emptied.set()
            return parcels

    def settle(self, parcels: list[Parcel], places: Counter[str]) -> None:
        """The server does not say which spans it rejected, so the counts are dealt out in order."""
        with self._lock:
            for parcel in parcels:
                shares, left = [], parcel.spans
                for place, count in places.items():
                    shares.append((min(count, left), place))
                    places[place] -= min(count, left)
                    left -= min(count, left)
                if parcel.slot:
                    self._spool.settle(parcel.slot, shares)
                    continue
                for count, place in shares:
                    self._ledger.move(count, parcel.place, place)
                if self._held.pop(parcel, None):
                    self._held_bytes -= len(parcel.request)

    def adopt(self, pacer: Pacer) -> None:
        with self._lock:
            if not self._released:
                self._spool.adopt(pacer)
            if self._spool:
                self.emptied.clear()

    def rank_is_spooling(self, pacer: Pacer) -> bool:
        """Whether another process of this rank has found the backend away."""
        with self._lock:
            return bool(self._spool.others(pacer))

    def hand_over(self, pacer: Pacer) -> None:
        """Leave everything in the spool, for another process to send."""
        self.spool_overdue(pacer, age=0)
        with self._lock:
            self._spool.release()

    def close(self, pacer: Pacer) -> bool:
        """Spool what is left, or else drop it. True if the spool has something of this rank to send."""
        self._released = True
        self.hand_over(pacer)
        with self._lock:
            for parcel in list(self._held):
                self._let_go(parcel, self._disk_problem)
            self._spool.remove_empty_folders()
            return any(path.suffix == RELEASED for path in self._spool.others(pacer))

    def _let_go(self, parcel: Parcel, place: str) -> None:
        del self._held[parcel]
        self._held_bytes -= len(parcel.request)
        self._ledger.move(parcel.spans, WAITING, place)
        parcel.place = place
