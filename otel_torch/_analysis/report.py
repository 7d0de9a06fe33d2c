"""The report on a run. Its fields are the public form of `report --json`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from otel_torch._analysis.caveats import caveats
from otel_torch._analysis.hangs import find_hangs
from otel_torch._analysis.imbalance import find_slow_stage, find_uneven_batches
from otel_torch._analysis.model import MS, Finding, Run
from otel_torch._analysis.overview import (
    CallTimes,
    RankTimes,
    SlowStep,
    call_times,
    rank_times,
    slowest_steps,
)
from otel_torch._analysis.pauses import find_pauses, find_restarts, restarts
from otel_torch._analysis.stragglers import find_slow_work
from otel_torch._analysis.wording import counted, duration

_FINDERS = (find_hangs, find_slow_work, find_slow_stage, find_uneven_batches, find_pauses, find_restarts)
# Fewer steps cannot tell a fault from chance.
_FEW_STEPS = 5
_NOTABLE_SHARE = 0.25


@dataclass
class AttemptTimes:
    id: str
    world_size: int
    first_step: int | None
    last_step: int | None
    start_unix_ms: float
    duration_ms: float
    lost_before_ms: float
    clock_offsets_ms: dict[str, float]


@dataclass
class Report:
    run_id: str
    verdict: str
    steps: int
    steps_run: int
    warm_up_steps: int
    step_ms: float | None
    ranks: list[int]
    findings: list[Finding]
    notes: list[str]
    by_rank: list[RankTimes]
    slowest_steps: list[SlowStep]
    rpc: list[CallTimes]
    outside_steps: list[CallTimes]
    attempts: list[AttemptTimes]


def report_on(run: Run, notes: Sequence[str] = ()) -> Report:
    """`notes` are what reading the spans had to say."""
    findings = [finding for find in _FINDERS for finding in find(run)]
    findings.sort(key=lambda f: float("-inf") if f.cost_ms_per_step is None else -f.cost_ms_per_step)
    by_rank = rank_times(run)
    return Report(
        run.id,
        findings[0].message if findings else _all_clear(run, by_rank),
        len(run.steps),
        round(run.steps_run),
        len(run.steps) - len(run.measured),
        run.step_time / MS if run.steps else None,
        run.ranks,
        findings,
        [*caveats(run), *notes],
        by_rank,
        slowest_steps(run),
        *call_times(run),
        _attempts(run),
    )


def _all_clear(run: Run, by_rank: list[RankTimes]) -> str:
    if not run.steps:
        return "There are no finished training steps in this run."
    if len(run.measured) < _FEW_STEPS:
        return f"With only {counted(len(run.measured), 'step')} after warm-up, it is too early to tell."
    nothing = "No rank is slow or stuck" if len(run.ranks) > 1 else "Nothing stands out"
    verdict = f"{nothing}: a typical step takes {duration(run.step_time)}"
    whole = fmean(r.working_ms + r.paused_ms + r.waiting_ms + r.communication_ms for r in by_rank)
    uses = {
        "communication that compute does not hide": fmean(row.communication_ms for row in by_rank),
        "waiting, for no rank in particular": fmean(row.waiting_ms for row in by_rank),
    }
    use = max(uses, key=uses.__getitem__)
    if uses[use] > _NOTABLE_SHARE * whole:
        verdict += f", and {uses[use] / whole:.0%} of the time goes to {use}"
    return f"{verdict}."


def _attempts(run: Run) -> list[AttemptTimes]:
    lost = {restart.attempt: restart.lost for restart in restarts(run)}
    return [
        AttemptTimes(
            attempt.id,
            attempt.world_size,
            attempt.steps[0].number if attempt.steps else None,
            attempt.steps[-1].number if attempt.steps else None,
            attempt.start / MS,
            (attempt.end - attempt.start) / MS,
            lost.get(attempt, 0) / MS,
            {machine: offset / MS for machine, offset in attempt.offsets.items()},
        )
        for attempt in run.attempts
    ]
