"""The report as plain data: the public form of `report --json`. Fields may be added, and none removed."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

import numpy as np

from otel_torch._report.analysis.overview import SlowStep
from otel_torch._report.analysis.report import Report
from otel_torch._report.model import MS, PAUSE, Finding
from otel_torch._report.render.causes import advice
from otel_torch._report.render.messages import message
from otel_torch._report.render.notes import notes
from otel_torch._report.render.verdict import verdict
from otel_torch._report.render.wording import listed, milliseconds, place


def as_json(report: Report) -> dict[str, Any]:
    run = report.run
    fields = {
        "state": report.state,
        "run_id": run.id,
        "verdict": verdict(report),
        "steps": run.steps.exported.sum(),
        "steps_run": round(run.steps_run),
        "warm_up_steps": run.steps.warm_up.sum(),
        "step_ms": run.step_time / MS if len(run.steps) else None,
        "ideal_step_ms": None if report.ideal_step is None else report.ideal_step / MS,
        "wall_time_ms": {cause: time / MS for cause, time in report.wall_time.items()},
        "goodput": report.goodput,
        "throughput": asdict(report.throughput),
        "inference": report.inference and asdict(report.inference),
        "ranks": run.ranks,
        "findings": [finding_as_json(finding, message(report, finding)) for finding in report.findings],
        "notes": notes(report),
        "by_rank": [asdict(row) for row in report.by_rank],
        "slowest_steps": [_slow_step(report, step) for step in report.slowest_steps],
        "rpc": [asdict(row) for row in report.rpc],
        "outside_steps": [asdict(row) for row in report.outside_steps],
        "attempts": [_attempt(report, index) for index in range(len(run.attempts))],
    }
    return {name: plain(value) for name, value in fields.items()}


def finding_as_json(finding: Finding, text: str) -> dict[str, Any]:
    fields = {**vars(finding), "message": text, "advice": advice(finding)}
    return {name: plain(value) for name, value in fields.items()}


def _slow_step(report: Report, step: SlowStep) -> dict[str, Any]:
    cause = "not known without the device's times" if report.run.host_clock else "no single cause"
    if step.activity:
        who = "every rank" if len(step.ranks) == len(report.run.ranks) > 1 else listed("rank", step.ranks)
        where = (
            f"in a pause ({step.activity.name})" if step.activity.kind == PAUSE else place(step.activity.name)
        )
        cause = f"{who}: {milliseconds(step.excess_ms)} more than usual {where}"
    return {
        "step": step.step,
        "duration_ms": step.duration_ms,
        "ranks": step.ranks,
        "cause": cause,
        "trace_id": step.trace_id,
    }


def _attempt(report: Report, index: int) -> dict[str, Any]:
    run, attempt = report.run, report.run.attempts[index]
    numbers = run.steps.number[(run.steps.attempt == index) & run.steps.exported]
    lost = sum(each.idle + each.repeated * run.step_time for each in report.restarts if each.attempt == index)
    return {
        "id": attempt.id,
        "world_size": attempt.world_size,
        "first_step": numbers[0] if len(numbers) else None,
        "last_step": numbers[-1] if len(numbers) else None,
        "start_unix_ms": attempt.start / MS,
        "duration_ms": (attempt.end - attempt.start) / MS,
        "lost_before_ms": lost / MS,
        "clock_offsets_ms": {machine: offset / MS for machine, offset in attempt.offsets.items()},
    }


def plain(value: Any) -> Any:
    """Without numpy's types, and without digits that depend on the order of a sum."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [plain(item) for item in value]
    value = value.item() if isinstance(value, np.generic) else value
    return round(value, 6) if isinstance(value, float) else value
