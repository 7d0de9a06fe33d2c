"""The data behind the HTML page's charts and timelines, cut down so that the page stays small."""

from __future__ import annotations

import base64
import json
import zlib
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np

from otel_torch._common.names import Kind
from otel_torch._report.analysis.overview import phase_columns
from otel_torch._report.arrays import group_max, group_sum
from otel_torch._report.model import COMMUNICATION_COLUMN, OTHER, PAUSE, WAITING_COLUMN, WORK, Run
from otel_torch._report.render.lanes import lay_out
from otel_torch._report.render.tables import Json
from otel_torch._report.spans import Array, Span

# Each needs a colour that can be told from the rest; smaller ones are drawn as time outside any span.
_MOST_PHASES = 9
_LONGEST_VALUE = 2000
# These keep the page under 10 MB: the charts take about 30 bytes for each rank and step.
_MOST_STEPS, _MOST_CELLS = 5000, 80_000
_MOST_SPANS, _MOST_TIMELINE_BYTES = 100_000, 5_000_000
_MOST_TRACE_SPANS, _MOST_TRACE_BYTES = 20_000, 1_000_000
_NOT_DRAWN = (Kind.STEP, Kind.EVAL, Kind.OTHER, Kind.PROCESS, Kind.DUMP)


def phases_shown(run: Run, report: Json) -> dict[str, int]:
    columns = {
        phase: column for phase, column in phase_columns(run).items() if column is not None and phase != OTHER
    }
    most = {
        phase: max((row["phases_ms"][phase] or 0 for row in report["by_rank"]), default=0)
        for phase in columns
    }
    largest = sorted(most, key=lambda phase: -most[phase])[:_MOST_PHASES]
    return {phase: column for phase, column in columns.items() if phase in largest and most[phase]}


def steps_shown(run: Run, notable: list[int]) -> list[int]:
    """All of a short run's. Of a long one's, those that the report cites, and the slowest of each stretch."""
    count, most = int(run.steps.exported.sum()), max(2, min(_MOST_STEPS, _MOST_CELLS // len(run.ranks)))
    if count <= most:
        return list(range(count))
    notable = notable[: most // 2]
    stretch, duration = np.arange(count) * (most - len(notable)) // count, run.steps.duration[:count]
    slowest = group_max(
        stretch, np.where(duration == group_max(stretch, duration)[stretch], np.arange(count), 0)
    )
    return sorted({*notable, *slowest.tolist()})


def step_times(run: Run, step: int, phases: list[int], ranks: Array) -> Json:
    """By rank, microseconds in each phase and outside any span, then paused, communicating and waiting."""
    rows = run.rows_of_step(step)
    times = run.rank_steps.times[rows]
    rest = times[:, run.columns(WORK)].sum(axis=1) - times[:, phases].sum(axis=1)
    paused, blocked = (
        times[:, run.columns(PAUSE)].sum(axis=1),
        times[:, [COMMUNICATION_COLUMN, WAITING_COLUMN]],
    )
    cells = (
        np.rint(np.column_stack([times[:, phases], rest, paused, blocked]) / 1000).astype(np.int64).tolist()
    )
    by_rank = dict(zip(run.rank_steps.rank[rows].tolist(), cells, strict=True))
    return {
        "number": int(run.steps.number[step]),
        "duration": int(run.steps.duration[step]) // 1000,
        "warmUp": bool(run.steps.warm_up[step]),
        "times": [by_rank.get(rank) for rank in ranks.tolist()],
    }


def step_timelines(
    run: Run, steps: list[int], notable: list[int], progress: Callable[[str], None]
) -> dict[int, str]:
    """By step, as many as fit: first those that the report cites, then others spread over the run."""
    part, spans = run.rank_steps, run.spans
    # Ordered by their reversed bits, any first few places are evenly spread.
    spread = [steps[place] for place in sorted(range(len(steps)), key=lambda place: f"{place:020b}"[::-1])]
    wanted = list(dict.fromkeys([*(step for step in notable if step in steps), *spread]))
    trace = spans.trace.codes[part.span]
    sizes = (np.bincount(spans.trace.codes)[trace] / np.bincount(trace)[trace]) if len(part) else np.empty(0)
    wanted = wanted[: max(1, int((np.cumsum(group_sum(part.step, sizes)[wanted]) <= _MOST_SPANS).sum()))]
    chosen = []
    for step in wanted:
        # Of a step that is too large by itself, the busiest ranks.
        rows = run.rows_of_step(step)
        rows = rows[np.argsort(-part.times[rows][:, run.columns(WORK)].sum(axis=1), kind="stable")]
        chosen.append(np.sort(rows[: max(1, np.searchsorted(np.cumsum(sizes[rows]), _MOST_SPANS))]))
    members = iter(spans.in_traces_of(part.span[np.concatenate(chosen)]) if chosen else ())
    found, room = {}, _MOST_TIMELINE_BYTES
    for step, rows in zip(wanted, chosen, strict=True):
        progress(f"drawing step {run.steps.number[step]}")
        text = _timeline(run, np.concatenate([next(members) for _ in rows]))
        if (room := room - len(text)) < 0:
            break
        found[step] = text
    return found


def trace_timelines(run: Run, traces: dict[int, list[str]]) -> dict[int, str]:
    """For traces that are no finished step, such as the one that a job died in. As many as fit."""
    found, room = {}, _MOST_TRACE_BYTES
    for key, trace_ids in traces.items():
        rows = np.flatnonzero(run.spans.trace.among(*trace_ids))
        rows = rows[~run.spans.kind.take(rows).among(*_NOT_DRAWN)]
        # A span ends after those inside it, so the last to end include the outermost and the failed one.
        rows = rows[np.argsort(run.spans.end[rows], kind="stable")[-_MOST_TRACE_SPANS:]]
        if len(rows) and len(text := _timeline(run, rows)) <= room:
            found[key], room = text, room - len(text)
    return found


def _timeline(run: Run, rows: Array) -> str:
    """Packed by itself, so that the page unpacks only the step that is looked at."""
    attempt = run.attempts[run.attempt_of(rows[:1])[0]]
    origin = int((run.spans.start[rows] - run.offset_of(rows)).min())
    by_rank = defaultdict(list)
    for span in run.spans.get(rows):
        by_rank[span.rank].append(span)
    ranks = []
    for rank, spans in by_rank.items():
        lanes: dict[tuple[bool, str, int, int], list[list[Any]]] = defaultdict(list)
        for span, track, lane, depth in lay_out(_without_repeats(spans)):
            attributes = {key: str(value)[:_LONGEST_VALUE] for key, value in span.attributes.items()}
            if span.error is not None:
                attributes["error"] = span.error[:_LONGEST_VALUE]
            start, length = (
                (span.start - attempt.offset(rank) - origin) // 1000,
                (span.end - span.start) // 1000,
            )
            lanes[span.kind == Kind.COLLECTIVE, track, lane, depth].append(
                [span.name, span.kind, start, length, attributes]
            )
        ranks.append(
            {"rank": rank, "trace": spans[0].trace_id, "rows": [lanes[key] for key in sorted(lanes)]}
        )
    return packed(ranks)


def _without_repeats(spans: list[Span]) -> list[Span]:
    """A stall is reported again as it lasts. The longest report stands for those that it overlaps."""
    stalls: list[Span] = []
    for span in sorted((each for each in spans if each.kind == Kind.STALL), key=lambda each: -each.end):
        if not stalls or span.end <= stalls[-1].start:
            stalls.append(span)
    return [*(span for span in spans if span.kind != Kind.STALL), *stalls]


def packed(value: object) -> str:
    """Base64 also means that no name can close the element that holds it."""
    return base64.b64encode(zlib.compress(json.dumps(value, separators=(",", ":")).encode(), 4)).decode()
