"""Loads one run from the query API of Jaeger or Tempo.

Neither pages its search, so a time window whose answer is full is split until every answer has room.
Tempo's traces are fetched by a pool of threads; only the calling thread touches the store.
"""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta, timezone
from typing import Any, TypeVar
from urllib.parse import quote

from otel_torch import _names
from otel_torch._analysis.files import SourceError
from otel_torch._analysis.formats import SHAPE_ERRORS, Document, NotTraces, documents_in, shape_problem
from otel_torch._analysis.loading import Loaded
from otel_torch._analysis.query_api import QueryApi
from otel_torch._analysis.spans import SpanStore, newest_run
from otel_torch._analysis.wording import counted, duration

_Content = TypeVar("_Content")

# Jaeger answers with whole traces, and one can hold 10,000 spans.
_JAEGER_LIMIT = 50
_TEMPO_LIMIT = 500
# Tempo refuses to search more than a week at once.
_TEMPO_WINDOW_S = 6 * 86400
_TEMPO_THREADS = 8
_MOST_AT_ONE_MOMENT = 2**17
# The job's clocks may be ahead of this machine's.
_FUTURE_S = 3600
_EPOCH = datetime.fromtimestamp(0, timezone.utc)


def load_backend(
    url: str,
    run_id: str | None,
    steps: range | None,
    progress: Callable[[str], None],
    headers: Mapping[str, str],
    since_s: float,
) -> Loaded:
    api, now = QueryApi(url, headers), int(time.time())
    window = int(max(1, now - since_s)), now + _FUTURE_S
    loaded = Loaded(SpanStore(run_id, steps))
    try:
        backend = _recognise(api, window, loaded)
        if (run_id := run_id or backend.newest_run()) is not None:
            loaded.store.run_id = run_id
            for document in backend.documents(run_id):
                try:
                    loaded.store.add(document)
                except SHAPE_ERRORS as error:
                    loaded.problems.append(SourceError(api.url, shape_problem(error)))
                progress(f"fetching from {api.url}, {loaded.store.seen:,} spans so far")
    except SHAPE_ERRORS as error:
        raise SourceError(api.url, f"unexpected answer: {shape_problem(error)}") from None
    if not (loaded.store.pieces or loaded.store.outside_steps or loaded.problems):
        what = "from otel-torch" if run_id is None else f"of the run {run_id!r}"
        age = counted(since_s / 86400, "day") if since_s >= 86400 else duration(since_s * 1e9)
        raise SourceError(api.url, f"no spans {what} in the last {age}; see --since")
    return loaded


def _recognise(api: QueryApi, window: tuple[int, int], loaded: Loaded) -> _Jaeger | _Tempo:
    # Jaeger answers paths that it does not know with its UI's page.
    if (api.get("/api/echo") or "").strip() == "echo":
        return _Tempo(api, window, loaded)
    if (services := api.get("/api/v3/services") or "").lstrip().startswith("{"):
        return _Jaeger(api, window, loaded, sorted(json.loads(services).get("services") or ()))
    raise SourceError(api.url, "this is neither Jaeger's query API (port 16686) nor Tempo's (port 3200)")


def _narrowed(
    search: Callable[[int, int, int], tuple[list[int], _Content]], low: int, high: int, limit: int
) -> Iterator[_Content]:
    """The answers that had room, newest window first. `search` also gives each trace's start."""
    windows = [(low, high, limit)]
    while windows:
        low, high, most = windows.pop()
        starts, content = search(low, high, most)
        if len(starts) < most:
            yield content
        elif high - low > 1:
            # Answers favour the newest traces, so most of this one will fit in the later window.
            inside = sorted(start for start in starts if low < start < high)
            cut = inside[len(inside) // 5] if inside else (low + high) // 2
            windows += [(low, cut, limit), (cut, high, limit)]
        elif most < _MOST_AT_ONE_MOMENT:
            windows.append((low, high, most * 4))
        else:
            raise NotTraces(f"more than {most:,} traces at one moment")


def _services_in(documents: list[Document]) -> set[str]:
    resources = (part.get("resource", {}) for document in documents for part in document["resourceSpans"])
    items = (item for resource in resources for item in resource.get("attributes", ()))
    return {item["value"].get("stringValue") for item in items if item["key"] == "service.name"}


class _Jaeger:
    def __init__(self, api: QueryApi, window: tuple[int, int], loaded: Loaded, services: list[str]) -> None:
        self._api, self._services, self._store = api, services, loaded.store
        self._window = window[0] * 10**6, window[1] * 10**6
        loaded.trace_url = f"{api.url}/trace/{{trace_id}}"

    def newest_run(self) -> str | None:
        runs, met = [], set()
        for service in self._services:
            for documents in self._search(service) if service not in met else ():
                if latest := newest_run(documents):
                    runs.append(latest)
                    met |= _services_in(documents)
                if latest or (documents and not self._trains(service)):
                    break
        return max(runs)[1] if runs else None

    def documents(self, run_id: str) -> Iterator[Document]:
        # Versions that do not know this filter ignore it; the store then passes over other runs.
        of_run = {"query.attributes": json.dumps({_names.RUN_ID: run_id})}
        in_steps: dict[str, set[str]] = {}
        for service in self._services:
            if service in in_steps:
                # With a service for each rank, this one's steps came with another's. Ask for the rest.
                rest = self._operations(service) - (in_steps[service] - {_names.Kind.STALL})
                searches = [{**of_run, "query.operation_name": name} for name in sorted(rest)]
            else:
                searches = [of_run] if self._is_ours(service) else []
            for filters in searches:
                yield from (document for answer in self._search(service, filters) for document in answer)
            if searches == [of_run]:
                in_steps = self._names_in_steps()

    def _names_in_steps(self) -> dict[str, set[str]]:
        names: dict[str, set[str]] = {}
        for piece in self._store.pieces.values():
            if found := {span.name for span in piece.spans.values() if span.step is not None}:
                names.setdefault(piece.process.service, set()).update(found)
        return names

    def _is_ours(self, service: str) -> bool:
        """A busy service of another kind must not be downloaded whole."""
        return self._trains(service) or bool(newest_run(self._ask(service, {}, *self._window, 5)[1]))

    def _trains(self, service: str) -> bool:
        return any(name.partition(" ")[0] == _names.Kind.RANK for name in self._operations(service))

    def _operations(self, service: str) -> set[str]:
        answers = self._api.values("/api/v3/operations", {"service": service})
        return {operation["name"] for answer in answers for operation in answer.get("operations") or ()}

    def _search(self, service: str, filters: Mapping[str, str] | None = None) -> Iterator[list[Document]]:
        return _narrowed(
            lambda *window: self._ask(service, filters or {}, *window), *self._window, _JAEGER_LIMIT
        )

    def _ask(
        self, service: str, filters: Mapping[str, str], low: int, high: int, limit: int
    ) -> tuple[list[int], list[Document]]:
        query = {
            "query.service_name": service,
            "query.start_time_min": f"{_EPOCH + timedelta(microseconds=low):%Y-%m-%dT%H:%M:%S.%fZ}",
            "query.start_time_max": f"{_EPOCH + timedelta(microseconds=high):%Y-%m-%dT%H:%M:%S.%fZ}",
            "query.num_traces": limit,
            # Jaeger's own skew adjustment would hide the rank that came late.
            "query.raw_traces": "true",
        }
        documents = list(documents_in(self._api.values("/api/v3/traces", {**query, **filters})))
        starts: dict[str, int] = {}
        for scope in (s for d in documents for part in d["resourceSpans"] for s in part["scopeSpans"]):
            for span in scope["spans"]:
                start = int(span.get("startTimeUnixNano", 0)) // 1000
                starts[span["traceId"]] = min(start, starts.get(span["traceId"], start))
        return list(starts.values()), documents


class _Tempo:
    def __init__(self, api: QueryApi, window: tuple[int, int], loaded: Loaded) -> None:
        self._api, self._window, self._notes = api, window, loaded.notes
        self._incomplete: set[str] = set()
        loaded.trace_url = f"{api.url}/api/v2/traces/{{trace_id}}"

    def newest_run(self) -> str | None:
        traces = (self._trace(trace_id) for ids in self._search('!= ""') for trace_id in ids)
        return next((latest[1] for documents in traces if (latest := newest_run(documents))), None)

    def documents(self, run_id: str) -> Iterator[Document]:
        found = self._search(f"= {json.dumps(run_id, ensure_ascii=False)}")
        trace_ids = list(dict.fromkeys(trace_id for ids in found for trace_id in ids))
        with ThreadPoolExecutor(_TEMPO_THREADS) as pool:
            # A few at a time, so that answers do not pile up in memory.
            for first in range(0, len(trace_ids), 4 * _TEMPO_THREADS):
                for documents in pool.map(self._trace, trace_ids[first : first + 4 * _TEMPO_THREADS]):
                    yield from documents
        if self._incomplete:
            self._notes.append(
                f"The data is cut short: Tempo gave only a part, or none, of "
                f"{counted(len(self._incomplete), 'trace')}. See its max_bytes_per_trace."
            )

    def _search(self, condition: str) -> Iterator[list[str]]:
        """Trace ids, newest first."""
        query = f"{{ resource.{_names.RUN_ID} {condition} || span.{_names.RUN_ID} {condition} }}"

        def ask(low: int, high: int, limit: int) -> tuple[list[int], list[str]]:
            (answer,) = self._api.values(
                "/api/search", {"q": query, "start": low, "end": high, "limit": limit}
            )
            traces: list[Any] = answer.get("traces") or []
            found = sorted(((int(t.get("startTimeUnixNano", 0)), t["traceID"]) for t in traces), reverse=True)
            return [start // 10**9 for start, _ in found], [trace_id for _, trace_id in found]

        low, high = self._window
        for end in range(high, low, -_TEMPO_WINDOW_S):
            yield from _narrowed(ask, max(low, end - _TEMPO_WINDOW_S), end, _TEMPO_LIMIT)

    def _trace(self, trace_id: str) -> list[Document]:
        answers = self._api.values(f"/api/v2/traces/{quote(trace_id, safe='')}", {"span_pruning": "false"})
        if not answers or not answers[0].get("trace") or answers[0].get("status") == "PARTIAL":
            self._incomplete.add(trace_id)
        return list(documents_in([answer.get("trace", {}) for answer in answers]))
