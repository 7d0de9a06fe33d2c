"""Prices each suspect by replaying the steps with it mended, and finds the ideal step."""

from __future__ import annotations

import numpy as np

from otel_torch._common.names import Phase
from otel_torch._report.analysis.replay import Replay, Scenario
from otel_torch._report.analysis.suspects import Residual, Suspect
from otel_torch._report.analysis.timeline import span_counts
from otel_torch._report.arrays import group_ids, group_max, group_quantile, group_sum, median, ratio
from otel_torch._report.model import COMPUTE, OTHER, OTHER_COLUMN, WORK, Finding, Run
from otel_torch._report.spans import Array

# A longer run is replayed in part: each suspect's worst steps, and others drawn with a fixed seed.
_MOST_SPANS = 150_000
_LEAST_STEPS = 8
_WORST_STEPS = 4
_MOST_SUSPECTS = 24


def price(residual: Residual) -> tuple[list[Finding], float | None]:
    """The findings that are worth telling, with their costs, and the time of an ideal step."""
    run = residual.run
    if run.steps.warm_up.all():
        return [], None
    study = _Study(residual)
    suspects = sorted(residual.suspects, key=lambda s: -study.direct[s] @ run.steps.weight - s.outside_steps)
    suspects = suspects[:_MOST_SUSPECTS]
    alone, last, _ = study.savings(suspects, [])
    guilty, only_waited = [], []
    for place, suspect in enumerate(suspects):
        least, most = study.total(suspect, alone[:, place]), study.total(suspect, last[:, place])
        if least < most / 4 and _lies_between_calls(run, suspect):
            only_waited.append(suspect)
        elif max(least, most) >= suspect.least_share * run.step_time * run.steps_run and max(least, most) > 0:
            guilty.append(suspect)
    mended = [*guilty, *only_waited]
    alone, last, together = study.savings(guilty, only_waited)
    for place, (suspect, costs) in enumerate(zip(guilty, _shared_out(alone, last, together).T, strict=True)):
        suspect.finding.cost_ms_per_step = run.per_step_ms(study.total(suspect, costs))
        suspect.finding.details["saved_alone_ms"] = run.per_step_ms(study.total(suspect, alone[:, place]))
    return [suspect.finding for suspect in guilty], None if run.host_clock else study.ideal_step(mended)


def _shared_out(alone: Array, last: Array, together: Array) -> Array:
    """Each suspect costs what mending it alone saves, and a part of the time in which faults overlap."""
    alone = alone * np.minimum(1, ratio(np.maximum(together, 0), alone.sum(axis=1), 1))[:, None]
    hidden = np.maximum(last - alone, 0)
    overlap = np.clip(together - alone.sum(axis=1), 0, hidden.sum(axis=1))
    return np.asarray(alone + hidden * ratio(overlap, hidden.sum(axis=1))[:, None])


def _lies_between_calls(run: Run, suspect: Suspect) -> bool:
    """A gap between two collectives that holds nobody up is a wait that no span recorded."""
    between = np.minimum(run.rank_steps.between_calls[suspect.rows], suspect.amounts[:, 0]).sum()
    return bool(
        suspect.finding.phase == OTHER and suspect.finding.ranks and between > suspect.amounts.sum() / 2
    )


class _Study:
    def __init__(self, residual: Residual) -> None:
        run = self._run = residual.run
        self.direct = {suspect: _direct_delays(run, suspect) for suspect in residual.suspects}
        self._steps = self._choose_steps()
        rows = self._rows = np.flatnonzero(np.isin(run.rank_steps.step, self._steps))
        self._replay = Replay(run, rows)
        self._recorded = residual.times[rows]
        # What no suspect claims of the gaps between collectives, beyond the usual, is waiting too.
        gaps, step = run.rank_steps.between_calls[rows], group_ids(run.rank_steps.step[rows])
        other = self._recorded[:, OTHER_COLUMN]
        other -= np.clip(gaps - group_quantile(step, gaps, 0.25)[step], 0, np.maximum(other, 0))
        self._cuts: dict[Suspect, tuple[tuple[Array, ...], Array]] = {}
        for suspect in residual.suspects:
            inside = np.isin(suspect.rows, rows)
            cells = np.searchsorted(rows, suspect.rows[inside])[:, None], np.array(suspect.columns)
            self._cuts[suspect] = cells, suspect.amounts[inside]
            self._recorded[cells] += suspect.amounts[inside]
        self._known: dict[frozenset[Suspect], Array] = {}

    def savings(self, suspects: list[Suspect], waits: list[Suspect]) -> tuple[Array, Array, Array]:
        """For each step, what each suspect saves if mended alone, what if mended last, and what all save."""
        nothing, everything = frozenset(waits), frozenset([*suspects, *waits])
        sets = [*(nothing | {one} for one in suspects), *(everything - {one} for one in suspects)]
        saved = self._saved([*sets, everything, nothing])
        alone, all_but = np.split(saved[:, :-2], 2, axis=1)
        return alone - saved[:, -1:], saved[:, -2:-1] - all_but, saved[:, -2] - saved[:, -1]

    def total(self, suspect: Suspect, savings: Array) -> float:
        """Steps that were not replayed, such as warm-up, are taken to lose the same part of their delay."""
        weight, direct = self._run.steps.weight, self.direct[suspect] + 1
        scale = (direct @ weight) / (direct[self._steps] @ weight[self._steps])
        return float(max(0, savings @ weight[self._steps]) * scale + suspect.outside_steps)

    def ideal_step(self, mended: list[Suspect]) -> float:
        """The faster of two replays: with every fault mended, and with the work also spread evenly."""
        run, steps = self._run, self._run.steps
        saved, passing = self._saved([frozenset(mended), frozenset(s for s in mended if not s.lasting)]).T
        evened = self._known[frozenset()] - self._replay.durations([self._evened(mended)])[:, 0]
        duration, typical = steps.duration[self._steps], steps.typical[self._steps]
        weight = steps.weight[self._steps] * (typical if typical.any() else 1)
        ideal = np.maximum(duration - np.maximum(saved, evened), 0) @ weight
        # A typical step is a median, which may lie below the mean. To compare with it, scale this mean alike.
        usual = max((duration - passing) @ weight, run.step_time * weight.sum(), 1)
        return float(min(1, ideal / usual) * run.step_time)

    def _saved(self, sets: list[frozenset[Suspect]]) -> Array:
        if new := [each for each in dict.fromkeys([frozenset(), *sets]) if each not in self._known]:
            self._known |= dict(zip(new, self._replay.durations([*map(self._mended, new)]).T, strict=True))
        return np.stack([self._known[frozenset()] - self._known[each] for each in sets], axis=1)

    def _mended(self, suspects: frozenset[Suspect]) -> Scenario:
        times = self._recorded.copy()
        for suspect, (cells, amounts) in self._cuts.items():
            if suspect in suspects:
                times[cells] -= amounts
        return Scenario(times, any(suspect.evens_microbatches for suspect in suspects))

    def _evened(self, mended: list[Suspect]) -> Scenario:
        times, step = self._mended(frozenset(mended)).times, group_ids(self._run.rank_steps.step[self._rows])
        for column in self._run.columns(WORK, *COMPUTE, Phase.OPTIMIZER):
            times[:, column] = (group_sum(step, self._recorded[:, column]) / np.bincount(step))[step]
        other = times[:, OTHER_COLUMN]
        times[:, OTHER_COLUMN] = np.minimum(other, group_quantile(step, other, 0.25)[step])
        return Scenario(times, even_microbatches=True, usual_transfers=True)

    def _choose_steps(self) -> Array:
        run = self._run
        measured = np.flatnonzero(~run.steps.warm_up)
        most = max(_LEAST_STEPS, int(_MOST_SPANS * len(run.steps) / span_counts(run, run.rank_steps).sum()))
        if len(measured) <= most:
            return measured
        worst = [
            measured[np.argsort(-delays[measured], kind="stable")[:_WORST_STEPS]]
            for delays in self.direct.values()
        ]
        return np.unique(
            np.concatenate([np.random.default_rng(0).choice(measured, most, replace=False), *worst])
        )


def _direct_delays(run: Run, suspect: Suspect) -> Array:
    """For each step, the most that the suspect delays any rank."""
    steps = run.steps
    delays = np.maximum(
        group_max(run.rank_steps.step[suspect.rows], suspect.amounts.sum(axis=1), len(steps)), 0
    )
    # Much else goes on in warm-up, so no more counts there than is usual.
    usual = median(delays[~steps.warm_up & (delays > 0)])
    return np.where(steps.warm_up, usual if suspect.lasting else np.minimum(delays, usual), delays)
