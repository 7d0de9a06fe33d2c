"""Writes the report as one HTML page that needs no network. Its script sets users' text only as text."""

from __future__ import annotations

import base64
import dataclasses
import hashlib
import html
import json
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable
from importlib import resources
from pathlib import Path
from typing import Any

from otel_torch._analysis.lanes import lay_out
from otel_torch._analysis.model import OTHER, Attempt, Run, Share
from otel_torch._analysis.overview import ordered_phases
from otel_torch._analysis.report import Report
from otel_torch._analysis.spans import Piece
from otel_torch._analysis.tables import headline, tables
from otel_torch._names import Kind

_SCRIPTS = ("common.js", "charts.js", "timeline.js", "main.js")
# Each needs a colour that can be told from the rest; smaller ones are drawn as part of `other`.
_MOST_PHASES = 9
_LONGEST_VALUE = 2000


def write_page(
    path: Path, run: Run, report: Report, trace_url: str | None, progress: Callable[[str], None]
) -> None:
    phases = _phases_shown(run, report)
    timelines = []
    for step in run.steps:
        progress(f"drawing step {step.number}")
        timelines.append(_timeline(step.attempt, [share.piece for share in step.shares.values()]))
    data = {
        "run": report.run_id,
        "headline": headline(report),
        "verdict": report.verdict,
        "findings": [dataclasses.asdict(finding) for finding in report.findings],
        "notes": report.notes,
        "tables": [dataclasses.asdict(table) for table in tables(report)],
        "traceUrl": trace_url,
        "ranks": run.ranks,
        "stages": {rank: stage for attempt in run.attempts for rank, stage in attempt.stages.items()},
        "phases": phases,
        "stepTime": run.step_time // 1000,
        "steps": [
            {
                "number": step.number,
                "duration": step.duration // 1000,
                "warmUp": step.warm_up,
                "traces": sorted({share.piece.trace_id for share in step.shares.values()}),
                "times": [_times(step.shares.get(rank), phases) for rank in run.ranks],
            }
            for step in run.steps
        ],
    }
    assets = resources.files(__package__) / "assets"
    script = "\n".join((assets / name).read_text("utf-8") for name in _SCRIPTS)
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    fields = {
        "style": (assets / "page.css").read_text("utf-8"),
        "script": script,
        "digest": digest,
        "title": html.escape(report.run_id),
        "verdict": html.escape(report.verdict),
        "data": _packed(data),
        "timelines": "\n".join(timelines),
    }
    path.write_text((assets / "page.html").read_text("utf-8").format(**fields), "utf-8", "backslashreplace")


def _phases_shown(run: Run, report: Report) -> list[str]:
    most = {p: max((row.phases_ms[p] or 0 for row in report.by_rank), default=0) for p in ordered_phases(run)}
    largest = sorted(most, key=lambda phase: -most[phase])[:_MOST_PHASES]
    return [phase for phase in most if (phase in largest and most[phase]) or phase == OTHER]


def _times(share: Share | None, phases: list[str]) -> list[int] | None:
    """Microseconds in each phase, then paused, communicating and waiting."""
    if share is None:
        return None
    work = [share.work.get(phase, 0) for phase in phases[:-1]]
    rest = (
        sum(share.work.values()) - sum(work),
        sum(share.pauses.values()),
        share.communication,
        share.waiting,
    )
    return [time // 1000 for time in (*work, *rest)]


def _timeline(attempt: Attempt, pieces: Iterable[Piece]) -> str:
    """Packed by itself, so that the page unpacks only the step that is looked at."""
    aligned = [(piece, attempt.offset(piece.rank)) for piece in sorted(pieces, key=lambda piece: piece.rank)]
    origin = min(piece.start - offset for piece, offset in aligned)
    ranks = []
    for piece, offset in aligned:
        rows: dict[tuple[bool, str, int, int], list[list[Any]]] = defaultdict(list)
        for span, track, lane, depth in lay_out(piece.spans.values()):
            attributes = {key: str(value)[:_LONGEST_VALUE] for key, value in span.attributes.items()}
            if span.error is not None:
                attributes["error"] = span.error[:_LONGEST_VALUE]
            start, length = (span.start - offset - origin) // 1000, (span.end - span.start) // 1000
            rows[span.kind == Kind.COLLECTIVE, track, lane, depth].append(
                [span.name, span.kind, start, length, attributes]
            )
        ranks.append(
            {"rank": piece.rank, "trace": piece.trace_id, "rows": [rows[key] for key in sorted(rows)]}
        )
    return _packed(ranks)


def _packed(value: object) -> str:
    """Base64 also means that no name can close the element that holds it."""
    return base64.b64encode(zlib.compress(json.dumps(value, separators=(",", ":")).encode(), 4)).decode()
