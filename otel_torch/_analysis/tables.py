"""A report's figures as tables of text, which the terminal and the page both show."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime, timezone
from statistics import fmean

from otel_torch._analysis.model import MS, OTHER
from otel_torch._analysis.numbers import median
from otel_torch._analysis.overview import CallTimes, RankTimes
from otel_torch._analysis.report import Report
from otel_torch._analysis.wording import counted, duration

TRACE = "trace"  # the heading of a column of trace ids

_MOST_RANKS = 12
_MOST_PHASES = 9
_MOST_CALLS = 40


@dataclass
class Table:
    title: str
    headings: list[str]
    alignment: str  # "<" or ">" for each column
    rows: list[list[str]]
    caption: str = ""


def headline(report: Report) -> str:
    parts = [counted(len(report.ranks), "rank"), counted(report.steps, "step")]
    if report.warm_up_steps:
        parts[-1] += f" ({report.warm_up_steps} of warm-up)"
    if report.step_ms is not None:
        parts.append(f"typically {_time(report.step_ms)} each")
    return ", ".join(parts)


def tables(report: Report) -> Iterator[Table]:
    if report.by_rank:
        yield from _rank_tables(report)
    if report.slowest_steps:
        rows = [[str(s.step), _time(s.duration_ms), s.cause, s.trace_id] for s in report.slowest_steps]
        yield Table("Slowest steps", ["step", "took", "cause", TRACE], ">><<", rows)
    if report.rpc:
        yield _call_table("RPC by call path", "call path", report.rpc)
    if report.outside_steps:
        yield _call_table("Spans outside steps", "span", report.outside_steps)
    if len(report.attempts) > 1:
        yield _attempt_table(report)


def _time(milliseconds: float) -> str:
    return duration(milliseconds * MS)


def _rank_tables(report: Report) -> Iterator[Table]:
    everyone, shown = report.by_rank, _notable_ranks(report)
    omitted = f" {len(everyone) - len(shown):,} more ranks are in --json." if shown != everyone else ""
    phases = list(everyone[0].phases_ms)
    if len(phases) > _MOST_PHASES:
        largest = sorted(phases, key=lambda phase: -max(row.phases_ms[phase] or 0 for row in everyone))
        phases = [phase for phase in phases if phase in largest[:_MOST_PHASES] or phase == OTHER]

    def table(title: str, columns: dict[str, list[float | None]], caption: str) -> Table:
        """`columns` hold a value for every rank."""
        cells = dict(zip((row.rank for row in everyone), zip(*columns.values(), strict=True), strict=True))
        rows = [[str(row.rank), *map(_number, cells[row.rank])] for row in shown]
        if omitted:
            seen = [[value for value in column if value is not None] for column in columns.values()]
            rows.append(["median", *(_number(median(values) if values else None) for values in seen)])
        return Table(title, ["rank", *columns], ">" * (len(columns) + 1), rows, caption + omitted)

    yield table(
        "Phases by rank (ms of work in a step)",
        {phase: [row.phases_ms[phase] for row in everyone] for phase in phases},
        "Time blocked in collectives is not counted; other is time in no span.",
    )
    if len(report.ranks) > 1 or any(row.paused_ms or row.waiting_ms for row in everyone):
        columns: dict[str, list[float | None]] = {
            "working": [row.working_ms for row in everyone],
            "paused": [row.paused_ms for row in everyone],
            "waiting": [row.waiting_ms for row in everyone],
            "communicating": [row.communication_ms for row in everyone],
        }
        yield table("Waiting against working (ms in a step)", columns, _communication(everyone))


def _notable_ranks(report: Report) -> list[RankTimes]:
    """All of a small job's. Of a large one's, some that are blamed, the busiest and the idlest."""
    if len(report.by_rank) <= _MOST_RANKS:
        return report.by_rank
    *busiest, idlest = (row.rank for row in sorted(report.by_rank, key=lambda row: -row.working_ms))
    blamed = [rank for finding in report.findings for rank in finding.ranks[:3]]
    chosen = list(dict.fromkeys([idlest, *blamed, *busiest]))[: _MOST_RANKS // 2 + len(set(blamed[:6]))]
    return [row for row in report.by_rank if row.rank in chosen]


def _number(value: float | None) -> str:
    return "not seen" if value is None else f"{value:,.1f}" if value >= 1 else f"{value:.2f}"


def _communication(rows: list[RankTimes]) -> str:
    exposed = fmean(row.communication_ms for row in rows)
    total = exposed + fmean(row.hidden_communication_ms for row in rows)
    if not total:
        return "No collectives could be matched across ranks, so waiting includes communication."
    return (
        f"Waiting is for a rank that has not arrived. Communication takes {_time(total)} a step, "
        f"and compute does not hide {_time(exposed)} of it ({exposed / total:.0%})."
    )


def _call_table(title: str, heading: str, calls: list[CallTimes]) -> Table:
    least = sorted((row.total_ms for row in calls), reverse=True)[:_MOST_CALLS][-1]
    shown = [row for row in calls if row.total_ms >= least][:_MOST_CALLS]
    headings = ["self", "total", "mean", "calls"]
    rows = [[*map(_time, (row.self_ms, row.total_ms, row.mean_ms)), f"{row.calls:,}"] for row in shown]
    if any(row.node_id is not None for row in shown):
        headings.append("Node ID")
        rows = [[*cells, str(row.node_id)] for cells, row in zip(rows, shown, strict=True)]
    rows = [[*cells, row.name] for cells, row in zip(rows, shown, strict=True)]
    omitted = f"{len(calls) - len(shown):,} smaller rows are in --json." if len(shown) < len(calls) else ""
    return Table(title, [*headings, heading], ">" * len(headings) + "<", rows, omitted)


def _attempt_table(report: Report) -> Table:
    rows = [
        [
            str(number),
            f"{datetime.fromtimestamp(attempt.start_unix_ms / 1000, timezone.utc):%Y-%m-%d %H:%M:%S}",
            _time(attempt.duration_ms),
            str(attempt.world_size),
            "none" if attempt.first_step is None else f"{attempt.first_step}-{attempt.last_step}",
            _time(attempt.lost_before_ms) if attempt.lost_before_ms else "",
        ]
        for number, attempt in enumerate(report.attempts, 1)
    ]
    return Table(
        "Attempts", ["attempt", "began (UTC)", "ran", "ranks", "steps", "lost before it"], "><>>>>", rows
    )
