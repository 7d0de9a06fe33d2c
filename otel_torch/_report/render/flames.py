"""Stack samples as trees, for the page's flame graphs."""

from __future__ import annotations

from collections import defaultdict
from pathlib import PurePath
from typing import Any

from otel_torch._common.stack_tree import Frame, Stack
from otel_torch._report.analysis.lines import Comparison
from otel_torch._report.analysis.report import Report
from otel_torch._report.model import PAUSE
from otel_torch._report.render.wording import capital, listed, phase_name

# A narrower box could not be seen.
_LEAST_SHARE = 0.002


def flames(report: Report) -> list[list[dict[str, Any]]]:
    """For each finding, its graphs: the slow steps, and the healthy ones if there are any."""
    by_finding = {id(comparison.finding): comparison for comparison in report.comparisons}
    return [_graphs(each) if (each := by_finding.get(id(finding))) else [] for finding in report.findings]


def _graphs(comparison: Comparison) -> list[dict[str, Any]]:
    finding, slow, healthy = comparison
    if not healthy.times:
        titles = {"Steps with the pause" if finding.kind == PAUSE else "All steps": slow}
    elif finding.details.get("pattern") == "steady":
        titles = {capital(listed("rank", finding.ranks)): slow, "The other ranks": healthy}
    else:
        titles = {"Slow steps": slow, "Healthy steps": healthy}
    least = _LEAST_SHARE * sum(slow.times.values())
    blamed = {Frame(code["function"], code["line"], code["file"]) for code in finding.code[:1]}
    return [{"title": title, "nodes": _nodes(each.times, least, blamed)} for title, each in titles.items()]


def _nodes(times: dict[Stack, float], least_ms: float, blamed: set[Frame]) -> list[dict[str, Any]]:
    below = defaultdict[Frame, dict[Stack, float]](dict)
    for stack, ms in times.items():
        if stack:
            below[stack[0]][stack[1:]] = ms
    return [
        {
            "name": _name(frame),
            "file": frame.file,
            "time": round(ms * 1000),
            "blamed": frame in blamed,
            "nodes": _nodes(below[frame], least_ms, blamed),
        }
        for frame in sorted(below)
        if (ms := sum(below[frame].values())) >= least_ms
    ]


def _name(frame: Frame) -> str:
    if frame.file:
        return f"{frame.function} {PurePath(frame.file).name}:{frame.line}"
    return phase_name(frame.function)
