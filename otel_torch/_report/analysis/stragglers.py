"""Finds the ranks that work longer than their peers in nearly every step."""

from __future__ import annotations

from collections import defaultdict

import numpy as np

from otel_torch._common.names import Phase
from otel_torch._report.analysis.causes import likely_causes
from otel_torch._report.analysis.suspects import PeerGroup, Residual, Suspect, step_numbers, trace_ids
from otel_torch._report.arrays import median, quantile, row_quantiles
from otel_torch._report.model import COMPUTE, MS, WORK, Finding
from otel_torch._report.spans import Array

# Healthy devices differ by a few percent, and processes on one machine by a millisecond or two.
_LEAST_SHARE, _LEAST = 0.05, 3 * MS
_LEAST_STEPS = 3
# From this many ranks, their spread says how much healthy ones differ.
_MANY_RANKS = 16
# Ranks whose delays are within this factor probably share a cause, such as a machine.
_ALIKE = 1.3
# A slow device or a large batch slows all phases that compute, by shares within this factor.
_IN_PROPORTION = 3


class _Comparison:
    """One phase among peers. Its arrays have an entry for each rank."""

    def __init__(self, residual: Residual, group: PeerGroup, column: int) -> None:
        work, self._group = residual.matrix(group, column), group
        self.usual = residual.usual(group, work)
        self._least = max(_LEAST, _LEAST_SHARE * residual.run.step_time)
        self.suspected = self._suspected(work)
        healthy = row_quantiles(work[:, ~self.suspected], 0.5)
        # A delay of the peers' own is no measure of health.
        healthy = np.fmin(healthy, median(healthy[group.typical]) + 2 * self._least)
        self.excess = work - healthy[:, None]
        by_rank = self.excess[group.typical].T
        count = (~np.isnan(by_rank)).sum(axis=1)
        lowest, low, self.size, high = (row_quantiles(by_rank, share) for share in (0.15, 0.25, 0.5, 0.75))
        # The standard error of a median, from the quartiles. Few steps tell it badly, so they need more.
        error = 0.93 * (high - low) / np.sqrt(np.maximum(count, 1)) * (4 + 20 / np.maximum(count, 1))
        self.is_steady = (count >= _LEAST_STEPS) & (self.size > error) & (lowest >= self.size / 3)
        self.is_slow = self.suspected & self.is_steady & (self.size >= self._least)
        self.share = self.size / max(self.usual, 1)

    def _suspected(self, work: Array) -> Array:
        """Measured from the lower quartile, since half of a small job's machines may be slow."""
        work = work[self._group.typical & ((self._group.rows >= 0).sum(axis=1) > 1)]
        above = row_quantiles((work - row_quantiles(work, 0.25)[:, None]).T, 0.5)
        margin = self._least
        if len(above) >= _MANY_RANKS:
            margin = max(margin, 6 * (quantile(above, 0.4) - quantile(above, 0.1)) / 1.03)
        return np.asarray(above - quantile(above, 0.25) >= margin)


def claim_stragglers(residual: Residual) -> None:
    for group in residual.groups:
        if len(group.ranks) < 2:
            continue
        compared = {column: _Comparison(residual, group, column) for column in residual.work_columns}
        alike: dict[tuple[int, ...], list[tuple[float, int]]] = defaultdict(list)
        for place in np.flatnonzero(np.any([each.is_slow for each in compared.values()], axis=0)).tolist():
            for columns in _faults_of(residual, compared, place):
                alike[columns].append((sum(compared[column].size[place] for column in columns), place))
        for columns, sizes in alike.items():
            sizes.sort(reverse=True)
            while sizes:
                places = sorted(place for size, place in sizes if size * _ALIKE >= sizes[0][0])
                _claim(residual, group, {column: compared[column] for column in columns}, places)
                del sizes[: len(places)]


def _faults_of(residual: Residual, compared: dict[int, _Comparison], place: int) -> list[tuple[int, ...]]:
    """The phases in which a rank is slow. Where it is so in both directions, all compute is one fault."""
    run = residual.run
    slow = [column for column, each in compared.items() if each.is_slow[place]]
    computing = [column for column in run.columns(WORK, *COMPUTE, Phase.OPTIMIZER) if column in compared]
    directions = run.columns(WORK, Phase.FORWARD, Phase.BACKWARD)
    least = min((compared[column].share[place] for column in slow if column in directions), default=np.inf)
    together = [
        column
        for column in computing
        if column in slow
        or (compared[column].is_steady[place] and compared[column].share[place] > least / _IN_PROPORTION)
    ]
    if len(set(directions) & set(together)) < 2:
        return [(column,) for column in slow]
    return [tuple(together), *((column,) for column in slow if column not in together)]


def _claim(residual: Residual, group: PeerGroup, compared: dict[int, _Comparison], places: list[int]) -> None:
    run, present = residual.run, group.rows[:, places] >= 0
    rows = group.rows[:, places][present]
    amounts = np.stack([each.excess[:, places][present] for each in compared.values()], axis=1)
    sizes = {run.activities[column].name: median(each.size[places]) for column, each in compared.items()}
    size, phase = sum(sizes.values()), max(sizes, key=sizes.__getitem__)
    # Typical steps show a steady fault better than the worst do.
    distance = np.where(run.steps.warm_up[run.rank_steps.step[rows]], np.inf, abs(amounts.sum(axis=1) - size))
    examples = rows[np.argsort(distance, kind="stable")]
    details = {
        "pattern": "steady",
        "delay_ms": size / MS,
        "usual_ms": sum(each.usual for each in compared.values()) / MS,
        "phases": list(sizes),
        **likely_causes(run, phase, examples, sizes[phase]),
    }
    steps = step_numbers(run, rows[amounts.sum(axis=1) > size / 2])
    finding = Finding(
        "straggler", group.ranks[places].tolist(), phase, None, trace_ids(run, examples), steps, details
    )
    residual.claim(Suspect(finding, rows, list(compared), amounts, lasting=True))
