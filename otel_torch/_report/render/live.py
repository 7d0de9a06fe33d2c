"""What `otel-torch watch` shows: a view for a terminal, lines for a log, and JSON for other programs."""

from __future__ import annotations

import html
from collections.abc import Sequence
from datetime import datetime
from statistics import fmean

import numpy as np
import rich.table
from rich.console import Group, RenderableType
from rich.text import Text

from otel_torch._common import names
from otel_torch._report.analysis import state
from otel_torch._report.analysis.report import Report
from otel_torch._report.analysis.throughput import count_by_step
from otel_torch._report.live.alerts import SILENCE, Alert, Event
from otel_torch._report.model import Run
from otel_torch._report.render.as_json import finding_as_json
from otel_torch._report.render.messages import message
from otel_torch._report.render.tables import Json, number
from otel_torch._report.render.wording import counted, duration, milliseconds, phase_name, printable
from otel_torch._report.spans import Array

_BARS = "▁▂▃▄▅▆▇█"
_HISTORY, _NOW = 48, 10  # in bars, and in steps
_SLOWEST_RANKS = 5
_LONGEST_POST = 2500
_COLOURS = {state.RUNNING: "green", state.FINISHED: "green", state.STUCK: "red", state.FAILED: "red"}


def as_json_line(event: Event, report: Report) -> Json:
    """A finding as in `report --json`, with what happened to it."""
    return {
        "event": "cleared" if event.has_cleared else "found",
        "time": datetime.now().astimezone().isoformat(timespec="seconds"),
        "run_id": report.run.id,
        "state": report.state,
        **finding_as_json(event.alert.finding, _message(event.alert)),
    }


def as_line(event: Json, trace_url: str | None) -> str:
    traces = event["trace_ids"][:1] if event["event"] == "found" else []
    where = [trace_url.replace("{trace_id}", each) if trace_url else f"(trace {each})" for each in traces]
    return printable(" ".join([f"{event['event']} {event['kind']}:", event["message"], *where]))


def as_post(event: Json, trace_url: str | None) -> Json:
    """Only `text`, since Google Chat refuses fields that it does not know.

    Users' words go in a code block, with the characters escaped that Slack takes for links and mentions.
    """
    line = f"Run {printable(event['run_id'])}: {as_line(event, trace_url)}"[:_LONGEST_POST]
    text = html.escape(line, quote=False).replace("`", "'")
    return {"text": f"otel-torch {event['event']} {event['kind']}\n```\n{text}\n```"}


def status_line(report: Report) -> str:
    run = report.run
    parts = [_heading(report)]
    if len(times := _step_times(run)):
        last = run.steps.number[run.steps.exported][-1]
        parts += [f"step {last}", f"{duration(_now(times))} a step"]
        parts += [f"{number(_now(rates))} {unit}" for unit, rates in _rates(run).items()]
    return printable(", ".join(parts))


def _heading(report: Report) -> str:
    return f"run {report.run.id} is {report.state}, {counted(len(report.run.ranks), 'rank')}"


def view(report: Report | None, alerts: Sequence[Alert], note: str) -> RenderableType:
    """Names go in as `Text`, so that none is read as rich's markup."""
    if report is None:
        return Text(printable(note))
    heading = Text(printable(_heading(report)), style=f"bold {_COLOURS.get(report.state, '')}")
    found = [Text(printable(f"  {each.finding.kind}: {_message(each)}"), style="yellow") for each in alerts]
    blocks = [
        Group(heading, *_history(report.run)),
        Group(Text("Open findings", style="bold"), *found or [Text("  None")]),
    ]
    if report.by_rank:
        blocks.append(Group(Text("Phases of the slowest ranks (ms in a step)", style="bold"), _ranks(report)))
    if note:
        blocks.append(Group(Text(printable(note), style="red")))
    return Group(*(part for block in blocks for part in (block, "")))


def _message(alert: Alert) -> str:
    if alert.finding.kind != SILENCE:
        return message(alert.report, alert.finding)
    silent = milliseconds(alert.finding.details["silent_ms"])
    return f"No span has come for {silent}, and no rank said that it ended. The job may have been killed."


def _now(series: Array) -> float:
    return float(np.median(series[-_NOW:]))


def _step_times(run: Run) -> Array:
    return np.asarray(np.maximum(run.steps.duration[run.steps.measured()], 1), float)


def _rates(run: Run) -> dict[str, Array]:
    """In each step that has a count. With none, steps themselves are counted."""
    rates, per_s = {}, 1e9 / _step_times(run)
    for unit, name in (("samples/s", names.SAMPLES), ("tokens/s", names.TOKENS)):
        counts = count_by_step(run, name)[run.steps.measured()]
        if (known := np.isfinite(counts)).any():
            rates[unit] = (counts * per_s)[known]
    return rates or {"steps/s": per_s}


def _history(run: Run) -> list[Text]:
    if not len(times := _step_times(run)):
        return [Text("  No step has finished yet.")]
    last = run.steps.number[run.steps.exported][-1]
    rows = [(f"step {last}", duration(_now(times)), times)]
    rows += [(unit, number(_now(rates)), rates) for unit, rates in _rates(run).items()]
    return [Text(f"  {name:14}{value:>12}  {_sparkline(series)}") for name, value, series in rows]


def _sparkline(values: Array) -> str:
    """From zero, so that noise looks flat."""
    means = np.array([part.mean() for part in np.array_split(values, min(_HISTORY, len(values)))])
    return "".join(
        _BARS[level] for level in (means / max(means.max(), 1e-9) * (len(_BARS) - 1)).round().astype(int)
    )


def _ranks(report: Report) -> rich.table.Table:
    everyone = report.by_rank
    phases = [phase for phase in everyone[0].phases_ms if any(row.phases_ms[phase] for row in everyone)]
    cells = {
        str(row.rank): [
            *(row.phases_ms[phase] or 0 for phase in phases),
            row.waiting_ms + row.communication_ms,
        ]
        for row in sorted(everyone, key=lambda row: -row.working_ms)
    }
    shown = {
        "mean": [*map(fmean, zip(*cells.values(), strict=True))],
        **dict([*cells.items()][:_SLOWEST_RANKS]),
    }
    table = rich.table.Table(box=None, padding=(0, 0, 0, 2))
    for heading in ("rank", *map(phase_name, phases), "in collectives"):
        table.add_column(Text(printable(heading)), justify="right")
    for name, values in shown.items():
        table.add_row(name, *map(number, values))
    return table
