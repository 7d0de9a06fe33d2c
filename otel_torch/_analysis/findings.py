"""What all findings share: when a cost is worth telling, how it is told, and the traces that show it."""

from __future__ import annotations

from collections.abc import Iterable

from otel_torch._analysis.evidence import Delay
from otel_torch._analysis.model import MS, Run
from otel_torch._analysis.wording import duration

MOST_TRACES = 5
_LEAST_SHARE = 0.02


def is_costly(run: Run, cost_ms: float) -> bool:
    return cost_ms * MS >= _LEAST_SHARE * run.step_time


def cost_sentence(run: Run, cost_ms: float) -> str:
    share = f", {min(1, cost_ms * MS / run.mean_step_time):.0%} of the run" if run.mean_step_time else ""
    return f"It costs {duration(cost_ms * MS)} a step{share}."


def trace_ids(delays: Iterable[Delay]) -> list[str]:
    return list({delay.step.trace_id(delay.rank): 0 for delay in delays})[:MOST_TRACES]
