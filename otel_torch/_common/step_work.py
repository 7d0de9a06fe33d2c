"""What one rank's step got done, as the summary and the metrics read it from the step's rank span."""

from __future__ import annotations

from math import isfinite
from typing import Any, NamedTuple

from otel_torch._common import names
from otel_torch._common.spans import FinishedSpan

COUNTS = (names.SAMPLES, names.TOKENS, names.FLOPS)


class StepWork(NamedTuple):
    # Those of `COUNTS` that are known, for the whole of the batch that the rank had.
    counts: dict[str, float]
    # The part of them that goes into the job's total, so that a batch on several ranks counts once.
    share: float
    # How long the ranks that share the batch would take at their GPUs' peak rate, if that is known.
    ideal_ns: float | None


def work_of(rank_span: FinishedSpan) -> StepWork:
    found: Any = rank_span.template.attributes
    if rank_span.attributes:
        found = {**found, **rank_span.attributes}
    counts = {name: found[name] for name in COUNTS if name in found and is_count(found[name])}
    replicas, peak = found.get(names.BATCH_REPLICAS, 1), found.get(names.PEAK_FLOPS)
    ideal_ns = None
    if names.FLOPS in counts and is_count(peak) and peak > 0:
        ideal_ns = 1e9 * counts[names.FLOPS] / (peak * replicas * found.get(names.PIPELINE_STAGES, 1))
    return StepWork(counts, 0.0 if found.get(names.PIPELINE_STAGE) else 1 / replicas, ideal_ns)


def is_count(value: object) -> bool:
    return isinstance(value, (int, float)) and isfinite(value) and value >= 0


def describe_rate(rate: float) -> str:
    return f"{rate:,.{0 if rate >= 100 else 2}f}"


def describe_rates(samples_per_s: float | None, tokens_per_s: float | None, mfu: float | None) -> str:
    """The summary and the report say it in the same words."""
    parts = [
        f"{unit}/s unknown" if rate is None else f"{describe_rate(rate)} {unit}/s"
        for unit, rate in (("samples", samples_per_s), ("tokens", tokens_per_s))
    ]
    return ", ".join([*parts, "MFU unknown" if mfu is None else f"MFU {mfu:.1%}"])
