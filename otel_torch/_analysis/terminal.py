"""The report as text for a terminal, and a line that shows progress on long work."""

from __future__ import annotations

import sys
import textwrap
import time
from collections.abc import Iterator

from otel_torch._analysis.model import Finding
from otel_torch._analysis.report import Report
from otel_torch._analysis.tables import Table, headline, tables
from otel_torch._analysis.wording import printable

_WIDTH = 110
_STACK_LINES = 8
_TRACES_SHOWN = 2


def as_text(report: Report, trace_url: str | None = None) -> str:
    # The verdict is never wrapped, so that `head -1` and `grep` get all of it.
    blocks = [[report.verdict], [f"Run {report.run_id}: {headline(report)}."]]
    if report.findings:
        found = (_finding(number, finding, trace_url) for number, finding in enumerate(report.findings, 1))
        blocks.append(["Findings, costliest first", *(line for lines in found for line in lines)])
    blocks += [list(_table(table)) for table in tables(report)]
    if report.notes:
        blocks.append(["Notes", *(line for note in report.notes for line in _wrapped("  - ", note))])
    return "\n\n".join("\n".join(printable(line).rstrip() for line in block) for block in blocks)


def _wrapped(opening: str, text: str) -> list[str]:
    return textwrap.wrap(
        printable(text),
        _WIDTH,
        initial_indent=opening,
        subsequent_indent=" " * len(opening),
        break_long_words=False,
        break_on_hyphens=False,
    )


def _finding(number: int, finding: Finding, trace_url: str | None) -> Iterator[str]:
    yield from _wrapped(f"  {number}. ", f"{finding.kind}: {finding.message}")
    yield from (f"     | {line}" for line in finding.details.get("stack", "").splitlines()[-_STACK_LINES:])
    for trace_id in finding.trace_ids[:_TRACES_SHOWN]:
        yield f"     {trace_url.replace('{trace_id}', trace_id) if trace_url else f'trace {trace_id}'}"


def _table(table: Table) -> Iterator[str]:
    rows = [[printable(cell) for cell in row] for row in (table.headings, *table.rows)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    yield table.title
    for row in rows:
        cells = zip(row, table.alignment, widths, strict=True)
        yield "  " + "  ".join(f"{cell:{side}{width}}" for cell, side, width in cells)
    yield from _wrapped("  ", table.caption)


class Progress:
    """Says nothing about short work. On a terminal it rewrites one line; in a log it adds a few."""

    _FIRST_S, _TERMINAL_S, _LOG_S = 1.0, 0.2, 10.0

    def __init__(self) -> None:
        self._next = time.monotonic() + self._FIRST_S
        self._on_terminal = sys.stderr.isatty()
        self._showing = False

    def __call__(self, doing: str) -> None:
        if (now := time.monotonic()) < self._next:
            return
        self._next = now + (self._TERMINAL_S if self._on_terminal else self._LOG_S)
        self._showing = self._on_terminal
        line = f"otel-torch: {printable(doing)}"
        print(f"\r{line}\x1b[K" if self._on_terminal else f"{line}\n", end="", file=sys.stderr, flush=True)

    def clear(self) -> None:
        if self._showing:
            self._showing = False
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
