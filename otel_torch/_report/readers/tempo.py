"""Reads one run from Tempo's query API.

Tempo's search has no paging, and these rules on time (as of 3.0):

- It leaves out the last 30 seconds, and looks in the live store only for the last 15 minutes.
- Spans that came late lie in a block whose range begins just before their arrival. Only a search that reaches
  from their own time to their arrival finds them. So windows stay wide, and the limit grows instead.
- A search from 0 to 0 has no time range, and covers all that is in the live store.

Traces are fetched by a pool of threads, which share only the API's session.
"""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

from otel_torch._common import names
from otel_torch._report.model import Note
from otel_torch._report.readers.builder import newest_run
from otel_torch._report.readers.formats import Document, documents_in
from otel_torch._report.readers.query_api import BadRequest, QueryApi

_LIMITS = (500, 4000, 32_000, 2**18)  # the last is the most that Tempo accepts by default
_WEEK_S = 7 * 86400  # the widest window that it accepts
_LIVE_S = 15 * 60
# The job's clocks, or Tempo's, may be ahead of this machine's.
_FUTURE_S = 300
_THREADS = 8


class Tempo:
    def __init__(self, api: QueryApi, oldest_s: int, now_s: int, notes: list[Note]) -> None:
        self._api, self._oldest, self._now, self._notes = api, oldest_s, now_s, notes
        self._fetched: dict[str, list[Document]] = {}  # while looking for the newest run
        self._incomplete: set[str] = set()
        self._overflowed = False
        self.trace_url = f"{api.url}/api/v2/traces/{{trace_id}}"

    def newest_run(self) -> str | None:
        live = self._search_live('!= ""')
        ages = (age for age in (_LIVE_S, 6 * 3600, 2 * 86400) if age < self._now - self._oldest)
        for oldest in (*(self._now - age for age in ages), self._oldest):
            found = self._search_since('!= ""', oldest)
            found |= {trace_id: start for trace_id, start in live.items() if start >= oldest}
            for trace_id in sorted(found, key=found.__getitem__, reverse=True):
                if trace_id not in self._fetched:
                    self._fetched[trace_id] = self._trace(trace_id)
                if latest := newest_run(self._fetched[trace_id]):
                    if not live and (age := self._now - latest[0] / 1e9) > _LIVE_S:
                        self._notes.append(Note("tempo_may_hide_newer", {"age": age * 1e9}))
                    self._overflowed = False
                    return latest[1]
        return None

    def documents(self, run_id: str) -> Iterator[Document]:
        condition = f"= {json.dumps(run_id, ensure_ascii=False)}"
        found = self._search_since(condition, self._oldest) | self._search_live(condition)
        trace_ids = [trace_id for trace_id, start in found.items() if start >= self._oldest]
        with ThreadPoolExecutor(_THREADS) as pool:
            # A few at a time, so that answers do not pile up in memory.
            for first in range(0, len(trace_ids), 4 * _THREADS):
                for documents in pool.map(self._trace, trace_ids[first : first + 4 * _THREADS]):
                    yield from documents
        if incomplete := self._incomplete.intersection(trace_ids):
            self._notes.append(Note("tempo_partial", {"traces": len(incomplete)}))
        if self._overflowed:
            self._notes.append(Note("tempo_overflow", {}))

    def _search_live(self, condition: str) -> dict[str, int]:
        with contextlib.suppress(BadRequest):
            return self._search(condition, 0, 0)[0]
        return {}

    def _search_since(self, condition: str, oldest: int) -> dict[str, int]:
        ends = range(self._now + _FUTURE_S, oldest, -_WEEK_S)
        windows = [(max(oldest, end - _WEEK_S), end) for end in ends]
        found: dict[str, int] = {}
        while windows:
            low, high = windows.pop()
            answer, is_whole = self._search(condition, low, high)
            found |= answer
            if not is_whole:
                # The last resort, since the halves may miss spans that came late.
                self._overflowed = True
                inside = sorted(start for start in answer.values() if low < start < min(high, self._now - 60))
                windows += [(low, cut := inside[len(inside) // 2]), (cut, high)] if inside else []
        return found

    def _search(self, condition: str, low: int, high: int) -> tuple[dict[str, int], bool]:
        """When each trace starts, in seconds, and whether that is all of them."""
        query = f"{{ resource.{names.RUN_ID} {condition} || span.{names.RUN_ID} {condition} }}"
        found: dict[str, int] = {}
        for limit in _LIMITS:
            try:
                (answer,) = self._api.values(
                    "/api/search", {"q": query, "start": low, "end": high, "limit": limit}
                )
            except BadRequest:
                if not found:
                    raise
                break  # This server allows a lower limit than the default.
            traces = answer.get("traces") or []
            found |= {trace["traceID"]: int(trace.get("startTimeUnixNano", 0)) // 10**9 for trace in traces}
            if len(traces) < limit:
                return found, True
        return found, False

    def _trace(self, trace_id: str) -> list[Document]:
        if trace_id in self._fetched:
            return self._fetched[trace_id]
        answers = self._api.values(f"/api/v2/traces/{quote(trace_id, safe='')}", {"span_pruning": "false"})
        if not answers or not answers[0].get("trace") or answers[0].get("status") == "PARTIAL":
            self._incomplete.add(trace_id)
        return list(documents_in([answer.get("trace", {}) for answer in answers]))
