"""Sums up RPC by call path, as PyTorch's profiler names it, and the other spans outside any step by name."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from otel_torch._common import names
from otel_torch._common.names import Kind
from otel_torch._report.arrays import group_ids, group_max, group_sum, uncovered_lengths
from otel_torch._report.model import MS
from otel_torch._report.spans import Array, Span, Spans

_LISTED_OUTSIDE_STEPS = (
    Kind.USER,
    Kind.SETUP,
    Kind.PAUSE,
    Kind.RANK,
    Kind.MODULE,
    Kind.PHASE,
    Kind.GENERATION,
)
_IN_A_NAME = (
    names.PASS,
    names.RPC_PATH,
    names.RPC_METHOD,
    names.RPC_MODE,
    names.RPC_CALLER,
    names.RPC_CALLEE,
)


@dataclass
class CallTimes:
    name: str
    node_id: int | None
    calls: int = 0
    self_ms: float = 0
    total_ms: float = 0
    mean_ms: float = 0


def call_times(spans: Spans) -> tuple[list[CallTimes], list[CallTimes]]:
    remote = np.zeros(len(spans.trace.values), bool)
    remote[spans.trace.codes[np.append(spans.rows_of(Kind.RPC), spans.rows_with(names.RPC_PATH))]] = True
    rows = np.flatnonzero(~spans.has_step | remote[spans.trace.codes])
    is_server = np.asarray(spans.table["is_server"].take(rows)).astype(bool)
    node = np.asarray(spans.table["node_id"].take(rows).fill_null(-1))
    busy = spans.integers(names.BUSY_NS, rows, 0)
    time = np.where(busy > 0, busy, spans.end[rows] - spans.start[rows])
    own = np.maximum(time - _in_children(spans, rows, is_server), 0)

    attributes = (spans.attribute(key, rows).codes for key in _IN_A_NAME)
    alike = group_ids(
        spans.name.codes[rows], spans.kind.codes[rows], spans.has_step[rows], is_server, node, *attributes
    )
    sums = (group_sum(alike, each) for each in (np.maximum(spans.integers(names.CALLS, rows), 1), own, time))
    examples = group_max(alike, np.arange(len(rows)))
    rpc: dict[tuple[str, int | None], CallTimes] = {}
    outside: dict[tuple[str, int | None], CallTimes] = {}
    for place, span, calls, self_time, total in zip(examples, spans.get(rows[examples]), *sums, strict=True):
        if name := _call_path(span, is_server[place]):
            table, key = rpc, (name, int(node[place]) if node[place] >= 0 else None)
        elif span.step is None and span.kind in _LISTED_OUTSIDE_STEPS:
            table, key = outside, (span.text(names.PASS) or span.name, None)
        else:
            continue
        row = table.setdefault(key, CallTimes(*key))
        row.calls, row.self_ms, row.total_ms = (
            row.calls + int(calls),
            row.self_ms + self_time / MS,
            row.total_ms + total / MS,
        )
        row.mean_ms = row.total_ms / row.calls
    return (
        sorted(rpc.values(), key=lambda row: (row.name, row.node_id or 0)),
        sorted(outside.values(), key=lambda row: (-row.total_ms, row.name)),
    )


def _in_children(spans: Spans, rows: Array, is_server: Array) -> Array:
    """For each span, the time that its children cover."""
    start, length = spans.start[rows], spans.end[rows] - spans.start[rows]
    ids = group_ids(
        np.tile(spans.trace.codes[rows], 2), np.append(spans.span_id[rows], spans.parent_id[rows])
    )
    parent = group_max(ids[: len(rows)], np.arange(len(rows)), len(ids), -1)[ids[len(rows) :]]
    local = np.flatnonzero((parent >= 0) & (spans.rank[rows] == spans.rank[rows[parent]]))
    # Parents are laid end to end, so that one pass merges the children of them all.
    base, above = np.cumsum(length, dtype=float) - length, parent[local]
    edges = (
        base[above] + np.clip(t - start[above], 0, length[above])
        for t in (start[local], (start + length)[local])
    )
    covered = group_sum(above, uncovered_lengths(*edges), len(rows))
    # By its length alone, since another machine's clock timed it.
    served = np.flatnonzero((parent >= 0) & is_server & spans.kind.take(rows).among(Kind.RPC))
    covered[parent[served]] = length[served]
    return covered


def _call_path(span: Span, is_server: bool) -> str:
    path, name = span.text(names.RPC_PATH), span.text(names.PASS) or span.name
    if span.kind == Kind.RPC:
        if is_server and path:
            return path
        method = span.text(names.RPC_METHOD) or name
        ends = f"{span.text(names.RPC_CALLER)} -> {span.text(names.RPC_CALLEE)}"
        name = f"{span.text(names.RPC_MODE) or 'rpc'}#{method}({ends})"
    elif not path:
        return ""
    return f"{path}#remote_op: {name}" if path else name
