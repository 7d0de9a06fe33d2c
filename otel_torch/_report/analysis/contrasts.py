"""For a finding, the rank steps that show its delay, and healthy ones to compare them with."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from otel_torch._common.names import Cause
from otel_torch._report.analysis.suspects import Suspect
from otel_torch._report.arrays import quantile
from otel_torch._report.model import MS, PAUSE, Finding, Run
from otel_torch._report.spans import Array

# All ranks and steps have these alike, so nothing is healthy.
_IN_EVERY_STEP = ("input_bound", "hotspot")
_OF_SOME_STEPS = ("straggler", "slow_steps", "slowdown")


class Contrast(NamedTuple):
    finding: Finding
    slow: Array  # rows of `Run.rank_steps`
    healthy: Array
    delay_ms: float  # in each slow one


def measured_rows(run: Run) -> Array:
    """The rank steps that were exported, after warm-up."""
    return np.flatnonzero((run.steps.exported & ~run.steps.warm_up)[run.rank_steps.step])


def find_contrasts(run: Run, findings: list[Finding], suspects: list[Suspect]) -> list[Contrast]:
    part, rows, contrasts = run.rank_steps, measured_rows(run), []
    for finding in findings if len(rows) else ():
        suspect = next((each for each in suspects if each.finding is finding), None)
        if finding.kind in _IN_EVERY_STEP and "time_ms" in finding.details:
            time_ms = finding.details["time_ms"]
            usual = _undelayed(run, rows, suspects, time_ms * MS / 4)
            contrasts.append(Contrast(finding, usual, rows[:0], time_ms))
        elif finding.kind in _OF_SOME_STEPS and suspect is not None:
            delays = _delays(run, [suspect])
            if not (large := quantile(delays[rows][delays[rows] > 0], 0.75)):
                continue
            slow, healthy = rows[delays[rows] >= large / 2], rows[delays[rows] < large / 4]
            healthy = healthy[np.isin(part.stage[healthy], part.stage[slow])]
            # Peers in the same steps, or else the same ranks in other steps.
            peers = healthy[np.isin(part.step[healthy], part.step[slow])]
            contrasts.append(
                Contrast(finding, slow, peers if len(peers) else healthy, delays[slow].mean() / MS)
            )
    return contrasts


def _delays(run: Run, suspects: list[Suspect]) -> Array:
    """What these suspects add to each row of `Run.rank_steps`."""
    delays = np.zeros(len(run.rank_steps))
    for suspect in suspects:
        delays[suspect.rows] += suspect.amounts.sum(axis=1)
    return delays


def _undelayed(run: Run, rows: Array, suspects: list[Suspect], most: float) -> Array:
    """Without the rows that have a delay too, whose line could outweigh the one that all steps share."""
    delays = _delays(run, [each for each in suspects if each.finding.kind in _OF_SOME_STEPS])
    return rows[is_usual] if (is_usual := delays[rows] < most).any() else rows


def find_pause_contrasts(run: Run, findings: list[Finding], suspects: list[Suspect]) -> list[Contrast]:
    """For the pauses that a line of the user's brings on. No other step has samples in such a pause."""
    contrasts = []
    for suspect in suspects:
        finding = suspect.finding
        is_told = finding.kind == PAUSE and any(each is finding for each in findings)
        if is_told and finding.details["cause"] in (Cause.CHECKPOINT, Cause.GC) and len(suspect.rows):
            contrasts.append(Contrast(finding, suspect.rows, suspect.rows[:0], suspect.amounts.mean() / MS))
    return contrasts
