"""Operations on groups and intervals that numpy lacks. Group ids count from 0."""

from __future__ import annotations

from typing import Any

import numpy as np

from otel_torch._report.spans import Array


def group_ids(*keys: Array) -> Array:
    """Numbers the distinct combinations of the keys, in their sorted order."""
    combined, size = np.zeros(len(keys[0]), np.int64), 1
    for key in keys if len(combined) else ():
        low = key.min()
        width = int(key.max()) - int(low) + 1
        if size * width >= 2**62:
            distinct, combined = np.unique(combined, return_inverse=True)
            values, key = np.unique(key, return_inverse=True)
            size, low, width = len(distinct), 0, len(values)
        combined *= width
        combined += (key if key.dtype == bool else key - low).astype(np.int64) if width > 1 else 0
        size *= width
    if size > 4 * len(combined):
        return np.unique(combined, return_inverse=True)[1]
    return np.asarray((np.cumsum(np.bincount(combined) > 0) - 1)[combined])


def _size(groups: Array, size: int | None) -> int:
    return int(groups.max(initial=-1)) + 1 if size is None else int(size)


def group_sum(groups: Array, values: Array, size: int | None = None) -> Array:
    return np.bincount(groups, values, _size(groups, size)).astype(float, copy=False)


def group_max(groups: Array, values: Array, size: int | None = None, empty: Any = 0) -> Array:
    return _reduced(np.maximum, groups, values, size, empty)


def group_min(groups: Array, values: Array, size: int | None = None, empty: Any = 0) -> Array:
    return _reduced(np.minimum, groups, values, size, empty)


def _reduced(operation: np.ufunc, groups: Array, values: Array, size: int | None, empty: Any) -> Array:
    result = np.full(_size(groups, size), empty, values.dtype)
    result[groups] = values
    operation.at(result, groups, values)
    return result


def group_quantile(groups: Array, values: Array, share: float) -> Array:
    """As `quantile`, for each group. No group may be empty."""
    counts = np.bincount(groups)
    places = np.cumsum(counts) - counts + ((counts - 1) * share).astype(int)
    return np.asarray(values[np.lexsort((values, groups))[places]])


def places_in_group(groups: Array) -> Array:
    """For each item, how many before it are of its group."""
    order, counts = np.argsort(groups, kind="stable"), np.bincount(groups)
    places = np.empty(len(groups), int)
    places[order] = np.arange(len(groups)) - np.repeat(np.cumsum(counts) - counts, counts)
    return places


def expand(starts: Array, stops: Array) -> tuple[Array, Array]:
    """The members of many ranges: for each, which range it is of, and its value."""
    counts = stops - starts
    owner = np.repeat(np.arange(len(counts)), counts)
    return owner, np.arange(len(owner)) + (starts - np.cumsum(counts) + counts)[owner]


def latest_before(groups: Array, times: Array, query_groups: Array, query_times: Array) -> Array:
    """For each query, the index of its group's latest item that is not later than it; -1 for none."""
    if not len(groups) or not len(query_groups):
        return np.full(len(query_groups), -1)
    order = np.lexsort((np.append(times, query_times), np.append(groups, query_groups)))
    is_item = order < len(groups)
    latest = order[np.maximum.accumulate(np.where(is_item, np.arange(len(order)), 0))][~is_item]
    found = np.empty(len(query_groups), int)
    found[order[~is_item] - len(groups)] = np.where(latest < len(groups), latest, -1)
    return np.where(groups[found] == query_groups, found, -1)


def quantile(values: Array, share: float, weights: Array | None = None) -> float:
    """Always one of the values, the lower where two would do, so that wild ones do not move it.

    NaN is left out. 0 if there are no values.
    """
    known = ~np.isnan(values)
    if not known.any():
        return 0.0
    if weights is None:
        return float(np.quantile(values[known], share, method="lower"))
    order = np.argsort(values[known])
    reached = np.cumsum(weights[known][order])
    return float(values[known][order[np.searchsorted(reached, share * reached[-1])]])


def median(values: Array, weights: Array | None = None) -> float:
    return quantile(values, 0.5, weights)


def row_quantiles(matrix: Array, share: float) -> Array:
    """As `quantile`, for each row. NaN for a row without values."""
    if not matrix.shape[1]:
        return np.full(len(matrix), np.nan)
    places = (np.maximum((~np.isnan(matrix)).sum(axis=1) - 1, 0) * share).astype(int)
    return np.asarray(np.sort(matrix, axis=1)[np.arange(len(matrix)), places])


def ratio(numerator: Array, denominator: Array, otherwise: float = 0.0) -> Array:
    """`otherwise` where the denominator is not positive."""
    return np.where(denominator > 0, numerator / np.where(denominator > 0, denominator, 1), otherwise)


def innermost(starts: Array, ends: Array, times: Array) -> Array:
    """For each time, the index of the interval that began last among those open; -1 for none.

    Of two that begin together the shorter counts as later, and of two equal ones the second.
    """
    order = np.lexsort((-ends, starts))
    # Place 0 is an interval that is always open.
    sorted_ends = np.append(np.inf, ends[order])
    # For each interval, the latest one before it that outlasts it.
    around = np.maximum(np.arange(len(sorted_ends)) - 1, 0)
    around[1:][sorted_ends[1:] >= np.maximum.accumulate(sorted_ends[1:])] = 0
    moving = np.flatnonzero(around)
    while len(moving := moving[sorted_ends[around[moving]] <= sorted_ends[moving]]):
        around[moving] = around[around[moving]]
    found = np.searchsorted(starts[order], times, "right")
    moving = np.arange(len(times))
    while len(moving := moving[sorted_ends[found[moving]] <= times[moving]]):
        found[moving] = around[found[moving]]
    return np.asarray(np.append(-1, order)[found])


def is_covered(starts: Array, ends: Array, times: Array) -> Array:
    """For each time, whether an interval is open."""
    begun, ended = (np.searchsorted(np.sort(edges), times, "right") for edges in (starts, ends))
    return np.asarray(begun > ended)


def uncovered_lengths(starts: Array, ends: Array) -> Array:
    """Of each interval, the part that those which began before it do not cover. They add up to the union."""
    order = np.argsort(starts, kind="stable")
    reach = np.append(starts[order[:1]], np.maximum.accumulate(ends[order])[:-1])
    lengths = np.empty(len(starts))
    lengths[order] = np.maximum(ends[order] - np.maximum(starts[order], reach), 0)
    return lengths
