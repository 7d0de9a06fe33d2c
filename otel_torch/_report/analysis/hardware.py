"""Finds a throttled GPU, GPU errors and a lack of CPU, and ties them to the slowness that they explain."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from otel_torch._common import names
from otel_torch._common.names import Phase
from otel_torch._report.analysis.contrasts import Contrast, measured_rows
from otel_torch._report.analysis.readings import held_at, mean_at, numbers_at, process_of, sent_with
from otel_torch._report.analysis.suspects import trace_ids
from otel_torch._report.arrays import group_ids, group_max, group_min, group_sum, median, quantile, ratio
from otel_torch._report.model import COMPUTE, MS, OTHER, WORK, Finding, Run
from otel_torch._report.spans import Array

HARDWARE = "hardware"
SHORT_OF_CPU, GPU_THROTTLED, GPU_ERRORS = "cpu", "gpu_throttled", "gpu_errors"
# To explain a delay, a cause must account for this share of it.
_EXPLAINS = 0.4
# The share of the time spent waiting for a CPU, beyond the healthy steps'.
_LEAST_WAIT = 0.1
# With no delay to explain, a rank must take this much longer than its peers, over this many steps.
_TRAILS, _LEAST_STEPS = 1.05, 20
# On a busy machine, a rank that computes this much more also waits more, and its own code is the cause.
_MORE_WORK = 1.5
_SLOWER_CLOCK, _SEVERE_CLOCK = 0.93, 0.8
# A GPU that works hard runs into its power cap, and that is no fault.
_FAULTS = ("thermal", "hardware", "brake")
_LEAST_ERRORS = {
    names.GPU_UNCORRECTED_ERRORS: 1,
    names.GPU_CORRECTED_ERRORS: 1000,
    names.GPU_PCIE_REPLAYS: 1000,
}


def find_hardware(run: Run, contrasts: list[Contrast]) -> list[Finding]:
    findings: list[Finding] = []
    for contrast in contrasts:
        if not (details := _slower_clock(run, contrast) or _more_waiting(run, contrast)):
            continue
        contrast.finding.code = []  # slow hardware slows every line, and none of them is to blame
        if not _is_told(finding := _finding(run, contrast.slow, details), findings):
            finding.phase = contrast.finding.phase
            finding.details |= explains(contrast.finding)
            findings.append(finding)
    for finding in (*_severely_throttled(run), *_severely_short_of_cpu(run)):
        if not _is_told(finding, findings):
            findings.append(finding)
    return [*findings, *_errors(run)]


def _is_told(finding: Finding, earlier: list[Finding]) -> bool:
    problem, ranks = finding.details["problem"], {*finding.ranks}
    return any(each.details["problem"] == problem and ranks & {*each.ranks} for each in earlier)


def explains(finding: Finding) -> dict[str, Any]:
    """The cost stays with the finding that is explained, so that costs still add up."""
    summary = {"kind": finding.kind, "ranks": finding.ranks, "phase": finding.phase}
    return {"explains": summary | {"cost_ms_per_step": finding.cost_ms_per_step}}


def _slower_clock(run: Run, contrast: Contrast) -> dict[str, Any] | None:
    clock, usual = (mean_at(run, names.GPU_CLOCK_MHZ, rows) for rows in (contrast.slow, contrast.healthy))
    if not clock or not usual or contrast.finding.phase not in (*COMPUTE, Phase.OPTIMIZER):
        return None
    lost_ms = _mean_step_ms(run, contrast.slow) * (1 - clock / usual)
    details = _throttling(run, contrast.slow, usual)
    # A GPU with little to do also slows its clock, and then gives no reason.
    is_cause = (
        details["reasons"] and clock < _SLOWER_CLOCK * usual and lost_ms >= _EXPLAINS * contrast.delay_ms
    )
    return details if is_cause else None


def _more_waiting(run: Run, contrast: Contrast) -> dict[str, Any] | None:
    share, usual = (mean_at(run, names.CPU_WAIT_SHARE, rows) for rows in (contrast.slow, contrast.healthy))
    if share is None or usual is None or share < max(usual + _LEAST_WAIT, 1.5 * usual):
        return None
    step_ms, usual_step_ms = _mean_step_ms(run, contrast.slow), _mean_step_ms(run, contrast.healthy)
    busy, usual_busy = (
        mean_at(run, names.CPU_BUSY_SHARE, rows) or 0 for rows in (contrast.slow, contrast.healthy)
    )
    if busy * step_ms > _MORE_WORK * usual_busy * usual_step_ms or "other_thread" in contrast.finding.details:
        return None
    lost_ms = share * step_ms - usual * usual_step_ms
    return _waiting(run, contrast.slow, usual) if lost_ms >= _EXPLAINS * contrast.delay_ms else None


def _severely_throttled(run: Run) -> Iterator[Finding]:
    """Where all ranks are throttled alike, none is slower than its peers."""
    if not len(sent_with(run, names.GPU_THROTTLE_REASONS)):
        return
    rows = measured_rows(run)
    reasons = held_at(run, names.GPU_THROTTLE_REASONS, rows)
    has_fault = reasons.map(lambda text: any(word in str(text) for word in _FAULTS), False)
    clock, most = (numbers_at(run, name, rows) for name in (names.GPU_CLOCK_MHZ, names.GPU_MAX_CLOCK_MHZ))
    throttled = has_fault & (clock < _SEVERE_CLOCK * most)
    if (chosen := throttled & (_mean_by_rank(run, rows, throttled) >= 0.25)).any():
        yield _finding(run, rows[chosen], _throttling(run, rows[chosen], median(most[chosen])))


def _severely_short_of_cpu(run: Run) -> Iterator[Finding]:
    """Far more than its peers, which it trails, or by its cgroup's quota. A busy machine is not told."""
    rows = measured_rows(run)
    steps = np.unique(run.rank_steps.step[rows])
    if len(steps) < _LEAST_STEPS or not len(sent_with(run, names.CPU_WAIT_SHARE)):
        return
    waits, busy, throttled = (
        _mean_by_rank(run, rows, numbers_at(run, name, rows))
        for name in (names.CPU_WAIT_SHARE, names.CPU_BUSY_SHARE, names.CPU_THROTTLED_SHARE)
    )
    work = _mean_by_rank(run, rows, run.rank_steps.times[rows][:, run.columns(WORK)].sum(axis=1))
    usual, usual_busy, usual_work = (quantile(each, 0.25) for each in (waits, busy, work))
    stands_out = (waits >= max(usual + _LEAST_WAIT, 2 * usual)) & (busy <= _MORE_WORK * usual_busy)
    stands_out &= work >= _TRAILS * usual_work
    if (chosen := stands_out | ((throttled >= 0.25) & (waits >= _LEAST_WAIT))).any():
        yield _finding(run, rows[chosen], _waiting(run, rows[chosen], usual if stands_out.any() else None))


def _errors(run: Run) -> Iterator[Finding]:
    """The counts run from the driver's start, so only their rise is this job's."""
    for name, least in _LEAST_ERRORS.items():
        if not len(rows := sent_with(run, name)):
            continue
        counts, process = np.nan_to_num(numbers_at(run, name, rows)), group_ids(process_of(run, rows))
        rises = counts - group_min(process, counts)[process]
        if (chosen := rises >= least).any():
            count = int(group_max(process[chosen], rises[chosen]).sum())
            details = {"problem": GPU_ERRORS, "counter": name.rpartition(".")[2], "count": count}
            yield _finding(run, rows[chosen], details)


def _throttling(run: Run, rows: Array, usual_mhz: float) -> dict[str, Any]:
    codes, texts = held_at(run, names.GPU_THROTTLE_REASONS, rows)
    counts = Counter(reason for code in codes[codes >= 0].tolist() for reason in str(texts[code]).split(","))
    return {
        "problem": GPU_THROTTLED,
        "reasons": [reason for reason, count in counts.most_common() if reason and count >= len(rows) / 4],
        "clock_mhz": mean_at(run, names.GPU_CLOCK_MHZ, rows),
        "usual_clock_mhz": usual_mhz,
        "temperature_c": mean_at(run, names.GPU_TEMPERATURE_C, rows),
        "power_w": mean_at(run, names.GPU_POWER_W, rows),
    }


def _waiting(run: Run, rows: Array, usual: float | None) -> dict[str, Any]:
    return {
        "problem": SHORT_OF_CPU,
        "wait_share": mean_at(run, names.CPU_WAIT_SHARE, rows),
        "usual_wait_share": usual,
        "throttled_share": mean_at(run, names.CPU_THROTTLED_SHARE, rows),
        "cores": mean_at(run, names.CPU_CORES, rows),
    }


def _finding(run: Run, rows: Array, details: dict[str, Any]) -> Finding:
    ranks = np.unique(run.rank_steps.rank[rows]).tolist()
    details["machines"] = sorted(
        {run.spans.machine.at(row) or "" for row in run.rank_steps.span[rows].tolist()}
    )
    if details["problem"] != SHORT_OF_CPU:
        codes, uuids = held_at(run, names.GPU_UUID, rows)
        details["gpus"] = [str(uuids[code]) for code in np.unique(codes[codes >= 0])]
    return Finding(HARDWARE, ranks, OTHER, None, trace_ids(run, rows), [], details)


def _mean_step_ms(run: Run, rows: Array) -> float:
    return float(run.rank_steps.times[rows].sum(axis=1).mean() / MS)


def _mean_by_rank(run: Run, rows: Array, values: Array) -> Array:
    """For each row, its rank's mean. NaN is left out."""
    rank = run.rank_steps.rank[rows]
    return np.asarray(ratio(group_sum(rank, np.nan_to_num(values)), group_sum(rank, ~np.isnan(values)))[rank])
