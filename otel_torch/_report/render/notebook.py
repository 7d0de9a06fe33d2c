"""The report as HTML for a notebook's cell: no script, and users' text escaped."""

from __future__ import annotations

from html import escape

from otel_torch._report.render.crashes import first_line
from otel_torch._report.render.tables import Json, Table, headline, tables, wall_time_line


def as_html(report: Json) -> str:
    findings = "".join(
        f"<li><b>{each['kind']}</b>: {escape(each['message'])}</li>" for each in report["findings"]
    )
    notes = "".join(f"<li>{escape(note)}</li>" for note in report["notes"])
    run = escape(f"Run {report['run_id']}: {headline(report)}. {wall_time_line(report)}")
    body = f"<p><b>{escape(first_line(report))}</b></p><p>{run}</p><ol>{findings}</ol>"
    body += "".join(map(_table, tables(report)))
    # The classes keep MathJax from reading a name with dollar signs as a formula.
    return f'<div class="tex2jax_ignore mathjax_ignore">{body}<ul>{notes}</ul></div>'


def _table(table: Table) -> str:
    def line(tag: str, cells: list[str]) -> str:
        sides = ("left" if side == "<" else "right" for side in table.alignment)
        pairs = zip(cells, sides, strict=True)
        return f"<tr>{''.join(f'<{tag} align={side}>{escape(cell)}</{tag}>' for cell, side in pairs)}</tr>"

    rows = line("th", table.headings) + "".join(line("td", row) for row in table.rows)
    title, caption = escape(table.title), escape(table.caption)
    return f"<p><b>{title}</b></p><table>{rows}</table><p><small>{caption}</small></p>"
