"""`otel-torch report`: says where a run's time went, and which rank is slow or stuck."""

from __future__ import annotations

import argparse
import json
import os
from collections.abc import Callable
from pathlib import Path

from otel_torch._cli.output import show
from otel_torch._cli.progress import Progress
from otel_torch._cli.reading import (
    add_backend_arguments,
    read_and_tell,
    request_for,
    say,
    step_range,
    trace_url,
)
from otel_torch._report.analysis.report import analyse
from otel_torch._report.analysis.state import STATES
from otel_torch._report.readers.errors import SourceError
from otel_torch._report.render.as_json import as_json
from otel_torch._report.render.exports import write_csv, write_parquet
from otel_torch._report.render.messages import FINDING_KINDS
from otel_torch._report.render.page import write_page
from otel_torch._report.render.perfetto import write_perfetto
from otel_torch._report.render.terminal import as_text
from otel_torch._report.render.tree import step_tree

_MOST_TREES = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="SOURCE", help="a directory, a file, or the URL of Jaeger or Tempo")
    add("--run", dest="run_id", metavar="ID", help="the run to report on (default: the newest)")
    add(
        "--steps",
        metavar="A:B",
        type=step_range,
        help="only steps from A up to but not including B, or one step",
    )
    add("--json", action="store_true", help="print the report as one JSON object")
    add(
        "--fail-on",
        metavar="KIND,...",
        type=_kinds,
        action="extend",
        default=[],
        help="exit with 3 if there is a finding of such a kind, or the job is in such a state",
    )
    add("--html", metavar="FILE", type=_output, help="also write a page that works offline")
    add("--perfetto", metavar="FILE", type=_output, help="also write the spans for ui.perfetto.dev")
    add("--csv", metavar="FILE", type=_output, help="also write a row for each rank and step")
    add("--parquet", metavar="FILE", type=_output, help="also write every span; `report` reads this file too")
    add("--trace-url", metavar="URL", type=trace_url, help="for links: Jaeger's URL, or any with {trace_id}")
    add_backend_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    progress = Progress()
    try:
        try:
            output, found = _report(arguments, progress)
        finally:
            progress.clear()
    except SourceError as error:
        say(str(error))
        return 1
    show(output)
    return 3 if found.intersection(arguments.fail_on) else 0


def _report(arguments: argparse.Namespace, progress: Progress) -> tuple[str, set[str]]:
    """The output, and the job's state with the kinds of its findings."""
    reading = read_and_tell(
        request_for(arguments, arguments.source, arguments.run_id, arguments.steps), progress
    )
    progress(f"comparing ranks, {len(reading.table):,} spans so far")
    analysed = analyse(reading.table, arguments.steps, reading.notes)
    job, report, links = analysed.run, as_json(analysed), arguments.trace_url or reading.trace_url
    _write(arguments.html, progress, lambda path: write_page(path, analysed, report, links, progress))
    _write(arguments.perfetto, progress, lambda path: write_perfetto(path, job, progress))
    _write(arguments.csv, progress, lambda path: write_csv(path, job))
    _write(arguments.parquet, progress, lambda path: write_parquet(path, reading.table))
    found = {analysed.state, *(finding.kind for finding in analysed.findings)}
    if arguments.json:
        return json.dumps(report, indent=2), found
    # A number that was used again, as after a restart, is several steps.
    chosen = range(min(report["steps"], _MOST_TREES) if arguments.steps and len(arguments.steps) == 1 else 0)
    return as_text(report, links, [step_tree(job, report, step) for step in chosen]), found


def _write(path: Path | None, progress: Progress, write: Callable[[Path], None]) -> None:
    if path is None:
        return
    try:
        write(path)
    except OSError as error:
        raise SourceError(
            path, f"cannot be written: {error.strerror or error}; choose another place"
        ) from None
    progress.clear()
    say(f"wrote {path}")


def _kinds(text: str) -> list[str]:
    """A misspelt kind must not pass for a healthy job."""
    kinds, known = [word.strip().lower() for word in text.split(",")], [*FINDING_KINDS, *STATES]
    if wrong := [kind for kind in kinds if kind not in known]:
        raise argparse.ArgumentTypeError(f"accepts a list from {', '.join(known)}, not {wrong[0]!r}")
    return kinds


def _output(text: str) -> Path:
    """Checked at once, since reading the traces may take minutes."""
    path = Path(os.path.expanduser(text))
    if os.path.isdir(path):
        raise argparse.ArgumentTypeError(f"accepts a file to write to, and {text!r} is a directory")
    if not os.path.isdir(path.parent):
        raise argparse.ArgumentTypeError(f"accepts a file in a directory that exists, not {text!r}")
    if not os.access(path if os.path.exists(path) else path.parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"accepts a file that you may write to, not {text!r}")
    return path
