"""Findings that blame the way work is shared out, and no rank: pipeline stages, and batches."""

from __future__ import annotations

import statistics
from collections.abc import Iterator

from otel_torch import _names
from otel_torch._analysis.causes import batch_size
from otel_torch._analysis.evidence import Delay
from otel_torch._analysis.excess import peer_groups
from otel_torch._analysis.findings import cost_sentence, trace_ids
from otel_torch._analysis.model import MS, Finding, Run, Share
from otel_torch._analysis.numbers import median
from otel_torch._analysis.wording import duration, listed, place
from otel_torch._names import Phase

# Stages never come out equal: the first embeds, and the last computes the loss.
_STAGE_SHARE = 0.2
_BATCH_SHARE = 0.05
_LEAST = 3 * MS
_LEAST_SHARES = 30
_CLOSELY = 0.7


def find_slow_stage(run: Run) -> Iterator[Finding]:
    if not any(attempt.stages for attempt in run.attempts):
        return
    stages = [
        [share for step, shares in group if step.typical and not step.warm_up for share in shares.values()]
        for group in peer_groups(run)
    ]
    if len(stages := [shares for shares in stages if shares]) < 2:
        return
    *others, slowest = sorted(stages, key=_usual_work)
    middling = others[len(others) // 2]
    excess = _usual_work(slowest) - _usual_work(middling)
    if excess < max(_LEAST, _STAGE_SHARE * run.step_time):
        return
    phases = sorted({phase for share in slowest for phase in share.work})
    phase = max(phases, key=lambda phase: _usual_in(slowest, phase) - _usual_in(middling, phase))
    ranks = sorted({share.piece.rank for share in slowest})
    message = (
        f"Pipeline stage {slowest[0].stage} ({listed('rank', ranks)}) works {duration(_usual_work(slowest))} "
        f"a step against {duration(_usual_work(middling))} in the other stages, with most of the difference "
        f"{place(phase)}. {cost_sentence(run, excess / MS)}"
    )
    traces = [share.piece.trace_id for share in slowest[:: max(1, len(slowest) // 3)]]
    yield Finding("stage_imbalance", ranks, phase, excess / MS, message, list(dict.fromkeys(traces)))


def _usual_work(shares: list[Share]) -> float:
    return median(sum(share.work.values()) for share in shares)


def _usual_in(shares: list[Share], phase: str) -> float:
    return median(share.work.get(phase, 0) for share in shares)


def find_uneven_batches(run: Run) -> Iterator[Finding]:
    """Ranks take turns at being last, and the last is whoever drew the largest batch."""
    sizes, times, delays = [], [], []
    for step, shares in peer_groups(run)[0] if run.steps else ():
        first, *shapes = (share.span.attributes.get(_names.BATCH_SHAPE) for share in shares.values())
        if step.warm_up or shapes.count(first) == len(shapes):
            continue
        batches = {rank: batch_size(share) for rank, share in shares.items()}
        if len(set(batches.values())) < 2 or not all(batches.values()):
            continue
        compute = {rank: _compute(share) for rank, share in shares.items()}
        mean_size, mean_time = statistics.fmean(batches.values()), statistics.fmean(compute.values())
        sizes += [size - mean_size for size in batches.values()]
        times += [time - mean_time for time in compute.values()]
        largest = max(batches, key=batches.__getitem__)
        delays.append(Delay(compute[largest] - mean_time, step, largest))
    cost = run.per_step_ms(sum(delay.size * delay.step.weight for delay in delays))
    if len(sizes) < _LEAST_SHARES or cost * MS < max(_LEAST, _BATCH_SHARE * run.step_time):
        return
    if len({delay.rank for delay in delays}) > 1 and statistics.correlation(sizes, times) >= _CLOSELY:
        message = (
            "Batches differ in size between ranks, and each step waits for the largest. "
            f"{cost_sentence(run, cost)} Packing sequences, or grouping them by length, would help."
        )
        worst = sorted(delays, key=lambda delay: -delay.size)
        yield Finding("uneven_batches", [], Phase.FORWARD, cost, message, trace_ids(worst))


def _compute(share: Share) -> int:
    return share.work.get(Phase.FORWARD, 0) + share.work.get(Phase.BACKWARD, 0)
