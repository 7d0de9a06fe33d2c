"""Columns that grow in place, so that a long run's spans are never in memory twice."""

from __future__ import annotations

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import DTypeLike

from otel_torch._report.spans import PLAIN_SCHEMA, SCHEMA, TEXT, Array, Labels


class Numbers:
    def __init__(self, dtype: DTypeLike) -> None:
        self._dtype, self._bytes = dtype, bytearray()

    def extend(self, values: Array) -> None:
        self._bytes += np.ascontiguousarray(values, self._dtype).data.cast("B")

    def finish(self) -> Array:
        return np.frombuffer(self._bytes, self._dtype)


class Texts:
    """Each batch brings its own distinct values, and they are merged at the end."""

    def __init__(self) -> None:
        self._codes, self._values, self._count = Numbers(np.int32), list[pa.Array](), 0

    def extend(self, texts: pa.DictionaryArray) -> None:
        codes = np.asarray(texts.indices.fill_null(-1))
        self._codes.extend(np.where(codes < 0, -1, codes + self._count))
        self._values.append(texts.dictionary)
        self._count += len(texts.dictionary)

    def finish(self) -> tuple[Array, pa.Array]:
        """For each row an index into the distinct values, or -1 for none; and those values."""
        merged, codes = pa.concat_arrays(self._values).dictionary_encode(), self._codes.finish()
        self._values.clear()
        codes[:] = np.append(np.asarray(merged.indices), np.int32(-1))[codes]
        return codes, merged.dictionary


def text_array(labels: Labels) -> pa.DictionaryArray:
    """With only the values that are used, each once."""
    used = np.zeros(len(labels.values), bool)
    used[labels.codes] = True
    texts = pa.array(
        [str(labels.values[code]) for code in np.flatnonzero(used).tolist()], pa.string()
    ).dictionary_encode()
    new_codes = np.zeros(len(labels.values), np.int32)
    new_codes[used] = np.asarray(texts.indices)
    return pa.DictionaryArray.from_arrays(new_codes[labels.codes], texts.dictionary)


def as_type(column: pa.Array, wanted: pa.DataType) -> pa.Array:
    if pa.types.is_map(wanted):
        values = pc.fill_null(column.items.cast(pa.string()), "null")
        return pa.MapArray.from_arrays(column.offsets, as_type(column.keys, TEXT), as_type(values, TEXT))
    return column.cast(pa.string()).dictionary_encode() if wanted == TEXT else column.cast(wanted)


def compacted(spans: pa.Table) -> pa.Table:
    """In one piece, and without the texts of rows that have been taken out."""
    plain = spans.cast(PLAIN_SCHEMA)
    return pa.table([as_type(plain[each.name].combine_chunks(), each.type) for each in SCHEMA], spans.schema)
