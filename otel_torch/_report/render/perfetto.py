"""Writes a run for Perfetto, in the Trace Event format: a process for each rank, a track for each stream."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from otel_torch._common import names
from otel_torch._report.arrays import group_ids
from otel_torch._report.model import Attempt, Run
from otel_torch._report.render.lanes import lay_out
from otel_torch._report.spans import Array


def write_perfetto(path: Path, run: Run, progress: Callable[[str], None]) -> None:
    with path.open("w", encoding="ascii") as file:
        opening = '{"displayTimeUnit":"ms","traceEvents":[\n'
        for event in _events(run, progress):
            file.write(opening + json.dumps(event, separators=(",", ":")))
            opening = ",\n"
        file.write("\n]}\n")


def _events(run: Run, progress: Callable[[str], None]) -> Iterator[dict[str, Any]]:
    # Perfetto takes process 0 for the kernel's, and a thread whose id is a process's for its main one.
    first_thread = run.ranks[-1] + 2
    threads: dict[tuple[int, str, int], int] = {}
    for rank in run.ranks:
        yield {"ph": "M", "name": "process_name", "pid": rank + 1, "args": {"name": f"rank {rank}"}}
        yield {"ph": "M", "name": "process_sort_index", "pid": rank + 1, "args": {"sort_index": rank}}
    for attempt, rank, rows in _by_process(run):
        progress(f"writing rank {rank} for Perfetto")
        origin = run.attempts[0].start + attempt.offset(rank)
        for span, track, lane, _ in lay_out(run.spans.get(rows)):
            is_new = (rank, track, lane) not in threads
            ids = {
                "pid": rank + 1,
                "tid": threads.setdefault((rank, track, lane), first_thread + len(threads)),
            }
            if is_new:
                name = f"{track}, overlapping {lane}" if lane else track
                yield {"ph": "M", "name": "thread_name", **ids, "args": {"name": name}}
            extras = {"trace_id": span.trace_id, names.STEP: span.step, "error": span.error}
            is_step = span.kind == names.Kind.RANK and span.step is not None
            # Whole microseconds, rounded alike at both ends, keep nested spans nested.
            start, end = (span.start - origin) // 1000, (span.end - origin) // 1000
            yield {
                "ph": "X",
                "name": f"step {span.step}" if is_step else span.text(names.PASS) or span.name,
                "cat": span.kind,
                **ids,
                "ts": start,
                "dur": end - start,
                "args": {k: _plain(v) for k, v in {**span.attributes, **extras}.items() if v is not None},
            }


def _by_process(run: Run) -> Iterator[tuple[Attempt, int, Array]]:
    attempt = run.attempt_of_label[run.spans.attempt.codes]
    process = group_ids(attempt, run.spans.rank)
    for rows in np.split(np.argsort(process, kind="stable"), np.cumsum(np.bincount(process))[:-1]):
        yield run.attempts[attempt[rows[0]]], int(run.spans.rank[rows[0]]), rows


def _plain(value: object) -> object:
    """JSON has no NaN, and a loss can be one."""
    is_plain = isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value))
    return value if is_plain else str(value)
