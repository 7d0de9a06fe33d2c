"""A report's figures as tables of text, which the terminal, the page and a notebook all show.

They are made from the report's JSON.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime, timezone
from statistics import fmean, median_low
from typing import Any

from otel_torch._common.step_work import describe_rates
from otel_torch._report.model import OTHER
from otel_torch._report.render.verdict import CAUSE_NAMES
from otel_torch._report.render.wording import counted, milliseconds, phase_name

Json = dict[str, Any]

TRACE = "trace"  # the heading of a column of trace ids

_MOST_RANKS = 12
_MOST_PHASES = 9
_MOST_CALLS = 40
_LEAST_SHARE_SHOWN = 0.005


@dataclass
class Table:
    title: str
    headings: list[str]
    alignment: str  # "<" or ">" for each column
    rows: list[list[str]]
    caption: str = ""


def headline(report: Json) -> str:
    if inference := report["inference"]:
        return f"{counted(len(report['ranks']), 'rank')}, {counted(inference['requests'], 'request')}"
    parts = [counted(len(report["ranks"]), "rank"), counted(report["steps"], "step")]
    if report["warm_up_steps"]:
        parts[-1] += f" ({report['warm_up_steps']} of warm-up)"
    if report["step_ms"] is not None:
        parts.append(f"typically {milliseconds(report['step_ms'])} each")
    if report["ideal_step_ms"] is not None:
        parts.append(f"ideally {milliseconds(report['ideal_step_ms'])}")
    return ", ".join(parts)


def wall_time_shares(report: Json) -> dict[str, float]:
    """By cause, largest first, without those that would round to nothing."""
    whole, times = sum(report["wall_time_ms"].values()), report["wall_time_ms"]
    largest = sorted(times, key=lambda cause: -times[cause])
    return {cause: times[cause] / whole for cause in largest if times[cause] > _LEAST_SHARE_SHOWN * whole}


def wall_time_line(report: Json) -> str:
    if not (whole := sum(report["wall_time_ms"].values())):
        return ""
    shares = ", ".join(f"{CAUSE_NAMES[cause]} {part:.0%}" for cause, part in wall_time_shares(report).items())
    if report["inference"]:
        return f"Wall time {milliseconds(whole)}."
    rates = f" Throughput: {describe_rates(**report['throughput'])}." if report["steps"] else ""
    return f"Wall time {milliseconds(whole)}{f': {shares}' if shares else ''}.{rates}"


def tables(report: Json) -> Iterator[Table]:
    if report["inference"] and report["inference"]["latency_ms"]:
        yield _request_table(report["inference"])
    if report["by_rank"]:
        yield from _rank_tables(report)
    if slowest := report["slowest_steps"]:
        rows = [[str(s["step"]), milliseconds(s["duration_ms"]), s["cause"], s["trace_id"]] for s in slowest]
        yield Table("Slowest steps", ["step", "took", "cause", TRACE], ">><<", rows)
    if report["rpc"]:
        yield _call_table("RPC by call path", "call path", report["rpc"])
    if report["outside_steps"]:
        yield _call_table("Spans outside steps", "span", report["outside_steps"])
    if len(report["attempts"]) > 1:
        yield _attempt_table(report["attempts"])


def notable_ranks(report: Json, most: int) -> list[int]:
    """All of a small job's. Of a large one's, the idlest, some that are blamed, and the busiest."""
    by_work = [row["rank"] for row in sorted(report["by_rank"], key=lambda row: -row["working_ms"])]
    if len(by_work) <= most:
        return sorted(by_work)
    blamed = [rank for finding in report["findings"] for rank in finding["ranks"][:3] if rank in by_work]
    return sorted(list(dict.fromkeys([by_work[-1], *blamed, *by_work]))[: min(most, 6 + len(set(blamed)))])


def number(value: float | None) -> str:
    return "not seen" if value is None else f"{value:,.1f}" if value >= 1 else f"{value:.2f}"


def _request_table(inference: Json) -> Table:
    times = {"latency": inference["latency_ms"], "time to first token": inference["time_to_first_token_ms"]}
    rows = [[name, *map(milliseconds, found.values())] for name, found in times.items() if found]
    totals = [
        f"{inference[f'{side}_tokens']:,} {side} tokens"
        for side in ("input", "output")
        if inference[f"{side}_tokens"] is not None
    ]
    if inference["requests_per_s"] is not None:
        totals.append(f"{number(inference['requests_per_s'])} requests a second")
    return Table(
        "Requests", ["", *inference["latency_ms"]], "<>>>", rows, f"{', '.join(totals)}." * bool(totals)
    )


def _rank_tables(report: Json) -> Iterator[Table]:
    everyone, shown = report["by_rank"], notable_ranks(report, _MOST_RANKS)
    omitted = (
        f" {len(everyone) - len(shown):,} more ranks are in --json." if len(shown) < len(everyone) else ""
    )
    phases = list(everyone[0]["phases_ms"])
    if len(phases) > _MOST_PHASES:
        largest = sorted(phases, key=lambda phase: -max(row["phases_ms"][phase] or 0 for row in everyone))
        phases = [phase for phase in phases if phase in largest[:_MOST_PHASES] or phase == OTHER]

    def table(title: str, columns: dict[str, list[float | None]], caption: str) -> Table:
        """`columns` hold a value for every rank."""
        cells = dict(zip((row["rank"] for row in everyone), zip(*columns.values(), strict=True), strict=True))
        rows = [[str(rank), *map(number, cells[rank])] for rank in shown]
        if omitted:
            seen = [[value for value in column if value is not None] for column in columns.values()]
            rows.append(["median", *(number(median_low(values) if values else None) for values in seen)])
        return Table(title, ["rank", *columns], ">" * (len(columns) + 1), rows, caption + omitted)

    yield table(
        "Phases by rank (ms of work in a step)",
        {phase_name(phase): [row["phases_ms"][phase] for row in everyone] for phase in phases},
        "Time blocked in collectives is not counted.",
    )
    if len(report["ranks"]) > 1 or any(row["paused_ms"] or row["waiting_ms"] for row in everyone):
        fields = {
            "working": "working_ms",
            "paused": "paused_ms",
            "waiting": "waiting_ms",
            "communicating": "communication_ms",
        }
        columns = {heading: [row[field] for row in everyone] for heading, field in fields.items()}
        yield table("Waiting against working (ms in a step)", columns, _communication(everyone))


def _communication(rows: list[Json]) -> str:
    exposed = fmean(row["communication_ms"] for row in rows)
    total = exposed + fmean(row["hidden_communication_ms"] for row in rows)
    if not total:
        return "No collectives could be matched across ranks, so waiting includes communication."
    return (
        f"Waiting is for a rank that has not arrived. Communication takes {milliseconds(total)} a step, "
        f"and compute does not hide {milliseconds(exposed)} of it ({exposed / total:.0%})."
    )


def _call_table(title: str, heading: str, calls: list[Json]) -> Table:
    least = sorted((row["total_ms"] for row in calls), reverse=True)[:_MOST_CALLS][-1]
    shown = [row for row in calls if row["total_ms"] >= least][:_MOST_CALLS]
    headings = ["self", "total", "mean", "calls"]
    rows = [
        [*(milliseconds(row[f"{name}_ms"]) for name in headings[:3]), f"{row['calls']:,}"] for row in shown
    ]
    if any(row["node_id"] is not None for row in shown):
        headings.append("Node ID")
        rows = [[*cells, str(row["node_id"])] for cells, row in zip(rows, shown, strict=True)]
    rows = [[*cells, row["name"]] for cells, row in zip(rows, shown, strict=True)]
    omitted = f"{len(calls) - len(shown):,} smaller rows are in --json." if len(shown) < len(calls) else ""
    return Table(title, [*headings, heading], ">" * len(headings) + "<", rows, omitted)


def _attempt_table(attempts: list[Json]) -> Table:
    rows = [
        [
            str(place),
            f"{datetime.fromtimestamp(attempt['start_unix_ms'] / 1000, timezone.utc):%Y-%m-%d %H:%M:%S}",
            milliseconds(attempt["duration_ms"]),
            str(attempt["world_size"]),
            "none" if attempt["first_step"] is None else f"{attempt['first_step']}-{attempt['last_step']}",
            milliseconds(attempt["lost_before_ms"]) if attempt["lost_before_ms"] else "",
        ]
        for place, attempt in enumerate(attempts, 1)
    ]
    return Table(
        "Attempts", ["attempt", "began (UTC)", "ran", "ranks", "steps", "lost before it"], "><>>>>", rows
    )
