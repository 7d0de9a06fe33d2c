"""The figures for a run that does not train: its requests, their latency, and tokens a second."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from otel_torch._common import names
from otel_torch._common.names import Generation, Kind, Phase
from otel_torch._report.analysis.throughput import numbers
from otel_torch._report.arrays import quantile, uncovered_lengths
from otel_torch._report.model import MS, Run
from otel_torch._report.spans import Array, Spans

_PERCENTILES = (50, 90, 99)
_REQUESTS = (
    (Kind.GENERATION, Generation.GENERATE),
    (Kind.USER, Generation.GENERATE),
    (Kind.PHASE, Phase.FORWARD),
)


@dataclass
class Inference:
    requests: int
    failed: int
    requests_per_s: float | None
    # By percentile, as in "p50", of the requests that did not fail.
    latency_ms: dict[str, float] | None
    time_to_first_token_ms: dict[str, float] | None
    input_tokens: int | None
    output_tokens: int | None
    # Output tokens, over the time in which any request was running.
    tokens_per_s: float | None


def find_inference(run: Run) -> Inference | None:
    spans = run.spans
    learning = spans.kind.among(Kind.PHASE) & spans.name.among(Phase.BACKWARD, Phase.OPTIMIZER)
    if len(run.steps) or learning.any() or not len(rows := _requests(spans)):
        return None
    start, end = (times[rows] - run.offset_of(rows) for times in (spans.start, spans.end))
    calls, busy = np.maximum(spans.integers(names.CALLS, rows), 1), spans.integers(names.BUSY_NS, rows)
    latency = np.where(spans.failed[rows], np.nan, np.where(busy >= 0, busy, end - start) / calls)
    output = numbers(run, names.OUTPUT_TOKENS, rows)
    # Under sampling, most of the time between the exported requests went on others.
    is_sampled = bool(len(spans.rows_with(names.SAMPLE_EVERY)))
    counted = np.isfinite(output)
    generating = uncovered_lengths(start[counted], end[counted]).sum() if counted.any() else 0
    lasted = int(end.max() - start.min())
    return Inference(
        requests=int(calls.sum()),
        failed=int(spans.failed[rows].sum()),
        requests_per_s=float(calls.sum() / lasted * 1e9) if lasted > 0 and not is_sampled else None,
        latency_ms=_percentiles(latency / MS, calls),
        time_to_first_token_ms=_percentiles(numbers(run, names.TIME_TO_FIRST_TOKEN, rows) * 1e3, calls),
        input_tokens=_total(numbers(run, names.INPUT_TOKENS, rows)),
        output_tokens=_total(output),
        tokens_per_s=float(output[counted].sum() / generating * 1e9) if generating > 0 else None,
    )


def _requests(spans: Spans) -> Array:
    """The calls of Transformers' `generate`; or else the user's spans of that name; or else module calls."""
    for kind, name in _REQUESTS:
        if len(rows := np.flatnonzero(spans.kind.among(kind) & spans.name.among(name))):
            break
    return rows


def _percentiles(values: Array, weights: Array) -> dict[str, float] | None:
    if not (known := np.isfinite(values)).any():
        return None
    return {f"p{percent}": quantile(values[known], percent / 100, weights[known]) for percent in _PERCENTILES}


def _total(counts: Array) -> int | None:
    return int(np.nansum(counts)) if np.isfinite(counts).any() else None
