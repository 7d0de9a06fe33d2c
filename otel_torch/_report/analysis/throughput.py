"""Samples and tokens a second, and MFU, for the whole job. docs/guides/job-slow.md has the formulas."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from otel_torch._common import names
from otel_torch._report.analysis.readings import as_number
from otel_torch._report.arrays import group_max, group_sum
from otel_torch._report.model import Run
from otel_torch._report.spans import Array


@dataclass
class Throughput:
    """None is unknown."""

    samples_per_s: float | None = None
    tokens_per_s: float | None = None
    mfu: float | None = None


def find_throughput(run: Run) -> Throughput:
    if not len(run.steps):
        return Throughput()
    samples, tokens, flops = (count_by_step(run, name) for name in (names.SAMPLES, names.TOKENS, names.FLOPS))
    seconds = run.steps.duration / 1e9
    peak = group_sum(run.rank_steps.step, numbers(run, names.PEAK_FLOPS, run.rank_steps.span))
    return Throughput(
        _rate(run, samples, seconds), _rate(run, tokens, seconds), _rate(run, flops, seconds * peak)
    )


def count_by_step(run: Run, name: str) -> Array:
    """The job's total in each step. NaN where it is unknown, or where some ranks' counts are missing."""
    spans, part = run.spans, run.rank_steps
    counts = numbers(run, name, part.span) / np.maximum(spans.integers(names.BATCH_REPLICAS, part.span), 1)
    # Every stage of a pipeline sees the same batch. The first that has a count has the batch itself.
    declared = spans.integers(names.PIPELINE_STAGE, part.span)
    stage = np.where(np.isnan(counts), np.inf, np.where(declared >= 0, declared, part.stage))
    counted = np.isfinite(stage) & (stage == stage.min())
    ranks = group_sum(part.step, counted)
    is_whole = (ranks > 0) & (ranks == group_max(run.steps.attempt, ranks)[run.steps.attempt])
    return np.where(is_whole, group_sum(part.step, np.where(counted, counts, 0)), np.nan)


def numbers(run: Run, name: str, rows: Array) -> Array:
    """An attribute's values, with NaN for any that is missing or is no count."""
    values = run.spans.attribute(name, rows).map(as_number, np.nan)
    return np.where(values >= 0, values, np.nan)


def _rate(run: Run, amounts: Array, per: Array) -> float | None:
    known = np.isfinite(amounts) & np.isfinite(per) & ~run.steps.warm_up
    weight = run.steps.weight[known]
    whole = per[known] @ weight
    return float(amounts[known] @ weight / whole) if whole > 0 else None
