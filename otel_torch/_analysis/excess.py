"""How much longer each rank worked in one phase than its peers: always, or now and then."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from otel_torch._analysis.evidence import Delay, Delays
from otel_torch._analysis.model import MS, OTHER, Run, Share, Step
from otel_torch._analysis.numbers import median, quantile

# Healthy devices differ by a few percent, and processes on one machine by a millisecond or two.
_STEADY_SHARE, _STEADY_LEAST = 0.05, 3 * MS
# The scheduler alone takes a core away for several milliseconds.
_DELAY_SHARE, _DELAY_LEAST = 0.10, 8 * MS
_LEAST_STEPS = 3
# From this many ranks, their spread says how much healthy ones differ.
_MANY_RANKS = 16


class Row(NamedTuple):
    step: Step
    work: dict[int, float]  # by rank


def phases_of(run: Run) -> list[str]:
    """In the order in which they were first seen."""
    return list({phase: 0 for step in run.steps for share in step.shares.values() for phase in share.work})


def peer_groups(run: Run) -> list[list[tuple[Step, dict[int, Share]]]]:
    """For each pipeline stage, its ranks' shares of each step."""
    groups: dict[int, list[tuple[Step, dict[int, Share]]]] = defaultdict(list)
    for step in run.steps:
        if not step.attempt.stages:
            groups[0].append((step, step.shares))
            continue
        by_stage: dict[int, dict[int, Share]] = defaultdict(dict)
        for rank, share in step.shares.items():
            by_stage[share.stage][rank] = share
        for stage, shares in by_stage.items():
            groups[stage].append((step, shares))
    return [groups[stage] for stage in sorted(groups)]


class Comparison:
    """One phase, among ranks that do the same work."""

    def __init__(self, run: Run, phase: str, group: list[tuple[Step, dict[int, Share]]]) -> None:
        self.phase = phase
        self._step_time = run.step_time
        self._rows = [Row(step, _work(step, shares, phase)) for step, shares in group]
        self.ranks = sorted({rank for row in self._rows for rank in row.work})
        measured = [row for row in self._rows if not row.step.warm_up]
        self._typical = [row for row in measured if row.step.typical]
        # What a healthy rank takes in a typical step.
        self.usual = median(quantile(row.work.values(), 0.25) for row in self._typical or measured)
        self._least_delay = max(_DELAY_LEAST, _DELAY_SHARE * run.step_time)
        self.steady = self._steady()

    def _steady(self) -> dict[int, list[Delay]]:
        """The ranks that are slower in nearly every step, with their excess in each, be it negative."""
        suspects = self._suspects()
        excess: dict[int, list[Delay]] = {rank: [] for rank in suspects}
        for step, work in self._rows if suspects else ():
            healthy = [time for rank, time in work.items() if rank not in suspects]
            level = median(healthy) if healthy else self.usual
            for rank in suspects & work.keys():
                excess[rank].append(Delay(work[rank] - level, step, rank))
        return {rank: delays for rank, delays in excess.items() if self._is_steady(delays)}

    def _suspects(self) -> set[int]:
        """Measured from the lower quartile, since half of a small job's machines may be slow."""
        above: dict[int, list[float]] = defaultdict(list)
        for _, work in self._typical:
            if len(work) > 1:
                level = quantile(work.values(), 0.25)
                for rank, time in work.items():
                    above[rank].append(time - level)
        usual = {rank: median(values) for rank, values in above.items()}
        margin = max(_STEADY_LEAST, _STEADY_SHARE * self._step_time)
        if len(usual) >= _MANY_RANKS:
            deviation = (quantile(usual.values(), 0.4) - quantile(usual.values(), 0.1)) / 1.03
            margin = max(margin, 6 * deviation)
        level = quantile(usual.values(), 0.25)
        return {rank for rank, value in usual.items() if value - level >= margin}

    def _is_steady(self, delays: list[Delay]) -> bool:
        sizes = [delay.size for delay in delays if delay.step.typical and not delay.step.warm_up]
        if len(sizes) < _LEAST_STEPS:
            return False
        middle = median(sizes)
        # The standard error of a median, from the quartiles. Few steps tell it badly, so they need more.
        error = 0.93 * (quantile(sizes, 0.75) - quantile(sizes, 0.25)) / len(sizes) ** 0.5
        return (
            middle >= max(_STEADY_LEAST, _STEADY_SHARE * self._step_time, (4 + 20 / len(sizes)) * error)
            and quantile(sizes, 0.15) >= middle / 3
        )

    def delays(self) -> Delays:
        """The single delays of the ranks that are not steadily slow."""
        large, next_size = [], 0.0
        for step, work in self._rows:
            if self.steady:
                work = {rank: time for rank, time in work.items() if rank not in self.steady}
            # A rank without peers in this step is compared with other steps.
            level = median(work.values()) if len(work) > 1 else self.usual
            for rank, time in work.items():
                if (size := time - level) >= self._least_delay:
                    large.append(Delay(size, step, rank))
                elif size > next_size and not step.warm_up:
                    next_size = size
        return Delays(large, next_size, len(self.ranks))

    def shared_delays(self) -> Delays:
        """The steps in which most of the ranks were slow at once."""
        rows = [row for row in self._rows if len(row.work) > 1 and not row.step.warm_up]
        delays = [Delay(median(work.values()) - self.usual, step, min(work)) for step, work in rows]
        next_size = max((delay.size for delay in delays if delay.size < self._least_delay), default=0)
        return Delays([delay for delay in delays if delay.size >= self._least_delay], next_size, 1)

    def mean(self) -> float:
        """What a healthy rank takes, with the slow steps counted in."""
        rows = [row for row in self._rows if not row.step.warm_up]
        weight = sum(row.step.weight for row in rows)
        return sum(median(work.values()) * step.weight for step, work in rows) / weight if rows else 0


def _work(step: Step, shares: dict[int, Share], phase: str) -> dict[int, float]:
    work: dict[int, float] = {rank: share.work.get(phase, 0) for rank, share in shares.items()}
    if unsure := [rank for rank, share in shares.items() if phase in share.unsure]:
        # The phase may hold waiting, and ranks that wait finish together. So only as much of an excess
        # counts as made the rank's step end later, and also, unless it came after the meeting, last longer.
        ends = {rank: share.end - step.attempt.offset(rank) for rank, share in shares.items()}
        level, end = quantile(work.values(), 0.25), median(ends.values())
        length = median(share.duration for share in shares.values())
        for rank in unsure:
            late = ends[rank] - end
            own = late if phase == OTHER else min(late, shares[rank].duration - length)
            work[rank] = min(work[rank], level + max(0, own))
    return work
