"""The report as text for a terminal."""

from __future__ import annotations

import io
import textwrap
from collections.abc import Iterable, Iterator

import rich.console
import rich.table
from rich.text import Text

from otel_torch._report.render.crashes import first_line
from otel_torch._report.render.hangs import evidence
from otel_torch._report.render.tables import Json, Table, headline, tables, wall_time_line
from otel_torch._report.render.wording import printable

_WIDTH = 110
# Tables are never wrapped.
_WIDEST_TABLE = 10_000
_STACK_LINES = 8
_TRACES_SHOWN = 2


def as_text(report: Json, trace_url: str | None = None, first_tables: Iterable[Table] = ()) -> str:
    # The verdict is never wrapped, so that `head -1` and `grep` get all of it.
    blocks = [
        [first_line(report)],
        [f"Run {report['run_id']}: {headline(report)}.", *wrapped("  ", wall_time_line(report))],
    ]
    if report["findings"]:
        found = (_finding(number, finding, trace_url) for number, finding in enumerate(report["findings"], 1))
        blocks.append(["Findings, costliest first", *(line for lines in found for line in lines)])
    blocks += [table_lines(table) for table in (*first_tables, *tables(report))]
    if report["notes"]:
        blocks.append(["Notes", *(line for note in report["notes"] for line in wrapped("  - ", note))])
    return joined_blocks(blocks)


def joined_blocks(blocks: list[list[str]]) -> str:
    return "\n\n".join("\n".join(printable(line).rstrip() for line in block) for block in blocks)


def wrapped(opening: str, text: str) -> list[str]:
    return textwrap.wrap(
        printable(text),
        _WIDTH,
        initial_indent=opening,
        subsequent_indent=" " * len(opening),
        break_long_words=False,
        break_on_hyphens=False,
    )


def _finding(number: int, finding: Json, trace_url: str | None) -> Iterator[str]:
    yield from wrapped(f"  {number}. ", f"{finding['kind']}: {finding['message']}")
    yield from (f"     {line}" for line in evidence(finding["details"], _STACK_LINES))
    for trace_id in finding["trace_ids"][:_TRACES_SHOWN]:
        yield f"     {trace_url.replace('{trace_id}', trace_id) if trace_url else f'trace {trace_id}'}"


def table_lines(table: Table) -> list[str]:
    """Cells go in as `Text`, so that a name is never read as rich's markup."""
    grid = rich.table.Table(box=None, padding=(0, 0, 0, 2))
    for heading, side in zip(table.headings, table.alignment, strict=True):
        grid.add_column(Text(printable(heading)), justify="left" if side == "<" else "right", no_wrap=True)
    for row in table.rows:
        grid.add_row(*(Text(printable(cell)) for cell in row))
    text = io.StringIO()
    rich.console.Console(file=text, width=_WIDEST_TABLE, color_system=None, force_jupyter=False).print(grid)
    return [table.title, *text.getvalue().splitlines(), *wrapped("  ", table.caption)]
