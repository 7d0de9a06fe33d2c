"""Looks closer at a slow rank, for what its user should check first."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from typing import Any

from otel_torch import _names
from otel_torch._analysis.evidence import Delay
from otel_torch._analysis.model import OTHER, Share
from otel_torch._analysis.numbers import median
from otel_torch._analysis.spans import Span
from otel_torch._names import Kind

_MOST_EXAMPLES = 25
_INNER_KINDS = (Kind.MODULE, Kind.USER, Kind.OP)
_LARGER = 1.15


def hints(phase: str, delays: list[Delay]) -> tuple[str, dict[str, Any]]:
    """Sentences to add to a straggler's message, and the same as fields."""
    sentences, details = "", dict[str, Any]()
    pairs = list(_with_peers(delays[:_MOST_EXAMPLES]))
    if pairs and (inner := _inner_span(phase, pairs, median(delay.size for delay in delays))):
        sentences += f" Most of it is inside {inner}."
        details["inside"] = inner
    ratio = median(batch_size(slow) / batch_size(peer) for slow, peer in pairs if batch_size(peer))
    if ratio >= _LARGER and phase != OTHER:
        sentences += f" The slow batches are {ratio:.1f} times as large as the others'."
        details["batch_ratio"] = ratio
    machines = {delay.step.attempt.machines[delay.rank] for delay in delays}
    if len(machines) == 1 and len(set(delays[0].step.attempt.machines.values())) > 1:
        details["machine"] = machines.pop()
        sentences += f" The machine is {details['machine']}."
    return sentences, details


def batch_size(share: Share) -> int:
    """The elements in the batch's first tensor; 0 if unknown."""
    shape = share.span.items(_names.BATCH_SHAPE)
    return (
        math.prod(shape)
        if 0 < len(shape) <= 8 and all(type(n) is int and 0 <= n < 2**32 for n in shape)
        else 0
    )


def _with_peers(delays: list[Delay]) -> Iterator[tuple[Share, Share]]:
    """Each slow share, with a middling one of the same step and stage."""
    for _, step, rank in delays:
        slow = step.shares[rank]
        peers = [share for share in step.shares.values() if share.stage == slow.stage and share is not slow]
        if peers:
            peers.sort(key=lambda share: sum(share.work.values()))
            yield slow, peers[(len(peers) - 1) // 2]


def _inner_span(phase: str, pairs: list[tuple[Share, Share]], delay: float) -> str | None:
    excess: Counter[str] = Counter()
    for slow, peer in pairs:
        excess.update(_self_times(slow, phase))
        excess.subtract(_self_times(peer, phase))
    return next((name for name, time in excess.most_common(1) if time > delay * len(pairs) / 2), None)


def _self_times(share: Share, phase: str) -> Counter[str]:
    spans = share.piece.spans
    phases = [span for span in spans.values() if span.kind == Kind.PHASE and span.name == phase]

    def is_inner(span: Span) -> bool:
        return span.kind in _INNER_KINDS and any(p.start <= span.start < p.end for p in phases)

    times: Counter[str] = Counter()
    for span in spans.values():
        if is_inner(span):
            times[span.name] += span.end - span.start
        if (parent := spans.get(span.parent_id)) and is_inner(parent):
            times[parent.name] -= span.end - span.start
    return times
