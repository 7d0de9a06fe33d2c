"""Writes the report as one HTML page that needs no network. Its script sets users' text only as text."""

from __future__ import annotations

import base64
import dataclasses
import hashlib
import html
from collections.abc import Callable
from importlib import resources
from pathlib import Path

import numpy as np

from otel_torch._report.analysis.report import Report
from otel_torch._report.model import Run
from otel_torch._report.render.crashes import state_name
from otel_torch._report.render.flames import flames
from otel_torch._report.render.page_steps import (
    packed,
    phases_shown,
    step_timelines,
    step_times,
    steps_shown,
    trace_timelines,
)
from otel_torch._report.render.page_summary import (
    ENDINGS,
    figures,
    finding_card,
    trace_title,
    wall_time_parts,
)
from otel_torch._report.render.tables import Json, headline, tables
from otel_torch._report.render.wording import NO_SPAN, counted

_SCRIPTS = ("common.js", "charts.js", "timeline.js", "flames.js", "summary.js", "main.js")
_STYLES = ("page.css", "flames.css")


def write_page(
    path: Path, analysed: Report, report: Json, trace_url: str | None, progress: Callable[[str], None]
) -> None:
    run, findings = analysed.run, report["findings"]
    step_of_trace = _cited_steps(run, report)
    cited = [_steps_of(run, finding, step_of_trace) for finding in findings]
    notable = list(dict.fromkeys([*(step for steps in cited for step in steps), *step_of_trace.values()]))
    steps, phases, ranks = steps_shown(run, notable), phases_shown(run, report), np.array(run.ranks)
    of_steps = step_timelines(run, steps, notable, progress)
    of_findings = trace_timelines(
        run, {index: each["trace_ids"] for index, each in enumerate(findings) if not cited[index]}
    )

    # The page numbers its timelines: those of the charts' steps, then those that only a finding leads to.
    places = {step: place for place, step in enumerate(steps)}
    links = [[places[step] for step in each if step in places] for each in cited]
    for place, index in enumerate(of_findings, len(steps)):
        links[index].append(place)

    data = {
        "figures": figures(report),
        "wallTime": wall_time_parts(report),
        "findings": [
            {**finding_card(finding, report["verdict"]), "timelines": timelines, "flames": graphs}
            for finding, timelines, graphs in zip(findings, links, flames(analysed), strict=True)
        ],
        "notes": [*report["notes"], *_omissions(report, len(steps), len(of_steps))],
        "tables": [dataclasses.asdict(table) for table in tables(report)],
        "traceUrl": trace_url,
        "stepOfTrace": [[trace, places[step]] for trace, step in step_of_trace.items() if step in places],
        "traceTitles": [trace_title(findings[index]) for index in of_findings],
        "ranks": run.ranks,
        "stages": {rank: stage for attempt in run.attempts for rank, stage in attempt.stages.items()},
        "phases": [*phases, NO_SPAN],
        "stepTime": run.step_time // 1000,
        "steps": [step_times(run, step, list(phases.values()), ranks) for step in steps],
    }
    timelines = [*(of_steps.get(step, "") for step in steps), *of_findings.values()]
    path.write_text(_document(report, data, timelines), "utf-8", "backslashreplace")


def _cited_steps(run: Run, report: Json) -> dict[str, int]:
    """By trace id, the finished steps that findings and tables name."""
    part = run.rank_steps
    cited = [
        *(trace_id for finding in report["findings"] for trace_id in finding["trace_ids"]),
        *(step["trace_id"] for step in report["slowest_steps"]),
    ]
    rows = np.flatnonzero(run.spans.trace.take(part.span).among(*cited) & run.steps.exported[part.step])
    found = {run.trace_id(row): int(part.step[row]) for row in rows.tolist()}
    return {trace_id: found[trace_id] for trace_id in cited if trace_id in found}


def _steps_of(run: Run, finding: Json, step_of_trace: dict[str, int]) -> list[int]:
    """The finished steps that show a finding: those of its traces, or without any, its first step."""
    if finding["kind"] in ENDINGS:
        return []  # the ranks that had not finished that step are only in its traces
    if traces := finding["trace_ids"]:
        return list(
            dict.fromkeys(step_of_trace[trace_id] for trace_id in traces if trace_id in step_of_trace)
        )
    named = np.flatnonzero(run.steps.exported & np.isin(run.steps.number, finding["steps"][:1]))
    return [int(step) for step in named[-1:]]


def _omissions(report: Json, charted: int, with_spans: int) -> list[str]:
    if with_spans == report["steps"]:
        return []
    return [
        f"To keep this page small, its charts show {charted:,} of {counted(report['steps'], 'step')}, "
        f"the slowest of each stretch, and it holds the spans of {with_spans:,}. "
        "Use --steps for a page of others."
    ]


def _document(report: Json, data: Json, timelines: list[str]) -> str:
    assets = resources.files(__package__) / "assets"
    script = "\n".join((assets / name).read_text("utf-8") for name in _SCRIPTS)
    template = (assets / "page.html").read_text("utf-8")
    return template.format(
        style="\n".join((assets / name).read_text("utf-8") for name in _STYLES),
        script=script,
        digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        run=html.escape(report["run_id"]),
        headline=html.escape(headline(report)),
        state=report["state"],
        state_name=state_name(report["state"]),
        verdict=html.escape(report["verdict"]),
        data=packed(data),
        timelines="\n".join(timelines),
    )
