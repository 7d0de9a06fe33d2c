"""How much two series of step times differ, with an interval that allows for steps that are not independent.

This is the method of batch means. Neighbouring steps are slow together, so a run is cut into a few long
batches, and only those count as independent. The highest and the lowest batch are left out, as in Yuen's
test: a single hiccup then changes nothing, while a delay that recurs is in every batch and counts in full.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from otel_torch._report.arrays import group_ids, group_sum
from otel_torch._report.spans import Array

CONFIDENCE = 0.99
LEAST_STEPS = 3
# Student's t for that confidence, by degrees of freedom.
_T = {
    math.inf: 2.576,
    30: 2.75,
    15: 2.947,
    10: 3.169,
    7: 3.499,
    5: 4.032,
    4: 4.604,
    3: 5.841,
    2: 9.925,
    1: 63.66,
}
_FEWEST_BATCHES, _MOST_BATCHES = 5, 10
# A batch should be this many times as long as the steps stay alike.
_MEMORIES_IN_A_BATCH = 3
# Two starts of one job differ by about this share even on one machine, and neither run's steps show it.
_BETWEEN_RUNS = 0.005


class Mean(NamedTuple):
    value: float
    variance: float  # of `value`
    freedom: int


class Change(NamedTuple):
    """As shares: 0.2 is a fifth more."""

    value: float
    low: float
    high: float

    def scaled(self, factor: float) -> Change:
        """The change if the second mean were multiplied by `factor`."""
        return Change(*((1 + each) * factor - 1 for each in self))


def batch_mean(values: Array, weights: Array) -> Mean:
    """`values` are in order of time, and `weights` say how many steps each stands for."""
    memory = _memory(values)
    count = int(np.clip(len(values) / (_MEMORIES_IN_A_BATCH * memory), _FEWEST_BATCHES, _MOST_BATCHES))
    batch = group_ids((count * (np.cumsum(weights) - weights / 2) / weights.sum()).astype(int))
    means = np.sort(group_sum(batch, values * weights) / group_sum(batch, weights))
    kept = means[1:-1] if len(means) >= _FEWEST_BATCHES else means
    freedom = max(len(kept) - 1, 1)
    variance = np.clip(means, kept[0], kept[-1]).var() * len(means) / (len(kept) * freedom)
    # In a short run even the batches are alike.
    return Mean(float(kept.mean()), float(variance * (1 + 2 * memory * len(means) / len(values))), freedom)


def change_between(first: Mean, second: Mean) -> Change:
    """Welch's interval, on the logarithm of the ratio."""
    first, second = (each._replace(value=max(each.value, 1)) for each in (first, second))
    shares = [each.variance / each.value**2 for each in (first, second)]
    variance = sum(shares) + 2 * _BETWEEN_RUNS**2
    doubt = (shares[0] ** 2 / first.freedom + shares[1] ** 2 / second.freedom) / variance**2
    t = math.exp(np.interp(doubt, [1 / freedom for freedom in _T], np.log(list(_T.values()))))
    ratio, margin = second.value / first.value, math.exp(min(t * math.sqrt(variance), 20))
    return Change(ratio - 1, ratio / margin - 1, ratio * margin - 1)


def _memory(values: Array) -> float:
    """The integrated autocorrelation time, in steps, by Geyer's initial positive sequence."""
    centred = np.clip(values, *np.quantile(values, [0.05, 0.95]))
    centred = centred - centred.mean()
    if not centred.any():
        return 1.0
    covariance = np.fft.irfft(abs(np.fft.rfft(centred, 2 * len(centred))) ** 2)[: len(centred) // 2 * 2]
    pairs = covariance.reshape(-1, 2).sum(axis=1) / covariance[0]
    return max(1.0, float(2 * pairs[: np.append(pairs <= 0, True).argmax()].sum() - 1))
