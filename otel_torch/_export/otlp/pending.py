"""Encoded requests that the backend has not yet acknowledged: in memory at first, then in the spool.

The worker's thread adds requests and spools those that are overdue. The sender's thread takes and completes
them. `_lock` guards all of it, the spool included, and is never held while a request is being sent.
"""

from __future__ import annotations

import threading
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from otel_torch._common.faults import warn_once
from otel_torch._common.waiting import Event
from otel_torch._export.counters import SPOOLED, WAITING, Dropped, ExportCounters
from otel_torch._export.disk import QuotaExceeded, drop_reason
from otel_torch._export.encoding.encoder import Document
from otel_torch._export.sink import ExportResult
from otel_torch._export.spool import RecordLocation, Spool
from otel_torch._export.spool_format import RELEASED

# With the half second that a step takes to get here, a killed process loses under a second of steps.
OVERDUE_S = 0.4
# Bytes held while the spool cannot be written. Beyond this the worker's queue fills, and drops whole traces.
_MAX_IN_MEMORY = 4_000_000


@dataclass(eq=False)
class Request:
    content: bytes
    spans: int
    location: RecordLocation | None = None  # set once it is in the spool
    state: str = WAITING  # in which its spans are counted, if it is not in the spool


class PendingRequests:
    def __init__(self, spool: Spool, counters: ExportCounters) -> None:
        self._spool = spool
        self._counters = counters
        self._lock = threading.Lock()
        # Oldest first, with the time when each was added. The sender may be sending some of them.
        self._in_memory: dict[Request, tuple[float, Document]] = {}
        self._bytes_in_memory = 0
        self._disk_problem = Dropped.DISK_ERROR
        self._closed = False
        self.emptied = Event()
        self.emptied.set()

    @property
    def full(self) -> bool:
        return self._bytes_in_memory > _MAX_IN_MEMORY

    @property
    def folder(self) -> Path | None:
        return self._spool.folder

    def add(self, document: Document) -> None:
        with self._lock:
            self._spool.quota_for(document.source)
            self._in_memory[Request(document.content, document.spans)] = time.monotonic(), document
            self._bytes_in_memory += len(document.content)
            self.emptied.clear()

    def spool_overdue(self, age: float = OVERDUE_S) -> float | None:
        """Spool the requests that have waited `age` seconds. Returns the seconds until the next, or None."""
        with self._lock:
            for request, (added, document) in list(self._in_memory.items()):
                if (left := added + age - time.monotonic()) > 0 and not self.full:
                    return left
                try:
                    request.location = self._spool.append(document)
                except (OSError, QuotaExceeded) as error:
                    cause = getattr(error, "strerror", None) or error
                    warn_once("cannot spool to %s (%s), so an outage may lose spans", self.folder, cause)
                    self._disk_problem = drop_reason(error)
                    return OVERDUE_S
                self._remove_from_memory(request, SPOOLED)
            return None

    def take(self, size: int) -> list[Request]:
        """The oldest requests, of about `size` bytes in all. Complete them before taking more."""
        with self._lock:
            requests = [Request(content, where.spans, where) for where, content in self._spool.take(size)]
            if requests:
                return requests
            for request in self._in_memory:
                size -= len(request.content)
                if requests and size < 0:
                    break
                requests.append(request)
            if not requests:
                self.emptied.set()
            return requests

    def complete(self, requests: list[Request], counts: Counter[str]) -> None:
        """Record the backend's answer. It does not say which spans it rejected, so we count in order."""
        with self._lock:
            for request in requests:
                results, left = [], request.spans
                for state, available in counts.items():
                    count = min(available, left)
                    results.append(ExportResult(count, state))
                    counts[state] -= count
                    left -= count
                if request.location:
                    self._spool.complete(request.location, results)
                    continue
                for count, state in results:
                    self._counters.move(count, request.state, state)
                if self._in_memory.pop(request, None):
                    self._bytes_in_memory -= len(request.content)

    def adopt(self) -> None:
        """Add the spool files that other processes of this rank have released."""
        with self._lock:
            if not self._closed:
                self._spool.adopt()
            if self._spool:
                self.emptied.clear()

    def rank_is_spooling(self) -> bool:
        """Whether another process of this rank has spool files, which means that the backend is down."""
        with self._lock:
            return bool(self._spool.files_of_others())

    def release(self) -> None:
        """Put everything in the spool, for another process to send."""
        self.spool_overdue(age=0)
        with self._lock:
            self._spool.release()

    def close(self) -> bool:
        """Spool what is left, or else drop it. True if the spool has something of this rank to send."""
        self._closed = True
        self.release()
        with self._lock:
            for request in list(self._in_memory):
                self._remove_from_memory(request, self._disk_problem)
            self._spool.remove_empty_folders()
            return any(path.suffix == RELEASED for path in self._spool.files_of_others())

    def _remove_from_memory(self, request: Request, state: str) -> None:
        del self._in_memory[request]
        self._bytes_in_memory -= len(request.content)
        self._counters.move(request.spans, WAITING, state)
        request.state = state
