"""Builds a run from its table of spans: attempts, steps, and how each rank spent each step."""

from __future__ import annotations

import numpy as np
import pyarrow as pa

from otel_torch._common import names
from otel_torch._report.analysis.attempts import find_attempts
from otel_torch._report.analysis.breakdown import break_down
from otel_torch._report.analysis.collectives import match_calls
from otel_torch._report.analysis.contents import find_contents
from otel_torch._report.analysis.last_waits import with_endings
from otel_torch._report.analysis.processes import find_processes
from otel_torch._report.analysis.stages import find_stages
from otel_torch._report.analysis.stalls import find_stalls
from otel_torch._report.analysis.steps import find_steps
from otel_torch._report.analysis.unsampled import add_unsampled_steps
from otel_torch._report.analysis.weights import mark_warm_up, weigh
from otel_torch._report.arrays import group_ids, group_max, group_min
from otel_torch._report.model import Attempt, Run, clock_offsets
from otel_torch._report.spans import Array, Spans


def assemble(table: pa.Table, window: range | None = None) -> Run:
    """`window` is the range of steps that the table was cut to, if any."""
    spans = Spans(table)
    attempts, of_label = find_attempts(spans)
    calls = match_calls(spans, attempts, of_label)
    _find_extents(spans, attempts, of_label)
    if window is not None:
        _clip_extents(spans, attempts, of_label)
    for index, attempt in enumerate(attempts):
        attempt.stages = find_stages(spans, calls, of_label == index)
    steps, rank_steps, passes = find_steps(spans, attempts, of_label)
    fallbacks = spans.attribute(names.CLOCK_FALLBACK, spans.rows_with(names.CLOCK_FALLBACK))
    host_clock = bool(fallbacks.among(names.Fallback.UNSUPPORTED).any())
    activities, contents = find_contents(spans, [rank_steps, passes], host_clock)
    processes = find_processes(spans, of_label)
    run = Run(
        id=table["run_id"][0].as_py(),
        spans=spans,
        attempts=attempts,
        attempt_of_label=of_label,
        calls=calls,
        stalls=with_endings(find_stalls(spans, of_label), processes),
        processes=processes,
        activities=activities,
        contents=contents,
        steps=steps,
        rank_steps=rank_steps,
        passes=passes,
        host_clock=host_clock,
    )
    break_down(run, rank_steps)
    break_down(run, passes)
    add_unsampled_steps(run, from_the_start=window is None or window.start <= 0)
    mark_warm_up(run, window)
    weigh(run)
    return run


def _find_extents(spans: Spans, attempts: list[Attempt], of_label: Array) -> None:
    clock = group_ids(spans.attempt.codes, spans.machine.codes)
    example = group_max(clock, np.arange(len(spans), dtype=np.int32))
    attempt = of_label[spans.attempt.codes[example]]
    offset = clock_offsets(spans, attempts, attempt, example)
    starts = group_min(attempt, group_min(clock, spans.start) - offset)
    ends = group_max(attempt, group_max(clock, spans.end) - offset)
    for each, start, end in zip(attempts, starts.tolist(), ends.tolist(), strict=True):
        each.start, each.end = start, end


def _clip_extents(spans: Spans, attempts: list[Attempt], of_label: Array) -> None:
    """Process spans are read whichever steps are chosen, and must not stretch those steps' wall time."""
    rows = np.flatnonzero(~spans.kind.among(names.Kind.PROCESS))
    offset = clock_offsets(spans, attempts, of_label[spans.attempt.codes[rows]], rows)
    first, last = (spans.start[rows] - offset).min(), (spans.end[rows] - offset).max()
    for each in attempts:
        each.start, each.end = np.clip([each.start, each.end], first, last).tolist()
