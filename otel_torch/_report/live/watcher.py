"""Follows one job: reads what is new, analyses the window, and says what has changed and when it is over."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Callable
from pathlib import Path

import numpy as np

from otel_torch._common.names import Outcome
from otel_torch._report.analysis import state
from otel_torch._report.analysis.report import Report, analyse
from otel_torch._report.live.alerts import SILENCE, Alerts, Event
from otel_torch._report.live.backend_feed import BackendFeed
from otel_torch._report.live.file_feed import FileFeed
from otel_torch._report.live.window import MOST_SPANS, Window
from otel_torch._report.model import MS, OTHER, Finding, Run
from otel_torch._report.readers.builder import TableBuilder
from otel_torch._report.readers.errors import OnProblem, SourceError
from otel_torch._report.readers.source import Request, is_url

# How long a job that is over is given to start again, as under torchrun's --max-restarts.
_AFTER_FAILING_S, _AFTER_FINISHING_S = 20.0, 2.0
# A run that was over before we looked may be the one before the job that we are meant for.
_FOR_A_NEW_RUN_S = 15.0
# With no status to go by: beyond the default `stall_timeout`, and far beyond the job's own intervals.
_SILENCE_S, _SILENT_INTERVALS = 150.0, 3


class Watcher:
    """`now` is any steady clock, in seconds. With `follow`, it goes on from one run to the next."""

    def __init__(
        self, request: Request, on_problem: OnProblem, progress: Callable[[str], None], follow: bool = False
    ) -> None:
        """Raises `SourceError` for a source that cannot be watched."""
        source = request.source
        self.feed = BackendFeed(request) if is_url(source) else FileFeed(Path(os.path.expanduser(source)))
        self._on_problem, self._progress, self._follow = on_problem, progress, follow
        self._is_fixed, self._runs_seen = request.run_id is not None, set[str]()
        self._has_looked = self.has_ended = False
        self._begin(request.run_id)

    def _begin(self, run_id: str | None) -> None:
        self.run_id, self.alerts, self._window = run_id, Alerts(), Window()
        self.report: Report | None = None
        self._newest_end, self._heard_at, self._has_advanced = 0, 0.0, False
        self._over_since: float | None = None
        self._was_over_already = False
        self.feed.rewind()

    def look(self, now: float) -> list[Event]:
        """Raises `SourceError` if a backend does not answer. The next look then makes up for it."""
        self._choose_run(now)
        self._read()
        is_first, self._has_looked = not self._has_looked, True
        if self._window.table is None:
            return []
        report = analyse(self._window.table)
        self._note_progress(report.run, now)
        findings = [*self._silence(report, now), *report.findings]
        if report.state == state.UNKNOWN and self._has_advanced and not _is_over(report):
            is_silent = len(findings) > len(report.findings)
            report = dataclasses.replace(report, state=state.UNKNOWN if is_silent else state.RUNNING)
        self.report = report
        is_last = self._is_last_look(report, now, is_first)
        self.has_ended = is_last and not self._follow
        if self._was_over_already and not self.has_ended:
            return []
        return self.alerts.update(report, findings, now, is_last)

    def _choose_run(self, now: float) -> None:
        """It stays with a run for as long as that shows life, whatever else starts beside it."""
        is_idle = self.report is None or self._over_since is not None
        if self.report and self.report.state == state.UNKNOWN:
            is_idle |= not self._has_advanced or now - self._heard_at > _SILENCE_S
        newest = self.feed.newest_run() if is_idle and not self._is_fixed else None
        if newest is not None and newest not in self._runs_seen:
            self._runs_seen.add(newest)
            self._begin(newest)

    def _read(self) -> None:
        if self.run_id is None:
            return
        builder = TableBuilder(self.run_id)
        try:
            for _ in self.feed.read_new(builder):
                if builder.kept >= MOST_SPANS:
                    self._progress(f"catching up, {builder.seen:,} spans so far")
                    self._empty(builder)
        finally:
            self._empty(builder)

    def _empty(self, builder: TableBuilder) -> None:
        with contextlib.suppress(SourceError):  # nothing of this run has come
            self._window.add(builder.finish(""))
        for problem in builder.problems:
            self._on_problem(problem)
        builder.clear()

    def _note_progress(self, run: Run, now: float) -> None:
        if (end := int(run.spans.end.max())) > self._newest_end:
            self._has_advanced |= self._newest_end > 0
            self._newest_end, self._heard_at = end, now

    def _silence(self, report: Report, now: float) -> list[Finding]:
        """A process that is killed tells a backend nothing, and must not pass for a healthy one."""
        steps = report.run.steps
        intervals = np.diff(np.sort(steps.start[steps.exported])[-20:]) / 1e9
        silent_s = now - self._heard_at
        patience = max(_SILENCE_S, _SILENT_INTERVALS * intervals.max(initial=0))
        if report.state != state.UNKNOWN or _is_over(report) or silent_s < patience:
            return []
        last = steps.number[steps.exported][-1:].tolist()
        return [Finding(SILENCE, [], OTHER, steps=last, details={"silent_ms": silent_s * 1e9 / MS})]

    def _is_last_look(self, report: Report, now: float, is_first: bool) -> bool:
        if not _is_over(report):
            self._over_since, self._was_over_already = None, False
            return False
        if self._over_since is None:
            self._over_since, self._was_over_already = now, is_first
        return now - self._over_since >= (self.lingering_s or _AFTER_FINISHING_S)

    @property
    def lingering_s(self) -> float | None:
        """How long it stays with a job that is over, if that is long enough to need explaining."""
        if self.report is None or self._over_since is None:
            return None
        if self._was_over_already:
            return _FOR_A_NEW_RUN_S
        return _AFTER_FAILING_S if self.report.state == state.FAILED else None


def _is_over(report: Report) -> bool:
    """A job can have failed while some of its ranks still wait."""
    run = report.run
    outcomes = {
        each.span.rank: each.outcome for each in run.processes if each.attempt == len(run.attempts) - 1
    }
    if {Outcome.RUNNING, Outcome.FROZEN} & set(outcomes.values()):
        return False
    return report.state == state.FAILED or (
        bool(outcomes) and outcomes.keys() >= run.attempts[-1].machines.keys()
    )
