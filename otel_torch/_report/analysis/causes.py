"""Looks closer at a slow rank, for what its user should check first."""

from __future__ import annotations

import math
from collections import Counter
from typing import Any

import numpy as np

from otel_torch._common import names
from otel_torch._common.names import Kind
from otel_torch._report.arrays import group_sum, is_covered, median
from otel_torch._report.model import OTHER, WORK, Run
from otel_torch._report.spans import Array, as_list

_MOST_EXAMPLES = 25
_INNER_KINDS = (Kind.MODULE, Kind.USER, Kind.OP)
_LARGER = 1.15


def likely_causes(run: Run, phase: str, examples: Array, delay: float) -> dict[str, Any]:
    """Fields for a finding's details. `examples` are rank steps with the delay, the most telling first."""
    part, details = run.rank_steps, dict[str, Any]()
    pairs = [
        (row, peer) for row in examples[:_MOST_EXAMPLES] if (peer := _middling_peer(run, row)) is not None
    ]
    if pairs:
        slow, peers = (part.span[list(rows)] for rows in zip(*pairs, strict=True))
        excess = _self_times(run, slow, phase)
        excess.subtract(_self_times(run, peers, phase))
        if max(excess.values(), default=0) > delay * len(pairs) / 2 > 0:
            details["inside"] = excess.most_common(1)[0][0]
        sizes, usual = batch_sizes(run, slow), batch_sizes(run, peers)
        if (ratio := median(sizes[usual > 0] / usual[usual > 0])) >= _LARGER and phase != OTHER:
            details["batch_ratio"] = ratio
    machines = np.unique(run.spans.machine.codes[part.span[examples]])
    if (
        len(machines)
        == 1
        < len(set(run.attempts[run.steps.attempt[part.step[examples[0]]]].machines.values()))
    ):
        details["machine"] = run.spans.machine.values[machines[0]]
    return details


def batch_sizes(run: Run, tops: Array) -> Array:
    """The elements in the first tensor of each rank span's batch; 0 if unknown."""

    def size(value: Any) -> float:
        shape = as_list(value)
        is_sound = 0 < len(shape) <= 8 and all(
            type(length) is int and 0 <= length < 2**32 for length in shape
        )
        return float(math.prod(shape)) if is_sound else 0.0

    return run.spans.attribute(names.BATCH_SHAPE, tops).map(size, 0.0)


def _middling_peer(run: Run, row: int) -> int | None:
    part = run.rank_steps
    peers = run.rows_of_step(part.step[row])
    peers = peers[(part.stage[peers] == part.stage[row]) & (peers != row)]
    order = np.argsort(part.times[peers][:, run.columns(WORK)].sum(axis=1), kind="stable")
    return int(peers[order[(len(peers) - 1) // 2]]) if len(peers) else None


def _self_times(run: Run, tops: Array, phase: str) -> Counter[str]:
    """By name, the time that spans inside the phase spend outside their children."""
    spans, times = run.spans, Counter[str]()
    for rows in spans.in_traces_of(tops):
        kind, start, length = spans.kind.take(rows), spans.start[rows], spans.end[rows] - spans.start[rows]
        phases = rows[kind.among(Kind.PHASE) & spans.name.take(rows).among(phase)]
        inner = np.flatnonzero(
            kind.among(*_INNER_KINDS) & is_covered(spans.start[phases], spans.end[phases], start)
        )
        parents, parent = np.unique(spans.parent_id[rows], return_inverse=True)
        in_children = dict(zip(parents.tolist(), group_sum(parent, length).tolist(), strict=True))
        for place in inner.tolist():
            own = length[place] - in_children.get(int(spans.span_id[rows[place]]), 0)
            times[spans.name.at(rows[place])] += own
    return times
