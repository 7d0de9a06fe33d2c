"""The whole analysis of a run: first account for its time, then explain the losses."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import pyarrow as pa

from otel_torch._report.analysis.assembly import assemble
from otel_torch._report.analysis.call_times import CallTimes, call_times
from otel_torch._report.analysis.costs import price
from otel_torch._report.analysis.crashes import CRASH, find_crashes
from otel_torch._report.analysis.delays import claim_recurring_delays, claim_single_delays
from otel_torch._report.analysis.diagnosis import diagnose
from otel_torch._report.analysis.hangs import find_hangs
from otel_torch._report.analysis.hotspots import (
    claim_hotspots,
    claim_input_bound,
    claim_shared_source,
    find_discarded_fetches,
    find_hotspot_between_steps,
    is_input_bound,
)
from otel_torch._report.analysis.imbalance import claim_slow_stage, claim_uneven_batches
from otel_torch._report.analysis.inference import Inference, find_inference
from otel_torch._report.analysis.lines import Comparison
from otel_torch._report.analysis.notes import find_notes
from otel_torch._report.analysis.overview import RankTimes, SlowStep, rank_times, slowest_steps
from otel_torch._report.analysis.pauses import claim_pauses, find_ended_stalls
from otel_torch._report.analysis.restarts import Restart, find_restarts, restart_findings
from otel_torch._report.analysis.state import find_state
from otel_torch._report.analysis.stragglers import claim_stragglers
from otel_torch._report.analysis.suspects import Residual
from otel_torch._report.analysis.throughput import Throughput, find_throughput
from otel_torch._report.analysis.trends import claim_slowdown
from otel_torch._report.analysis.wall_time import BETWEEN_STEPS, TRAINING, split_wall_time
from otel_torch._report.model import PAUSE, Finding, Note, Run

_SOON_S = 3600


@dataclass
class Report:
    run: Run
    state: str
    wall_time: dict[str, float]  # by cause
    ideal_step: float | None
    findings: list[Finding]  # what ended the job first, then costliest first
    throughput: Throughput
    inference: Inference | None
    notes: list[Note]
    restarts: list[Restart]
    by_rank: list[RankTimes]
    slowest_steps: list[SlowStep]
    rpc: list[CallTimes]
    outside_steps: list[CallTimes]
    comparisons: list[Comparison]  # of stack samples, for the findings that have any

    @property
    def duration(self) -> float:
        return sum(self.wall_time.values())

    @property
    def goodput(self) -> float:
        return self.wall_time[TRAINING] / self.duration if self.duration else 0.0


def analyse(table: pa.Table, window: range | None = None, notes: Sequence[Note] = ()) -> Report:
    """`window` is the range of steps that the table was cut to, and `notes` come from its reader."""
    run = assemble(table, window)
    restarts, crashes = find_restarts(run), list(find_crashes(run))
    wall_time = split_wall_time(run, restarts)
    residual = _suspects(run) if len(run.steps) else None
    findings, ideal_step = price(residual) if residual else ([], None)
    findings += [
        *find_ended_stalls(run, {finding.details["cause"] for finding in findings if finding.kind == PAUSE}),
        *find_discarded_fetches(run),
        *find_hotspot_between_steps(run, wall_time[BETWEEN_STEPS]),
        *restart_findings(run, restarts, ideal_step or run.step_time, crashes),
        *find_hangs(run),
    ]
    findings, comparisons = diagnose(run, [*crashes, *findings], residual.suspects if residual else [])
    findings.sort(key=_importance)
    inference = find_inference(run)
    return Report(
        run,
        find_state(run, findings),
        wall_time,
        ideal_step,
        findings,
        find_throughput(run) if inference is None else Throughput(tokens_per_s=inference.tokens_per_s),
        inference,
        [*find_notes(run), *notes],
        restarts,
        rank_times(run),
        slowest_steps(run),
        *call_times(run.spans),
        comparisons,
    )


def _importance(finding: Finding) -> tuple[int, float]:
    """What ended the job, then what is about to, then the costliest, with each cause after its effect."""
    details, cost = finding.details, finding.cost_ms_per_step
    if "explains" in details:
        cost = details["explains"]["cost_ms_per_step"]
    if cost is not None:
        return 2, -cost
    # A crash that the job has restarted after costs what the restart does, and that finding tells of it.
    if details.get("earlier_attempt") and finding.kind != "hang":
        return 3, 0
    if finding.kind in (CRASH, "hang"):
        return 0, 0
    is_running_out = details.get("runs_out_in_s") is not None and details["runs_out_in_s"] < _SOON_S
    return 1 if is_running_out or details.get("recovered") is False else 3, 0


def _suspects(run: Run) -> Residual:
    """Each search sees the times that those before it left. The more particular come first."""
    residual = Residual(run)
    claim_pauses(residual)
    claim_shared_source(residual)
    claim_slowdown(residual)
    claim_single_delays(residual, only_outliers=True)
    claim_stragglers(residual)
    claim_uneven_batches(residual)
    input_bound = is_input_bound(residual)
    claim_recurring_delays(residual, input_bound)
    claim_single_delays(residual, only_outliers=False)
    if input_bound:
        claim_input_bound(residual)
    claim_hotspots(residual)
    claim_slow_stage(residual)
    return residual
