"""Compares where a stopped rank is with what it did in earlier steps, and with where its peers are."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from otel_torch._common import names
from otel_torch._common.names import Kind, Phase
from otel_torch._report.analysis.standstill import Standstill
from otel_torch._report.model import PHASES

# A call that usually comes further on than this is taken for a new one.
_MOST_SKIPPED = 2


class Drift(NamedTuple):
    """The step since which two ranks have paired calls of different steps."""

    step: int
    more: int  # the rank that made more calls in that step
    fewer: int
    is_extra: bool  # whether that was more than in its other steps


def early_by(usual: Sequence[Hashable], call: Hashable) -> int | None:
    """How many calls were left out, if `usual` are those that come next in an ordinary step."""
    return usual.index(call) if call in usual[: _MOST_SKIPPED + 1] else None


def calls_left_out(job: Standstill, rank: int) -> int | None:
    """0 if the rank is in the call that its last whole step made at this place, and None for a new call."""
    spans, call = job.run.spans, job.call(rank)
    if call is None or call.sequence is None or call.early_by is not None:
        return call.early_by if call else None
    before = {
        span.number(names.COLLECTIVE_SEQUENCE) or 0: (
            span.name,
            call.size and span.number(names.COLLECTIVE_BYTES),
        )
        for rows in spans.in_traces_of(job.finished_steps(rank)[-1:])
        for span in spans.get(rows)
        if span.kind == Kind.COLLECTIVE and span.text(names.COLLECTIVE_GROUP) == call.group
    }
    if not before:
        return None
    first = min(before)
    usual = [
        before.get(first + (call.sequence + later - first) % len(before)) for later in range(len(before))
    ]
    return early_by(usual, (call.op, call.size))


def progress(job: Standstill, rank: int) -> tuple[int, int]:
    """The step, and how far into it. A rank that skips a call gets further than those that make it."""
    if (stall := job.stalls.get(rank)) is None:
        return 0, 0
    spans, call, in_phase = job.run.spans, job.call(rank), job.phase(rank) in PHASES
    if (step := job.step(rank)) is None:
        return job.last_step(rank) or 0, len(spans)
    if call and call.after and (job.graph.positions[rank].runs_ahead or stall.span.kind == Kind.PROCESS):
        # The step's spans do not tell: the host went on after the call, or the process died with them.
        return step, 2 * (PHASES.index(call.after) if call.after in PHASES else 0) + (not in_phase)
    (rows,) = spans.in_traces_of(np.array([stall.span.row]))
    return step, 2 * int(spans.kind.take(rows).among(Kind.PHASE).sum()) + in_phase


def find_drift(job: Standstill, one: int, other: int, group: str) -> Drift | None:
    """Calls that look alike pair up wrongly and complete, so ranks may have parted long before they hang."""
    steps = {rank: _steps_of_calls(job, rank, group) for rank in (one, other)}
    shared = sorted(steps[one].keys() & steps[other].keys())
    pairs = [(steps[one][sequence], steps[other][sequence]) for sequence in shared]
    # Within a step most pairs agree even after a drift, so look for where both began a step with one call.
    in_step = [
        at
        for at, (before, pair) in enumerate(pairwise(pairs))
        if before[0] == before[1] != pair[0] == pair[1]
    ]
    parted = next((pair for pair in pairs[in_step[-1] :] if pair[0] != pair[1]), None) if in_step else None
    if parted is None:
        return None
    more, fewer = (one, other) if parted[0] < parted[1] else (other, one)
    step, counts = min(parted), Counter(steps[more].values())
    return Drift(step, more, fewer, counts[step] > Counter(counts.values()).most_common(1)[0][0])


def find_skipped_batch(job: Standstill, rank: int, other: int) -> int | None:
    """The step in which a rank that is now behind passed over a batch, as by `continue` on a bad loss."""
    spans = job.span(rank), job.span(other)
    batches, others = ((span and span.number(names.STALL_LOADER_BATCHES)) or 0 for span in spans)
    if not 0 < others <= batches or progress(job, rank)[0] >= progress(job, other)[0]:
        return None
    own, theirs = _unused_batches(job, rank), _unused_batches(job, other)
    return min((step for step in own.keys() & theirs.keys() if own[step] > theirs[step]), default=None)


def _unused_batches(job: Standstill, rank: int) -> dict[int, int]:
    """For each of the rank's finished steps, how many more fetches than backward passes it had."""
    spans, rows = job.run.spans, job.run.spans.rows_of(Kind.PHASE)
    rows = rows[(spans.rank[rows] == rank) & spans.has_step[rows] & (job.run.attempt_of(rows) == job.attempt)]
    fetches, passes = (
        Counter(spans.step[rows[spans.name.take(rows).among(phase)]].tolist())
        for phase in (Phase.DATA, Phase.BACKWARD)
    )
    return {step: fetches[step] - passes[step] for step in spans.step[job.finished_steps(rank)].tolist()}


def _steps_of_calls(job: Standstill, rank: int, group: str) -> dict[int, int]:
    """By sequence number, the step of each collective that the rank finished in the group."""
    run, spans = job.run, job.run.spans
    rows = run.calls.span[(spans.rank[run.calls.span] == rank) & (run.calls.peer < 0)]
    rows = rows[(run.attempt_of(rows) == job.attempt) & spans.has_step[rows] & ~spans.failed[rows]]
    rows = rows[spans.attribute(names.COLLECTIVE_GROUP, rows).map(lambda name: str(name) == group, False)]
    numbers = spans.integers(names.COLLECTIVE_SEQUENCE, rows)
    return dict(zip(numbers[numbers >= 0].tolist(), spans.step[rows[numbers >= 0]].tolist(), strict=True))
