"""One step's tree of spans as a table, with ranks side by side."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from otel_torch._common import names
from otel_torch._common.names import Kind
from otel_torch._report.model import MS, OTHER_COLUMN, Run
from otel_torch._report.render.tables import Json, Table, notable_ranks, number
from otel_torch._report.render.wording import NO_SPAN
from otel_torch._report.spans import Span

_MOST_RANKS = 8
_MOST_ROWS = 200
_DEEPEST = 12


@dataclass
class _Node:
    """The spans of one name under one parent."""

    times: dict[int, float] = field(default_factory=lambda: defaultdict(float))  # by rank
    calls: dict[int, int] = field(default_factory=lambda: defaultdict(int))
    failed: set[int] = field(default_factory=set)
    children: dict[str, _Node] = field(default_factory=dict)  # in order of first appearance


def step_tree(run: Run, report: Json, step: int) -> Table:
    part, rows = run.rank_steps, run.rows_of_step(step)
    notable = notable_ranks(report, _MOST_RANKS)
    shown = [row for row in rows.tolist() if part.rank[row] in notable] or rows[:_MOST_RANKS].tolist()
    ranks, root = part.rank[shown].tolist(), _Node()
    for top, members in zip(part.span[shown], run.spans.in_traces_of(part.span[shown]), strict=True):
        spans = sorted(run.spans.get(members), key=lambda span: (span.start, -span.end))
        (own,) = (span for span in spans if span.row == top)
        inner = [span for span in spans if span.kind not in (Kind.RANK, Kind.STEP)]
        known, children = {span.span_id for span in inner}, defaultdict(list)
        for span in inner:
            # A parent may be another library's span, or may never have arrived.
            children[span.parent_id if span.parent_id in known else own.span_id].append(span)
        _add(root, own, children, 0)
    unspanned = dict(zip(ranks, part.times[shown, OTHER_COLUMN].tolist(), strict=True))
    root.children[f"({NO_SPAN})"] = _Node(unspanned, dict.fromkeys(ranks, 1))

    lines = [[label, *(_cell(node, rank) for rank in ranks)] for label, node in _walk(root, "step", "")]
    caption = "A span's time includes its children's; a collective may outlast its parent. (4x) sums 4 calls."
    if len(lines) > _MOST_ROWS:
        caption += f" {len(lines) - _MOST_ROWS:,} more rows are in --html."
    if len(shown) < len(rows):
        caption += f" {len(rows) - len(shown):,} more ranks are in --html."
    headings = ["span", *(f"rank {rank}" for rank in ranks)]
    return Table(
        f"Step {run.steps.number[step]} (ms)", headings, "<" + ">" * len(ranks), lines[:_MOST_ROWS], caption
    )


def _add(node: _Node, span: Span, children: dict[int, list[Span]], depth: int) -> None:
    node.times[span.rank] += span.number(names.BUSY_NS) or span.end - span.start
    node.calls[span.rank] += span.number(names.CALLS) or 1
    node.failed |= {span.rank} if span.error is not None else set()
    for child in children.pop(span.span_id, []) if depth < _DEEPEST else ():
        _add(node.children.setdefault(child.name, _Node()), child, children, depth + 1)


def _walk(node: _Node, label: str, indent: str) -> Iterator[tuple[str, _Node]]:
    yield label, node
    for place, (name, child) in enumerate(node.children.items(), 1):
        branch, below = ("└─ ", "   ") if place == len(node.children) else ("├─ ", "│  ")
        yield from _walk(child, indent + branch + name, indent + below)


def _cell(node: _Node, rank: int) -> str:
    if rank not in node.times:
        return "-"
    calls = f"({node.calls[rank]}x) " if node.calls[rank] > 1 else ""
    return f"{'failed ' * (rank in node.failed)}{calls}{number(node.times[rank] / MS)}"
