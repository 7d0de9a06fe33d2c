"""Reads one run from whatever the user names: a directory, a file, Jaeger or Tempo."""

from __future__ import annotations

import contextlib
import json
import os
import re
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import pyarrow as pa

from otel_torch._config import parsers
from otel_torch._report.model import Note
from otel_torch._report.readers.builder import TableBuilder
from otel_torch._report.readers.directory import read_files
from otel_torch._report.readers.errors import (
    GIVE_THE_QUERY_API,
    NO_STEPS,
    CutShort,
    OnProblem,
    SourceError,
)
from otel_torch._report.readers.flight_recorder.files import find_dumps
from otel_torch._report.readers.flight_recorder.job import read_newest
from otel_torch._report.readers.flight_recorder.spans import RUN_ID, table_of_dumps, with_dumps
from otel_torch._report.readers.formats import SHAPE_ERRORS, shape_problem
from otel_torch._report.readers.jaeger import Jaeger
from otel_torch._report.readers.parquet import is_parquet, read_parquet
from otel_torch._report.readers.query_api import QueryApi
from otel_torch._report.readers.selection import within_steps
from otel_torch._report.readers.tempo import Tempo
from otel_torch._report.render.wording import counted, duration

_ANY_STEP = 2**63 - 1
_TIMEOUT_S = 120


@dataclass
class Request:
    source: str
    run_id: str | None = None
    steps: range | None = None
    since_s: float = 7 * 86400
    headers: Mapping[str, str] = field(default_factory=dict)

    @property
    def shown(self) -> str:
        """The source as messages name it."""
        return parsers.without_credentials(self.source) if is_url(self.source) else self.source


@dataclass
class Reading:
    table: pa.Table
    notes: list[Note]
    trace_url: str | None = None  # with {trace_id}


def parse_steps(text: str) -> range:
    """Raises `ValueError`."""
    if match := re.fullmatch(r"(-?\d{1,18})?:(-?\d{1,18})?|(\d{1,18})", text.strip()):
        first, stop, only = match.groups()
        if (
            steps := range(int(only), int(only) + 1)
            if only
            else range(int(first or 0), int(stop or _ANY_STEP))
        ):
            return steps
    raise ValueError(f"accepts A:B with A below B, A:, :B or one step, not {text!r}")


def read(request: Request, progress: Callable[[str], None], on_problem: OnProblem) -> Reading:
    """Damage goes to `on_problem` and is left out: the rest of a long run is still worth a report.

    Raises `SourceError` if nothing can be read.
    """
    builder, trace_url = TableBuilder(request.run_id, request.steps), None
    is_backend = is_url(request.source)
    shown = request.shown
    path = Path(os.path.expanduser(request.source))
    if not is_backend and is_parquet(path):
        table = read_parquet(path, request.run_id)
    else:
        series = [] if is_backend else find_dumps(path)
        if is_backend:
            trace_url = _read_backend(request, builder, progress)
        else:
            read_files(path, builder, progress, {each for paths in series for each in paths})
        dumps = read_newest(series, progress, builder.problems.append, builder.notes)
        _tell_problems(builder, on_problem)
        if dumps and not builder.kept and request.run_id in (None, RUN_ID):
            table = table_of_dumps(dumps, builder.notes)
        elif series and not (builder.seen or dumps):
            raise SourceError(shown, "no Flight Recorder dump could be read; give at least one that is whole")
        else:
            table = with_dumps(builder.finish(shown), dumps, builder.notes)
    if request.steps is not None and not len(table := within_steps(table, request.steps)):
        raise SourceError(shown, NO_STEPS)
    return Reading(table, builder.notes, trace_url)


def _tell_problems(builder: TableBuilder, on_problem: OnProblem) -> None:
    problems = [p for p in builder.problems if not (isinstance(p, CutShort) and builder.kept)]
    for problem in problems:
        on_problem(problem)
    if cut := [str(problem) for problem in builder.problems if isinstance(problem, CutShort)]:
        builder.notes.append(Note("files_cut_short", {"first": cut[0], "count": len(cut)}))
    if problems:
        builder.notes.append(Note("unreadable", {"first": str(problems[0]), "count": len(problems)}))


def is_url(source: str) -> bool:
    return bool(re.match(r"https?://|[\w.-]+:\d+(/|$)", source, re.IGNORECASE)) and not os.path.exists(source)


def _read_backend(request: Request, builder: TableBuilder, progress: Callable[[str], None]) -> str:
    """Returns the URL of a trace."""
    with contextlib.closing(connect(request, _TIMEOUT_S)) as api:
        try:
            backend = recognise(api, request.since_s, builder.notes)
            builder.run_id = builder.run_id or backend.newest_run()
            for document in backend.documents(builder.run_id) if builder.run_id else ():
                builder.add(document, api.url)
                progress(f"fetching from {api.url}, {builder.seen:,} spans so far")
        except SHAPE_ERRORS as error:
            raise SourceError(
                api.url, f"unexpected answer: {shape_problem(error)}; {GIVE_THE_QUERY_API}"
            ) from None
    builder.flush()
    if not (builder.kept or builder.outside_steps or builder.problems):
        what = "from otel-torch" if builder.run_id is None else f"of the run {builder.run_id!r}"
        check = ", and the job's --endpoint" if builder.run_id is None else ", and check the run's name"
        since = request.since_s
        age = counted(since / 86400, "day") if since >= 86400 else duration(since * 1e9)
        late = (
            ". Tempo can take 15 minutes to show spans that came late" if isinstance(backend, Tempo) else ""
        )
        raise SourceError(api.url, f"no spans {what} in the last {age}; see --since{check}{late}")
    return backend.trace_url


def connect(request: Request, timeout_s: float) -> QueryApi:
    try:
        parsers.endpoint(request.source)
    except ValueError:
        cause = "not a valid URL; write it as in http://localhost:16686"
        raise SourceError(request.shown, cause) from None
    url = request.source if "://" in request.source else f"http://{request.source}"
    return QueryApi(url, request.headers, timeout_s)


def recognise(api: QueryApi, since_s: float, notes: list[Note]) -> Jaeger | Tempo:
    now = int(time.time())
    oldest = int(max(1, now - since_s))
    # Jaeger answers paths that it does not know with its UI's page.
    if (api.get("/api/echo") or "").strip() == "echo":
        return Tempo(api, oldest, now, notes)
    if (services := api.get("/api/v3/services") or "").lstrip().startswith("{"):
        return Jaeger(api, sorted(json.loads(services).get("services") or ()), oldest, now)
    cause = "this is neither Jaeger's query API (port 16686) nor Tempo's (port 3200)"
    raise SourceError(api.url, f"{cause}; give one of those, and not the port that spans are sent to")
