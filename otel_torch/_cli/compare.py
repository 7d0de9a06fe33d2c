"""`otel-torch compare`: says whether run B is slower or faster than run A, and where."""

from __future__ import annotations

import argparse
import contextlib
import json
import math

from otel_torch._cli.output import show
from otel_torch._cli.progress import Progress
from otel_torch._cli.reading import add_backend_arguments, read_and_tell, request_for, say, step_range
from otel_torch._report.analysis import state
from otel_torch._report.analysis.comparison import compare
from otel_torch._report.analysis.intervals import LEAST_STEPS
from otel_torch._report.analysis.report import Report, analyse
from otel_torch._report.readers.errors import SourceError
from otel_torch._report.render.comparison import comparison_as_json, comparison_as_text
from otel_torch._report.render.wording import counted


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("a", metavar="A", help="the baseline: anything that `report` reads")
    add("b", metavar="B", help="the run to judge")
    add("--json", action="store_true", help="print the comparison as one JSON object")
    add(
        "--fail-above",
        metavar="PERCENT",
        type=_share,
        help="exit with 3 if B is surely slower by more than this, or has failed or is stuck",
    )
    for side in "ab":
        add(f"--run-{side}", metavar="ID", help=f"the run to take from {side.upper()} (default: the newest)")
    add("--steps", metavar="FROM:TO", type=step_range, help="only these steps of each run, as for `report`")
    add_backend_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    progress = Progress()
    try:
        a = _analysed(arguments, arguments.a, arguments.run_a, progress)
        b = _analysed(arguments, arguments.b, arguments.run_b, progress)
    except SourceError as error:
        say(str(error))
        return 1
    if arguments.a == arguments.b and a.run.id == b.run.id:
        say(f"A and B are the same run, {a.run.id!r}; choose others with --run-a and --run-b")
    comparison = compare(a, b)
    fields = comparison_as_json(comparison)
    show(json.dumps(fields, indent=2) if arguments.json else comparison_as_text(fields))
    if arguments.fail_above is None:
        return 0
    has_stopped = b.state in (state.FAILED, state.STUCK)
    return 3 if has_stopped or comparison.slowdown.low > arguments.fail_above else 0


def _analysed(arguments: argparse.Namespace, source: str, run_id: str | None, progress: Progress) -> Report:
    """A run with too few steps is an error, so that a job which died at once cannot pass a check."""
    request = request_for(arguments, source, run_id, arguments.steps)
    reading = read_and_tell(request, progress)
    progress(f"comparing ranks, {len(reading.table):,} spans so far")
    report = analyse(reading.table, arguments.steps, reading.notes)
    progress.clear()
    if (steps := len(report.run.steps.measured())) < LEAST_STEPS:
        cause = f"the run has {counted(steps, 'step')} after warm-up, and a comparison needs {LEAST_STEPS}"
        raise SourceError(request.shown, f"{cause}; run it for longer, or widen --steps")
    return report


def _share(text: str) -> float:
    with contextlib.suppress(ValueError):
        if math.isfinite(percent := float(text.strip().removesuffix("%"))) and percent >= 0:
            return percent / 100
    raise argparse.ArgumentTypeError(f"accepts a percentage from 0, such as 5, not {text!r}")
