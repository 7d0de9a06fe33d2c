"""Tells delays that have a cause from a busy machine's noise.

Noise comes in all sizes and falls on any rank. So delays count as a fault if they stand clear of all
smaller ones, or if one rank has far more than its share. Evidence is minus the logarithm of the chance
that noise alone would look so.
"""

from __future__ import annotations

from collections import Counter
from itertools import pairwise
from math import log
from typing import NamedTuple

from otel_torch._analysis.model import Step

# Noise is taken to have a Pareto tail with this index, which is heavier than a loaded machine's.
_TAIL = 1.5
_ENOUGH_APART = 7.0
# Higher, because a rank that shares a core with something is unlucky for many steps in a row.
_ENOUGH_ON_ONE_RANK = 16.0
_LEAST_DELAYS = 3
_LEAST_GAP = 1.25


class Delay(NamedTuple):
    size: float
    step: Step
    rank: int


def standing_apart(delays: list[Delay], next_size: float, ranks: int) -> list[Delay]:
    """The largest delays, down to a gap that noise would not leave. `delays` are largest first."""
    sizes = [*(delay.size for delay in delays), max(next_size, 1)]
    best, best_count = _ENOUGH_APART, 0
    for count in range(_LEAST_DELAYS, len(sizes)):
        # A few strays may lie in the gap.
        for width in {1, min(1 + count // 4, len(sizes) - count)}:
            if (gap := sizes[count - 1] / sizes[count - 1 + width]) < _LEAST_GAP:
                continue
            # In such a tail, each count * index * log(size / next size) is a standard exponential.
            total = _TAIL * count * log(gap)
            evidence = total - width - width * log(total / width) if total > width else 0
            evidence = (total if width == 1 else evidence) + _regularity(delays, count, ranks) - log(count)
            if evidence > best:
                best, best_count = evidence, count
    # Where a fault's own delays vary, its smallest lie in the gap too.
    return [delay for delay in delays if delay.size > 0.7 * sizes[best_count - 1]] if best_count else []


def _regularity(delays: list[Delay], count: int, ranks: int) -> float:
    """What a handful of delays gain by being on one rank, and by coming at even intervals."""
    if count > 12:
        return 0
    few = delays[:count]
    evidence = (count - 1) * log(ranks) if len({delay.rank for delay in few}) == 1 else 0
    strides = {after - before for before, after in pairwise(sorted(delay.step.number for delay in few))}
    return evidence + ((count - 2) * log(max(strides.pop(), 1)) if len(strides) == 1 else 0)


def on_one_rank(delays: list[Delay], ranks: int) -> list[Delay]:
    """The delays of ranks that have far more than their share of the largest, among `ranks` alike."""
    counts: Counter[int] = Counter()
    best: dict[int, tuple[float, float]] = {}  # evidence, and the size down to which it holds
    for seen, delay in enumerate(delays, 1):
        counts[delay.rank] += 1
        own = counts[delay.rank]
        if own >= _LEAST_DELAYS and own * ranks > 1.8 * seen:
            others = (seen - own) * log((seen - own) / (seen - seen / ranks)) if seen > own else 0
            evidence = own * log(own * ranks / seen) + others - log(ranks)
            if evidence > best.get(delay.rank, (_ENOUGH_ON_ONE_RANK, 0))[0]:
                best[delay.rank] = evidence, delay.size
    return [delay for delay in delays if delay.rank in best and delay.size >= best[delay.rank][1]]
