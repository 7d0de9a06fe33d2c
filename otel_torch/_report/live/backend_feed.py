"""Reads what has come to Jaeger or Tempo since the last time.

Both search by when spans began, and not by when they came. So each search starts a little before the newest
trace so far. That also finds a stall, whose span begins where progress ended, however long ago that was.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator

from otel_torch._report.readers.builder import TableBuilder
from otel_torch._report.readers.errors import GIVE_THE_QUERY_API, SourceError
from otel_torch._report.readers.formats import SHAPE_ERRORS, Document, shape_problem
from otel_torch._report.readers.jaeger import Jaeger
from otel_torch._report.readers.source import Request, connect, recognise
from otel_torch._report.readers.tempo import Tempo

# Ranks send their parts of a step at different moments, and their clocks differ.
_OVERLAP_S = 10
_FIRST_AGE_S, _FURTHER = 300, 8
_TIMEOUT_S = 15


class BackendFeed:
    interval_s = 4.0

    def __init__(self, request: Request) -> None:
        """Raises `SourceError` for a wrong URL."""
        self._api, self._since_s = connect(request, _TIMEOUT_S), request.since_s
        self.trace_url: str | None = None
        self.rewind()

    def rewind(self) -> None:
        self._newest_start_s: float | None = None

    def newest_run(self) -> str | None:
        with self._backend(self._since_s) as backend:
            return backend.newest_run()

    def read_new(self, builder: TableBuilder) -> Iterator[None]:
        """As `FileFeed.read_new`. Raises `SourceError`, and then starts from the same place next time."""
        newest = self._newest_start_s
        for age in self._ages():
            with self._backend(age) as backend:
                for document in backend.documents(builder.run_id or ""):
                    builder.add(document, self._api.url)
                    newest = max(newest or 0, _start_s(document))
                    yield
            if newest:
                break
        self._newest_start_s = newest

    def close(self) -> None:
        self._api.close()

    def _ages(self) -> Iterator[float]:
        """At first it looks back only as far as it must to find the run."""
        if self._newest_start_s:
            yield max(time.time() - self._newest_start_s, 0) + _OVERLAP_S
            return
        age = _FIRST_AGE_S
        while age < self._since_s:
            yield age
            age *= _FURTHER
        yield self._since_s

    @contextlib.contextmanager
    def _backend(self, age_s: float) -> Iterator[Jaeger | Tempo]:
        try:
            backend = recognise(self._api, age_s, [])
            self.trace_url = backend.trace_url
            yield backend
        except SHAPE_ERRORS as error:
            raise SourceError(
                self._api.url, f"unexpected answer: {shape_problem(error)}; {GIVE_THE_QUERY_API}"
            ) from None


def _start_s(trace: Document) -> float:
    spans = (
        span for part in trace["resourceSpans"] for scope in part["scopeSpans"] for span in scope["spans"]
    )
    return min((int(span.get("startTimeUnixNano", 0)) for span in spans), default=0) / 1e9
