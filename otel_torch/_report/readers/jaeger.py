"""Reads one run from Jaeger's query API.

Its search has no paging and answers with whole traces. So the reader walks back through time, in windows
sized to fit in one answer.
"""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from datetime import datetime, timedelta, timezone
from typing import Any, NamedTuple

from otel_torch._common import names
from otel_torch._report.readers.builder import newest_run
from otel_torch._report.readers.formats import Document, NotTraces, documents_in
from otel_torch._report.readers.query_api import QueryApi

# Windows aim at far fewer traces than are asked for, since a full answer has to be asked for again.
_LIMIT = 1000
_AIM_TRACES, _AIM_SPANS = 200, 30_000
_FIRST_WIDTH_US = 10**6
_MOST_AT_ONE_MOMENT = 2**17
# The job's clocks may be ahead of this machine's.
_FUTURE_S = 3600
_EPOCH = datetime.fromtimestamp(0, timezone.utc)


class _Trace(NamedTuple):
    parts: list[Any]  # OTLP `ResourceSpans`
    starts: list[int]  # of its spans, in microseconds


class Jaeger:
    def __init__(self, api: QueryApi, services: list[str], oldest_s: int, now_s: int) -> None:
        self._api, self._services = api, services
        self._low, self._high = oldest_s * 10**6, (now_s + _FUTURE_S) * 10**6
        self.trace_url = f"{api.url}/trace/{{trace_id}}"

    def newest_run(self) -> str | None:
        runs, met = [], set()
        for service in self._services:
            for traces in () if service in met else self._newest_traces(service):
                if latest := newest_run(map(_document, traces)):
                    runs.append(latest)
                    met |= {_service(part) for trace in traces for part in trace.parts}
                    break
        return max(runs)[1] if runs else None

    def documents(self, run_id: str) -> Iterator[Document]:
        # Versions that do not know this filter ignore it; the builder then passes over other runs.
        of_run = {"query.attributes": json.dumps({names.RUN_ID: run_id})}
        in_steps: dict[str, set[str]] = defaultdict(set)  # by service, the names of this run's spans
        seen: set[str] = set()
        for service in self._services:
            if service in in_steps:
                # With a service for each rank, this one's steps came with another's. Ask for the rest.
                rest = self._operations(service) - (in_steps[service] - {names.Kind.STALL})
                searches = [{**of_run, "query.operation_name": name} for name in sorted(rest)]
            else:
                searches = [of_run] if self._is_ours(service) else []
            for filters in searches:
                for trace in self._walk({"query.service_name": service, **filters}, seen):
                    for part in trace.parts:
                        if found := _names_in_steps(part, run_id):
                            in_steps[_service(part)] |= found
                    yield _document(trace)

    def _is_ours(self, service: str) -> bool:
        """A busy service of another kind must not be downloaded whole."""
        if self._trains(service):
            return True
        traces = self._ask({"query.service_name": service}, self._low, self._high, 5)
        return bool(newest_run(map(_document, traces.values())))

    def _trains(self, service: str) -> bool:
        return any(name.partition(" ")[0] == names.Kind.RANK for name in self._operations(service))

    def _operations(self, service: str) -> set[str]:
        answers = self._api.values("/api/v3/operations", {"service": service})
        return {operation["name"] for answer in answers for operation in answer.get("operations") or ()}

    def _newest_traces(self, service: str) -> Iterator[list[_Trace]]:
        """The newest few, and then older ones of a service that trains.

        Some stores answer with the traces that arrived last, so it asks until there is nothing newer.
        """
        query, low, newest = {"query.service_name": service}, self._low, list[_Trace]()
        limit = 2
        while traces := self._ask(query, low, self._high, limit):
            newest += traces.values()
            low, limit = max(low, *(max(trace.starts) for trace in newest)) + 1, min(2 * limit, _AIM_TRACES)
            if low >= self._high or (len(newest) > _AIM_TRACES and not self._trains(service)):
                break
        yield newest
        if self._trains(service):
            yield from ([trace] for trace in self._walk(query, set()))

    def _walk(self, query: Mapping[str, str], seen: set[str]) -> Iterator[_Trace]:
        """Each trace that is not in `seen`. Only one at the edge of a window is downloaded twice."""
        high, width, limit, low = self._high, _FIRST_WIDTH_US, _LIMIT, None
        while high > self._low:
            if low is None:
                # One trace shows where the next ones are, however long the silence before it.
                if not (probe := self._ask(query, self._low, high, 1)):
                    return
                low = max(max(_starts_within(trace, self._low, high)) for trace in probe.values()) - width
            low = max(low, self._low)
            traces = self._ask(query, low, high, limit)
            new = [trace for trace_id, trace in traces.items() if trace_id not in seen]
            seen.update(traces)
            yield from new
            within = [_starts_within(trace, low, high) for trace in traces.values()]
            if len(traces) >= limit:
                if limit >= _MOST_AT_ONE_MOMENT:
                    raise NotTraces(f"more than {limit:,} traces at one moment")
                cut = sorted(map(max, within))[-_AIM_TRACES]
                low, limit = (cut, limit) if low < cut < high else (low, 4 * limit)
                width = high - low
            elif not traces:
                high, low = low, None
            else:
                # On Cassandra the limit counts spans, so an answer with room can still lack the window's
                # older traces. The next window therefore begins with the oldest trace in this answer.
                high = min(map(max, within)) if new else min(map(min, within)) - 1
                fill = max(
                    len(traces) / _AIM_TRACES, sum(len(t.starts) for t in traces.values()) / _AIM_SPANS
                )
                covered = max(map(max, within)) - low
                width = max(1000, int(min(covered, width) / max(fill, 1 / 4)))
                low, limit = high - width, _LIMIT

    def _ask(self, query: Mapping[str, str], low: int, high: int, limit: int) -> dict[str, _Trace]:
        parameters = {
            **query,
            "query.start_time_min": _timestamp(low),
            # Spans start on nanoseconds, so this takes in all of the last microsecond.
            "query.start_time_max": _timestamp(high).replace("Z", "999Z"),
            "query.num_traces": limit,
            # Jaeger's own skew adjustment would hide the rank that came late.
            "query.raw_traces": "true",
        }
        traces: dict[str, _Trace] = defaultdict(lambda: _Trace([], []))
        for document in documents_in(self._api.values("/api/v3/traces", parameters)):
            # Jaeger puts no two traces under one resource.
            for part in document["resourceSpans"]:
                if spans := _spans(part):
                    trace = traces[spans[0]["traceId"]]
                    trace.parts.append(part)
                    trace.starts.extend(int(span.get("startTimeUnixNano", 0)) // 1000 for span in spans)
        return traces


def _starts_within(trace: _Trace, low: int, high: int) -> list[int]:
    return [start for start in trace.starts if low <= start <= high] or [low]


def _timestamp(microseconds: int) -> str:
    return f"{_EPOCH + timedelta(microseconds=microseconds):%Y-%m-%dT%H:%M:%S.%fZ}"


def _document(trace: _Trace) -> Document:
    return {"resourceSpans": trace.parts}


def _spans(part: Any) -> list[Any]:
    return [span for scope in part["scopeSpans"] for span in scope["spans"]]


def _resource_text(part: Any, key: str) -> str:
    items = part.get("resource", {}).get("attributes", ())
    return next((str(item["value"].get("stringValue")) for item in items if item["key"] == key), "")


def _service(part: Any) -> str:
    return _resource_text(part, "service.name")


def _names_in_steps(part: Any, run_id: str) -> set[str]:
    spans = _spans(part) if _resource_text(part, names.RUN_ID) in (run_id, "") else ()
    return {s.get("name", "") for s in spans if any(a["key"] == names.STEP for a in s.get("attributes", ()))}
