"""Small statistics that a few wild values do not move."""

from __future__ import annotations

from collections.abc import Iterable

Interval = tuple[int, int]


def quantile(values: Iterable[float], share: float) -> float:
    """Always one of the values, the lower where two would do. 0 if there are none."""
    ordered = sorted(values)
    return ordered[int((len(ordered) - 1) * share)] if ordered else 0


def median(values: Iterable[float]) -> float:
    return quantile(values, 0.5)


def union(intervals: Iterable[Interval]) -> list[Interval]:
    merged: list[Interval] = []
    for start, end in sorted(intervals):
        if merged and start <= merged[-1][1]:
            if end > merged[-1][1]:
                merged[-1] = (merged[-1][0], end)
        elif end > start:
            merged.append((start, end))
    return merged


def covered(intervals: Iterable[Interval]) -> int:
    return sum([end - start for start, end in union(intervals)])
