"""`otel-torch report`: says which rank is slow or stuck, and why."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import gc
import json
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from otel_torch import _values
from otel_torch._analysis.assembly import assemble
from otel_torch._analysis.backends import load_backend
from otel_torch._analysis.files import CutShort, SourceError
from otel_torch._analysis.loading import NO_STEPS, Loaded, load_files
from otel_torch._analysis.page import write_page
from otel_torch._analysis.perfetto import write_perfetto
from otel_torch._analysis.report import report_on
from otel_torch._analysis.terminal import Progress, as_text
from otel_torch._analysis.wording import counted, printable
from otel_torch._cli.output import show

_ANY_STEP = 2**63
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_MOST_PROBLEMS_SHOWN = 20
_MANY_OBJECTS = 500_000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="SOURCE", help="a directory, a file, or the URL of Jaeger or Tempo")
    add("--run", dest="run_id", metavar="ID", help="the run to report on (default: the newest)")
    add("--steps", metavar="A:B", type=_steps, help="only steps from A up to but not including B")
    add("--json", action="store_true", help="print the report as one JSON object")
    add("--html", metavar="FILE", type=_output, help="also write a page that works offline")
    add("--perfetto", metavar="FILE", type=_output, help="also write the spans for ui.perfetto.dev")
    add("--trace-url", metavar="URL", type=_trace_url, help="for links: Jaeger's URL, or any with {trace_id}")
    add(
        "--since",
        metavar="AGE",
        type=_age,
        default="7d",
        help="how far back to search a backend (default: 7d)",
    )
    add("--headers", metavar="NAME=VALUE", action="append", default=[], help="headers to send to a backend")


def run(arguments: argparse.Namespace) -> int:
    progress = Progress()
    try:
        with _no_cycle_collection():
            output = _report(arguments, progress)
    except SourceError as error:
        progress.clear()
        _say(str(error))
        return 1
    show(output)
    return 0


def _report(arguments: argparse.Namespace, progress: Progress) -> str:
    loaded = _load(arguments, progress)
    progress.clear()
    _tell_problems(loaded)
    source = _values.without_credentials(arguments.source) if _is_url(arguments.source) else arguments.source
    run_id = loaded.choose_run(source)
    progress("comparing ranks")
    job = assemble(loaded.store, run_id)
    if not job.attempts:
        raise SourceError(source, NO_STEPS)
    report = report_on(job, loaded.notes)
    trace_url = arguments.trace_url or loaded.trace_url
    if arguments.html:
        with _writing(arguments.html, progress):
            write_page(arguments.html, job, report, trace_url, progress)
    if arguments.perfetto:
        with _writing(arguments.perfetto, progress):
            write_perfetto(arguments.perfetto, job, progress)
    progress.clear()
    return json.dumps(dataclasses.asdict(report), indent=2) if arguments.json else as_text(report, trace_url)


def _is_url(source: str) -> bool:
    return bool(re.match(r"https?://|[\w.-]+:\d+(/|$)", source, re.IGNORECASE)) and not os.path.exists(source)


def _load(arguments: argparse.Namespace, progress: Progress) -> Loaded:
    source = arguments.source
    if not _is_url(source):
        return load_files(Path(source).expanduser(), arguments.run_id, arguments.steps, progress)
    try:
        headers = _values.headers(",".join(arguments.headers))
    except ValueError:
        raise SourceError("--headers", "accepts name=value,name=value") from None
    try:
        _values.endpoint(source)
    except ValueError:
        raise SourceError(_values.without_credentials(source), "not a valid URL") from None
    url = source if "://" in source else f"http://{source}"
    return load_backend(url, arguments.run_id, arguments.steps, progress, headers, arguments.since)


def _tell_problems(loaded: Loaded) -> None:
    """What is damaged is named and left out; the rest of a long run is still worth a report."""
    problems = [p for p in loaded.problems if not (isinstance(p, CutShort) and loaded.store.pieces)]
    for problem in problems[:_MOST_PROBLEMS_SHOWN]:
        _say(str(problem))
    if len(problems) > _MOST_PROBLEMS_SHOWN:
        _say(f"and {counted(len(problems) - _MOST_PROBLEMS_SHOWN, 'more problem')}")
    if problems:
        count = counted(len(problems), "place")
        loaded.notes.append(f"Input that could not be read was left out in {count}, first {problems[0]}")


@contextlib.contextmanager
def _writing(path: Path, progress: Progress) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SourceError(path, f"cannot be written: {error.strerror or error}") from None
    progress.clear()
    _say(f"wrote {path}")


@contextlib.contextmanager
def _no_cycle_collection() -> Iterator[None]:
    """Millions of objects that all stay alive would be searched for garbage again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if gc.get_count()[0] > _MANY_OBJECTS:
            gc.freeze()  # Taking them apart would add seconds, just before the process ends.
        if was_enabled:
            gc.enable()


def _say(message: str) -> None:
    print(f"otel-torch: {printable(message)}", file=sys.stderr)


def _steps(text: str) -> range:
    if match := re.fullmatch(r"(-?\d{1,18})?:(-?\d{1,18})?|(\d{1,18})", text.strip()):
        first, stop, only = match.groups()
        steps = (
            range(int(only), int(only) + 1) if only else range(int(first or 0), int(stop or _ANY_STEP - 1))
        )
        if steps:
            return steps
    raise argparse.ArgumentTypeError(f"accepts A:B with A below B, A:, :B or one step, not {text!r}")


def _age(text: str) -> float:
    if not (match := re.fullmatch(r"(\d{1,9}(?:\.\d+)?)\s*([smhd])", text.strip())):
        raise argparse.ArgumentTypeError(f"accepts an age such as 90m, 12h or 30d, not {text!r}")
    return float(match[1]) * _SECONDS[match[2]]


def _output(text: str) -> Path:
    """Checked at once, since reading the traces may take minutes."""
    path = Path(text).expanduser()
    if os.path.isdir(path) or not os.path.isdir(path.parent):
        raise argparse.ArgumentTypeError(f"accepts a file in a directory that exists, not {text!r}")
    return path


def _trace_url(text: str) -> str:
    if not re.match(r"https?://\S+$", text, re.IGNORECASE):
        raise argparse.ArgumentTypeError("accepts an http(s) URL")
    return text if "{trace_id}" in text else f"{text.rstrip('/')}/trace/{{trace_id}}"
