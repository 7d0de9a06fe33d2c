"""Finds ranks whose epoch ended while another rank's went on."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from otel_torch._common import names
from otel_torch._common.names import LoaderEnd
from otel_torch._report.spans import Span


class ShortEpoch(NamedTuple):
    ranks: list[int]
    batches: int
    is_exhausted: bool  # false if the loop let go of its loader, as by `break`
    other_rank: int
    other_batches: int
    # The other rank has not just now gone further, but did in its previous epoch.
    in_earlier_epoch: bool


def find_short_epoch(suspects: Iterable[Span | None], other: Span | None) -> ShortEpoch | None:
    """Each span is a rank's stall, or its process."""
    if other is None:
        return None
    theirs, their_previous = _batches(other)
    ended = [(span, *_batches(span)) for span in suspects if span and span.text(names.STALL_LOADER_END)]
    now = [span for span, batches, _ in ended if batches < theirs]
    # With no barrier between them, epochs of different lengths drift apart until the last one ends.
    before = [span for span, batches, previous in ended if batches == previous < their_previous]
    if not (short := now or before):
        return None
    return ShortEpoch(
        sorted(span.rank for span in short),
        _batches(short[0])[0],
        short[0].text(names.STALL_LOADER_END) == LoaderEnd.EXHAUSTED,
        other.rank,
        theirs if now else their_previous,
        not now,
    )


def _batches(span: Span) -> tuple[int, int]:
    return span.number(names.STALL_LOADER_BATCHES) or 0, span.number(names.STALL_LOADER_PREVIOUS) or 0
