"""Finds settings that slow this run. One that costs nothing here is not told."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from otel_torch._common import names
from otel_torch._common.names import Cause, Kind, Phase
from otel_torch._common.stack_tree import ANOMALY_MODE
from otel_torch._report.analysis.contrasts import measured_rows
from otel_torch._report.analysis.hardware import explains
from otel_torch._report.analysis.lines import profile_of
from otel_torch._report.analysis.readings import last_rows, mean_at, numbers_at, sent_with
from otel_torch._report.analysis.suspects import LEAST_SHARE, MOST_TRACES, trace_ids
from otel_torch._report.arrays import group_sum, median
from otel_torch._report.model import COMMUNICATION_COLUMN, MS, OTHER, PAUSE, Finding, Run
from otel_torch._report.spans import Array

SETTING = "setting"
_LEAST_COMMUNICATION = 0.05
_MOST_STEPS = 50
_LEAST_RECOMPILES = 3
_LEAST_WAIT = 0.15
_NEW_WORKERS = re.compile(r"\d+ workers?")


def find_settings(run: Run, findings: list[Finding]) -> list[Finding]:
    """The findings, with those for settings. A pause that a setting causes becomes that setting."""
    rows = measured_rows(run)
    if not len(rows):
        return findings
    findings = [_restarted_workers(finding) or finding for finding in findings]
    if recompiling := _recompiling(run, findings):
        findings = [each for each in findings if not _is_pause(each, Cause.COMPILE)] + [recompiling]
    return [
        *findings,
        *_anomaly_mode(run, rows),
        *_launch_blocking(run),
        *_reduced_every_microbatch(run, rows),
        *_no_workers(run, rows, findings),
        *_too_many_threads(run, rows),
    ]


def _finding(run: Run, setting: str, rows: Array, phase: str, cost: float | None, **details: Any) -> Finding:
    ranks = np.unique(run.rank_steps.rank[rows]).tolist()
    ranks = ranks if len(ranks) < len(run.ranks) else []
    return Finding(SETTING, ranks, phase, cost, trace_ids(run, rows), [], {"setting": setting, **details})


def _is_pause(finding: Finding, cause: str) -> bool:
    return finding.kind == PAUSE and finding.details["cause"] == cause and "detail" in finding.details


def _anomaly_mode(run: Run, rows: Array) -> Iterator[Finding]:
    """The cost is that of saving tracebacks. Its checks for NaN in backward come on top."""
    key, part = run.spans.trace_and_rank, run.rank_steps
    rows = rows[np.isin(key(part.span[rows]), key(run.spans.rows_with(names.ANOMALY_MODE)))]
    if len(np.unique(part.step[rows])) * 2 > (run.steps.exported & ~run.steps.warm_up).sum():
        cost = sum(ms for stack, ms in profile_of(run, rows).times.items() if stack[-1] == ANOMALY_MODE)
        finding = _finding(run, "anomaly_mode", rows, Phase.FORWARD, None)
        # Where only some ranks have it, they are stragglers, and that finding has the cost.
        finding.cost_ms_per_step = min(cost, run.step_time / MS) if cost and not finding.ranks else None
        yield finding


def _launch_blocking(run: Run) -> Iterator[Finding]:
    if len(rows := sent_with(run, names.LAUNCH_BLOCKING)):
        yield _finding(run, "CUDA_LAUNCH_BLOCKING", rows, OTHER, None)


def _reduced_every_microbatch(run: Run, rows: Array) -> Iterator[Finding]:
    """Under DDP, every backward of a step reduces as much as the last, and that is the whole model."""
    spans, part = run.spans, run.rank_steps
    models = spans.rows_with(names.MODEL_WRAPPER)
    wrappers = spans.attribute(names.MODEL_WRAPPER, models)
    models = models[wrappers.map(lambda text: "DistributedDataParallel" in str(text), False)]
    if not len(models):
        return
    parameters = spans.integers(names.MODEL_TRAINABLE_PARAMETERS, models).min()
    some, counts = rows[:: max(1, len(rows) // _MOST_STEPS)], []
    for inside in spans.in_traces_of(part.span[some]):
        kind, name = spans.kind.take(inside), spans.name.take(inside)
        begins = np.sort(spans.start[inside[kind.among(Kind.PHASE) & name.among(Phase.BACKWARD)]])
        calls = inside[kind.among(Kind.COLLECTIVE) & name.among("all_reduce")]
        sizes = spans.integers(names.COLLECTIVE_BYTES, calls, 0)
        reduced = group_sum(np.searchsorted(begins, spans.start[calls], "right"), sizes, len(begins) + 1)[1:]
        is_each = len(begins) and reduced.min() >= max(0.9 * reduced.max(), parameters, 1)
        counts.append(len(begins) if is_each else 1)
    if (count := round(median(np.array(counts, float)))) > 1:
        cost = median(part.times[rows, COMMUNICATION_COLUMN]) * (count - 1) / count
        if cost >= _LEAST_COMMUNICATION * run.step_time:
            yield _finding(run, "no_sync", rows, Phase.BACKWARD, cost / MS, reductions=count)


def _restarted_workers(pause: Finding) -> Finding | None:
    if not (_is_pause(pause, Cause.LOADER_START) and _NEW_WORKERS.fullmatch(pause.details["detail"])):
        return None
    details = {"setting": "persistent_workers", **pause.details}
    return Finding(
        SETTING, pause.ranks, pause.phase, pause.cost_ms_per_step, pause.trace_ids, pause.steps, details
    )


def _no_workers(run: Run, rows: Array, findings: list[Finding]) -> Iterator[Finding]:
    for finding in findings:
        if finding.kind == "input_bound" and mean_at(run, names.LOADER_WORKERS, rows) == 0:
            yield _finding(run, "num_workers", rows, Phase.DATA, None, **explains(finding))


def _too_many_threads(run: Run, rows: Array) -> Iterator[Finding]:
    """It matters only if the training thread does wait for a CPU."""
    if not len(sent_with(run, names.CPU_THREADS)):
        return
    lasts = np.array(
        [row for (attempt, _), row in last_rows(run).items() if attempt == len(run.attempts) - 1], int
    )
    threads, cores = (numbers_at(run, name, lasts) for name in (names.CPU_THREADS, names.CPU_CORES))
    machine = run.spans.machine.codes[run.rank_steps.span[lasts]] + 1
    together = group_sum(machine, np.nan_to_num(threads))[machine]
    crowded = (threads > 1) & (together > cores)
    rows = rows[np.isin(run.rank_steps.rank[rows], run.rank_steps.rank[lasts[crowded]])]
    if (share := mean_at(run, names.CPU_WAIT_SHARE, rows) or 0) >= _LEAST_WAIT:
        facts = {"threads": int(together[crowded][0]), "cores": cores[crowded][0], "wait_share": share}
        yield _finding(run, "num_threads", rows, OTHER, None, **facts)


def _recompiling(run: Run, findings: list[Finding]) -> Finding | None:
    """In warm-up too, since dynamo gives a function up after eight times, and then runs it uncompiled."""
    spans = run.spans
    rows = spans.rows_of(Kind.PAUSE)
    rows = rows[spans.name.take(rows).among("recompile") & spans.has_step[rows]]
    if not len(rows):
        return None
    process = run.attempt_of(rows).astype(np.int64) << 32 | spans.rank[rows]
    processes, counts = np.unique(process, return_counts=True)
    own = spans.get(rows[process == processes[counts.argmax()]])
    # Each of a model's repeated blocks may compile in the first step, and that is no repetition.
    times = {(span.text(names.PAUSE_DETAIL).partition(": ")[0], span.step): span for span in own}
    function, count = Counter(function for function, _ in times).most_common(1)[0]
    cost = run.per_step_ms(sum(span.end - span.start for span in own))
    if count < _LEAST_RECOMPILES or cost * MS < LEAST_SHARE * run.step_time:
        return None
    cost = max([cost, *(each.cost_ms_per_step or 0 for each in findings if _is_pause(each, Cause.COMPILE))])
    latest = max((span for key, span in times.items() if key[0] == function), key=lambda span: span.start)
    details = {"setting": "recompiling", "cause": Cause.COMPILE, "function": function, "count": count}
    details["reason"] = latest.text(names.PAUSE_DETAIL).partition(": ")[2]
    ranks = np.unique(spans.rank[rows]).tolist()
    traces = list(dict.fromkeys(span.trace_id for span in own))[:MOST_TRACES]
    steps = sorted({span.step for span in own if span.step is not None})
    return Finding(
        SETTING, ranks if len(ranks) < len(run.ranks) else [], "recompile", cost, traces, steps, details
    )
