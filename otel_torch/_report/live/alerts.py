"""Decides when a finding is announced, and when it has cleared.

The analysis runs again and again, so an alert is about subjects and not about one look's finding.
Times are the job's own, from its spans, unless they are named `now`.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from otel_torch._report.analysis import state
from otel_torch._report.analysis.crashes import CRASH
from otel_torch._report.analysis.losses import NOT_FINITE
from otel_torch._report.analysis.memory import MEMORY_GROWTH
from otel_torch._report.analysis.report import Report
from otel_torch._report.analysis.settings import SETTING
from otel_torch._report.analysis.subjects import DELAYS, Subject, subjects_of
from otel_torch._report.arrays import median
from otel_torch._report.model import MS, PAUSE, Finding, Run
from otel_torch._report.spans import Array

SILENCE = "silence"
_STOPPAGES = (CRASH, "hang", SILENCE)
# Ranks report a hang or a crash one after another, and the first reports may point at the wrong rank.
_SETTLE_S = 3.0
# Looking often gives chance many tries, so an alert needs more steps than a report does.
_LEAST_STEPS, _LEAST_PAUSES, _LEAST_TIME = 8, 2, 3000 * MS
_SURE_LOSS_MS = 10_000
# Memory also grows while a job warms up. It must go on for this long, unless it is about to run out.
_LEAST_GROWTH_TIME, _RUNNING_OUT_S = 120_000 * MS, 300
# An alert clears after a quiet spell of at least this time, this many steps, and so many of its intervals.
_QUIET_TIME, _QUIET_STEPS, _QUIET_INTERVALS = 5000 * MS, 12, 3
# Each time that it comes back, the spell must be so many times as long.
_BACKOFF = 4


@dataclass(eq=False)
class Alert:
    finding: Finding  # as last seen
    report: Report  # that it was last seen in
    subjects: set[Subject]
    last_seen: int = 0
    quiet_spell: float = 0


class Event(NamedTuple):
    alert: Alert
    has_cleared: bool


class Alerts:
    def __init__(self) -> None:
        self.open: list[Alert] = []
        self._announced = Counter[Subject]()
        self._first_seen: dict[Subject, float] = {}  # of stoppages
        self._looked_until = 0

    def update(self, report: Report, findings: list[Finding], now: float, is_last: bool) -> list[Event]:
        """The last look announces whatever a report would, unless that has been announced before."""
        run, events = report.run, []
        latest = int(run.steps.start.max(initial=0))
        stoppages = [finding for finding in findings if finding.kind in _STOPPAGES]
        subjects = {subject for finding in stoppages for subject in _subjects(run, finding)}
        self._first_seen = {subject: self._first_seen.get(subject, now) for subject in subjects}
        for finding in findings:
            subjects, times = _subjects(run, finding), _times(run, finding)
            new = subjects.difference(*(alert.subjects for alert in self.open))
            is_first = any(subject not in self._announced for subject in new)
            if finding.kind in _STOPPAGES:
                has_settled = all(now - self._first_seen[subject] >= _SETTLE_S for subject in new)
                is_due = new and (is_first or not _is_past(finding)) and (has_settled or is_last)
            else:
                is_news = len(times) and times[-1] > self._looked_until
                is_due = (new and is_news and _is_proved(run, finding, times)) or (is_last and is_first)
            if is_due:
                self.open.append(Alert(finding, report, new))
                self._announced.update(new)
                events.append(Event(self.open[-1], False))
            for alert in self.open:
                if alert.subjects & subjects and len(times) and times[-1] >= alert.last_seen:
                    self._refresh(alert, report, finding, times)
        cleared = [alert for alert in self.open if _has_cleared(alert, report, stoppages, latest)]
        self.open, self._looked_until = [alert for alert in self.open if alert not in cleared], latest
        return events + [Event(alert, True) for alert in cleared]

    def _refresh(self, alert: Alert, report: Report, finding: Finding, times: Array) -> None:
        interval = median(np.diff(times[-6:]).astype(float))
        spell = max(_QUIET_TIME, _QUIET_STEPS * report.run.step_time, _QUIET_INTERVALS * interval)
        returns = max(self._announced[subject] for subject in alert.subjects) - 1
        alert.last_seen, alert.quiet_spell = int(times[-1]), spell * _BACKOFF**returns
        if finding.kind == alert.finding.kind:
            alert.finding, alert.report = finding, report


def _subjects(run: Run, finding: Finding) -> set[Subject]:
    """An attempt has one hang and one crash, whichever ranks later reports point at."""
    if finding.kind not in (*_STOPPAGES, "restart"):
        return subjects_of(finding)
    if _is_past(finding) and "attempt" not in finding.details:
        return set()
    return {(finding.kind, run.attempts[finding.details.get("attempt", -1)].id)}


def _is_past(finding: Finding) -> bool:
    return bool(finding.details.get("earlier_attempt"))


def _times(run: Run, finding: Finding) -> Array:
    """When the steps that show it began, in order. One that names no steps is in all of them."""
    steps = run.steps
    shown = ~steps.warm_up
    if finding.steps and finding.kind not in _STOPPAGES:
        shown = steps.exported & np.isin(steps.number, finding.steps)
    times = np.sort(steps.start[shown])
    # Pauses may be far apart, and a loss that stays NaN names only its first step. Both last while found.
    lasts = finding.kind in (PAUSE, SETTING) or finding.details.get("recovered") is False
    return np.append(times, steps.start.max()) if lasts and len(steps) and not _is_past(finding) else times


def _is_proved(run: Run, finding: Finding, times: Array) -> bool:
    details = finding.details
    if finding.kind in ("restart", NOT_FINITE) or "stalled_in" in details:
        return True
    if finding.kind == MEMORY_GROWTH:
        began = run.steps.start[run.steps.exported & (run.steps.number == details["since_step"])].max()
        is_running_out = details["runs_out_in_s"] is not None and details["runs_out_in_s"] < _RUNNING_OUT_S
        return is_running_out or bool(times[-1] - began >= _LEAST_GROWTH_TIME)
    if finding.kind in (PAUSE, SETTING) and finding.steps:
        return len(finding.steps) >= _LEAST_PAUSES
    if finding.kind in DELAYS and (finding.cost_ms_per_step or 0) * len(run.steps) >= _SURE_LOSS_MS:
        return True
    return len(times) >= _LEAST_STEPS and bool(times[-1] - times[0] >= _LEAST_TIME)


def _has_cleared(alert: Alert, report: Report, stoppages: list[Finding], latest: int) -> bool:
    run, details = report.run, alert.finding.details
    if alert.finding.kind in _STOPPAGES:
        lasts = any(alert.subjects & _subjects(run, each) for each in stoppages if not _is_past(each))
        # A hang that ends in a crash has not cleared.
        return not lasts and report.state not in (state.FAILED, state.STUCK)
    if alert.finding.kind == "slowdown" and not alert.finding.ranks:
        # Once the healthy steps have left the window, the slow ones look usual.
        recent = run.steps.median[np.argsort(run.steps.start)[-_QUIET_STEPS:]]
        if median(recent.astype(float)) > (details["before_ms"] + details["after_ms"]) / 2 * MS:
            return False
    return latest - alert.last_seen > alert.quiet_spell
