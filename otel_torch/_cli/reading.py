"""What the commands that read traces share: their options, and how they tell of problems."""

from __future__ import annotations

import argparse
import contextlib
import math
import re
import sys

from otel_torch._cli.progress import Progress
from otel_torch._config import parsers
from otel_torch._report.readers.errors import COPY_AGAIN, SourceError
from otel_torch._report.readers.source import Reading, Request, parse_steps, read
from otel_torch._report.render.wording import counted, printable

LEFT_OUT = f"what could not be read is left out; {COPY_AGAIN}"

_MOST_PROBLEMS_SHOWN = 20


def add_backend_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--since",
        metavar="AGE",
        type=_age,
        default="7d",
        help="how far back to search a backend (default: 7d)",
    )
    add("--headers", metavar="NAME=VALUE", action="append", default=[], help="headers to send to a backend")


def request_for(
    arguments: argparse.Namespace, source: str, run_id: str | None, steps: range | None = None
) -> Request:
    try:
        headers = parsers.headers(",".join(arguments.headers))
    except ValueError:
        raise SourceError("--headers", "accepts name=value,name=value") from None
    return Request(source, run_id, steps, arguments.since, headers)


def read_and_tell(request: Request, progress: Progress) -> Reading:
    """Damage is told on stderr. Raises `SourceError` if nothing can be read."""
    problems: list[SourceError] = []
    try:
        return read(request, progress, problems.append)
    finally:
        progress.clear()
        for problem in problems[:_MOST_PROBLEMS_SHOWN]:
            say(str(problem))
        if len(problems) > _MOST_PROBLEMS_SHOWN:
            say(f"and {counted(len(problems) - _MOST_PROBLEMS_SHOWN, 'more problem')}")
        if problems:
            say(LEFT_OUT)


def say(message: str) -> None:
    print(f"otel-torch: {printable(message)}", file=sys.stderr)


def step_range(text: str) -> range:
    try:
        return parse_steps(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def trace_url(text: str) -> str:
    if not re.match(r"https?://\S+$", text, re.IGNORECASE):
        raise argparse.ArgumentTypeError("accepts an http(s) URL")
    return text if "{trace_id}" in text else f"{text.rstrip('/')}/trace/{{trace_id}}"


def _age(text: str) -> float:
    # The unit is required, because `--since 7` more likely means days than seconds.
    with contextlib.suppress(ValueError):
        if text.strip().endswith(tuple("smhd")) and math.isfinite(seconds := parsers.seconds(text)):
            return seconds
    raise argparse.ArgumentTypeError(f"accepts an age such as 90m, 12h or 30d, not {text!r}")
