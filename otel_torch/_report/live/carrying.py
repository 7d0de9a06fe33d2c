"""Keeps memory readings known when the steps that brought them leave the window.

A rank sends a reading only when it has changed, so the sample of earlier steps would otherwise hold few.
"""

from __future__ import annotations

import numpy as np
import pyarrow as pa

from otel_torch._common import names
from otel_torch._common.names import Kind
from otel_torch._report.arrays import group_ids, latest_before
from otel_torch._report.spans import SCHEMA, TEXT, Array, Spans

_READINGS = (
    *(names.HOST_BYTES, names.HOST_FREE_BYTES, names.HOST_LIMIT_BYTES),
    *(names.DEVICE_ALLOCATED_BYTES, names.DEVICE_LIMIT_BYTES),
)


def with_readings_carried(spans: Spans, kept: Array) -> pa.Table:
    """Each kept step gets the readings that held in it, if their own step is not kept."""
    tops = np.flatnonzero(spans.kind.among(Kind.RANK) & spans.has_step)
    process, ends = group_ids(spans.attempt.codes[tops], spans.rank[tops]), spans.end[tops]
    added = []
    for name in _READINGS:
        sizes = spans.integers(name, tops)
        if not kept[tops[sent := np.flatnonzero(sizes >= 0)]].all():
            latest = latest_before(process[sent], ends[sent], process, ends)
            lacks = (latest >= 0) & kept[tops] & ~kept[tops[sent[latest]]]
            added.append((name, tops[lacks], sizes[sent[latest[lacks]]]))
    return _with_attributes(spans.table, added) if added else spans.table


def _with_attributes(table: pa.Table, added: list[tuple[str, Array, Array]]) -> pa.Table:
    """`added` has each key with its rows and its numbers."""
    old = table["attributes"].combine_chunks()
    rows = [np.repeat(np.arange(len(old)), np.diff(old.offsets))]
    keys, values = [old.keys.cast(pa.string())], [old.items.cast(pa.string())]
    for key, own, numbers in added:
        rows.append(own)
        keys.append(pa.repeat(key, len(own)))
        values.append(pa.array(numbers).cast(pa.string()))
    order = np.argsort(owners := np.concatenate(rows), kind="stable")
    offsets = np.searchsorted(owners[order], np.arange(len(old) + 1)).astype(np.int32)
    entries = (pa.concat_arrays(each).take(order).dictionary_encode().cast(TEXT) for each in (keys, values))
    place = SCHEMA.get_field_index("attributes")
    return table.set_column(place, SCHEMA.field(place), pa.MapArray.from_arrays(offsets, *entries))
