"""Compares two analysed runs: B against A."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from otel_torch._common import names
from otel_torch._report.analysis.intervals import Change, Mean, batch_mean, change_between
from otel_torch._report.analysis.lines import Grown, Profile, grown_functions, profile_of
from otel_torch._report.analysis.overview import phase_columns
from otel_torch._report.analysis.report import Report
from otel_torch._report.analysis.setup_facts import BATCH_SIZE, RANKS, setup_facts
from otel_torch._report.analysis.subjects import subjects_of
from otel_torch._report.analysis.throughput import count_by_step
from otel_torch._report.arrays import group_max
from otel_torch._report.model import COMMUNICATION_COLUMN, MS, PAUSE, WORK, Finding, Run
from otel_torch._report.spans import Array, whole_number

_T = TypeVar("_T")
COMMUNICATION, PAUSES = "communication", "pauses"
# Batches of varying length make the work in a step differ by less than this between equal runs.
_OTHER_WORK = 0.1
# A phase is named if it holds this share of the step's change, and a function if it holds that.
_LEAST_PART, _LEAST_CODE_PART = 0.25, 0.1


@dataclass
class Pair(Generic[_T]):
    a: _T
    b: _T


class Times(NamedTuple):
    a: float
    b: float
    change: Change


class Work(NamedTuple):
    """How much a step trains on."""

    unit: str
    a: float
    b: float


@dataclass
class Comparison:
    reports: Pair[Report]
    step: Times
    phases: dict[str, Times]  # on the rank that takes longest for it in each step
    changed_phases: list[str]  # those that explain the step's change, largest first
    work: dict[str, Pair[float]]  # in a step, by each unit that both runs have, the best first
    other_work: Work | None  # only if the steps do different amounts of work
    memory: dict[str, Pair[int | None]]  # the peak on any rank, in bytes
    grown: list[Grown]  # the code that explains a slower step
    came: list[Finding]
    went: list[Finding]
    setup: dict[str, Pair[Any]]  # only what differs

    @property
    def slowdown(self) -> Change:
        """The change in the time for the same work."""
        work = self.other_work
        return self.step.change.scaled(work.a / work.b if work else 1)


def compare(a: Report, b: Report) -> Comparison:
    step = _times(*(_mean(run, run.steps.duration) for run in (a.run, b.run)))
    parts, nothing = Pair(_phase_means(a.run), _phase_means(b.run)), Mean(0, 0, 1)
    phases = {
        name: _times(parts.a.get(name, nothing), parts.b.get(name, nothing)) for name in parts.a | parts.b
    }
    facts, peaks = Pair(setup_facts(a.run), setup_facts(b.run)), Pair(_peaks(a.run), _peaks(b.run))
    setup = {key: Pair(facts.a.get(key), facts.b.get(key)) for key in facts.a | facts.b}
    done = Pair(_work_in_a_step(a.run, facts.a), _work_in_a_step(b.run, facts.b))
    work = {unit: Pair(done.a[unit], done.b[unit]) for unit in done.a if unit in done.b}
    # On the host's clock, any phase or line may be waiting for the device.
    is_blurred = a.run.host_clock or b.run.host_clock
    return Comparison(
        Pair(a, b),
        step,
        phases,
        [] if is_blurred else _changed_phases(step, phases),
        work,
        _other_work(work, facts),
        {name: Pair(peaks.a.get(name), peaks.b.get(name)) for name in peaks.a | peaks.b},
        [] if is_blurred else _grown(a.run, b.run, step),
        _only_in(b, a),
        _only_in(a, b),
        {key: pair for key, pair in setup.items() if pair.a != pair.b},
    )


def _mean(run: Run, by_step: Array) -> Mean:
    rows = run.steps.measured()
    return batch_mean(by_step[rows].astype(float), run.steps.weight[rows])


def _times(a: Mean, b: Mean) -> Times:
    return Times(a.value, b.value, change_between(a, b))


def _phase_means(run: Run) -> dict[str, Mean]:
    """A mean over ranks would hide one slow rank among many. Waiting is left out: it is only an effect."""
    part = run.rank_steps
    columns = {name: [column] for name, column in phase_columns(run).items() if column is not None}
    columns |= {COMMUNICATION: [COMMUNICATION_COLUMN], PAUSES: run.columns(PAUSE)}
    longest = {name: group_max(part.step, part.times[:, own].sum(axis=1)) for name, own in columns.items()}
    return {name: _mean(run, times) for name, times in longest.items() if times[~run.steps.warm_up].any()}


def _changed_phases(step: Times, phases: dict[str, Times]) -> list[str]:
    if step.change.low <= 0 <= step.change.high:
        return []
    parts = {name: (times.b - times.a) / (step.b - step.a) for name, times in phases.items()}
    return sorted((name for name in parts if parts[name] >= _LEAST_PART), key=lambda name: -parts[name])


def _grown(a: Run, b: Run, step: Times) -> list[Grown]:
    if step.change.low <= 0:
        return []
    return grown_functions(
        _busiest_profile(a), _busiest_profile(b), _LEAST_CODE_PART * (step.b - step.a) / MS
    )


def _busiest_profile(run: Run) -> Profile:
    """In each step, of the rank that worked longest. Steps exported for being unusual are left out."""
    part, steps = run.rank_steps, run.steps
    work = part.times[:, run.columns(WORK)].sum(axis=1)
    is_usual = (steps.exported & ~steps.warm_up)[part.step] & (
        run.spans.attribute(names.KEPT, part.span).codes < 0
    )
    return profile_of(run, np.flatnonzero(is_usual & (work == group_max(part.step, work)[part.step])))


def _other_work(by_unit: dict[str, Pair[float]], facts: Pair[dict[str, Any]]) -> Work | None:
    differs = any(facts.a.get(key) != facts.b.get(key) for key in (RANKS, BATCH_SIZE))
    work = next(Work(unit, pair.a, pair.b) for unit, pair in by_unit.items())
    return work if work.a != work.b and (differs or abs(work.b / work.a - 1) > _OTHER_WORK) else None


def _work_in_a_step(run: Run, facts: dict[str, Any]) -> dict[str, float]:
    """By unit, the best first. With nothing else known, each rank of the first stage trains on one batch."""
    batches = facts[RANKS] / facts["pipeline stages"]
    work = {}
    for unit, name in (("tokens", names.TOKENS), ("samples", names.SAMPLES)):
        counts = count_by_step(run, name)
        if (known := (counts > 0) & ~run.steps.warm_up).any():
            work[unit] = float(np.average(counts[known], weights=run.steps.weight[known]))
    if (size := whole_number(facts.get(BATCH_SIZE)) or 0) > 0:
        work.setdefault("samples", batches * size)
    return {**work, "batches": batches}


def _peaks(run: Run) -> dict[str, int]:
    keys = {
        "host": names.HOST_BYTES,
        "device_allocated": names.DEVICE_ALLOCATED_BYTES,
        "device_reserved": names.DEVICE_RESERVED_BYTES,
        "device_peak": names.MEMORY_PEAK_BYTES,
    }
    rows = {name: run.spans.rows_with(key) for name, key in keys.items()}
    return {name: int(run.spans.integers(keys[name], own).max()) for name, own in rows.items() if len(own)}


def _only_in(report: Report, other: Report) -> list[Finding]:
    known = {subject for finding in other.findings for subject in subjects_of(finding)}
    return [finding for finding in report.findings if not known & subjects_of(finding)]
