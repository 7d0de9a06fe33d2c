"""The Arrow table of one run's spans, which readers make, and numpy views of it for the analysis."""

from __future__ import annotations

import contextlib
import functools
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

Array = NDArray[Any]

# Lists of ranks are built in full, so a damaged number must not size them.
MAX_RANKS = 2**20

TEXT = pa.dictionary(pa.int32(), pa.string())
# docs/reference/files.md describes the columns. They are public, through `load()` and `--parquet`.
SCHEMA = pa.schema(
    {
        "trace_id": TEXT,
        "span_id": pa.uint64(),
        "parent_id": pa.uint64(),
        "name": TEXT,
        "kind": TEXT,
        "rank": pa.int32(),
        "step": pa.int64(),
        "start_ns": pa.int64(),
        "end_ns": pa.int64(),
        "error": TEXT,
        "is_server": pa.bool_(),
        "run_id": TEXT,
        "attempt": TEXT,
        "world_size": pa.int32(),
        "machine": TEXT,
        "node_id": pa.int32(),
        "attributes": pa.map_(TEXT, TEXT),
    }
)
_PLAIN = {TEXT: pa.string(), pa.map_(TEXT, TEXT): pa.map_(pa.string(), pa.string())}
PLAIN_SCHEMA = pa.schema([field.with_type(_PLAIN.get(field.type, field.type)) for field in SCHEMA])
# In the table's metadata: a JSON list of the attempts that have lost some of their files.
FILES_REMOVED = b"otel_torch.files_removed"
# And as a JSON object, the resource of a process of the last attempt.
RESOURCE = b"otel_torch.resource"


def whole_number(value: Any) -> int | None:
    """A store may have turned a number into text or a float."""
    try:
        number = int(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return number if abs(number) < 2**63 else None


def as_list(value: Any) -> list[Any]:
    if isinstance(value, str):
        # Jaeger stores an array as its JSON text.
        with contextlib.suppress(ValueError, RecursionError):
            value = json.loads(value)
    return value if isinstance(value, list) else [value]


@functools.lru_cache(maxsize=2**14)
def _decoded(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


@dataclass(slots=True, eq=False)
class Span:
    """One row, for code that looks at few spans."""

    row: int
    trace_id: str
    span_id: int
    parent_id: int
    name: str
    kind: str
    rank: int
    step: int | None
    start: int
    end: int
    error: str | None
    attributes: Mapping[str, Any]

    def text(self, key: str) -> str:
        return str(self.attributes.get(key, ""))

    def number(self, key: str) -> int | None:
        return whole_number(self.attributes.get(key))

    def texts(self, key: str) -> list[str]:
        return [str(item) for item in as_list(self.attributes.get(key, []))]


class Labels(NamedTuple):
    """A column of repeated values: for each row an index into `values`, or -1 for none."""

    codes: Array
    values: list[Any]

    def at(self, row: int) -> Any:
        return self.values[self.codes[row]] if self.codes[row] >= 0 else None

    def map(self, convert: Callable[[Any], Any], absent: Any) -> Array:
        """Converts each distinct value once."""
        return np.array([*map(convert, self.values), absent])[self.codes]

    def among(self, *wanted: object) -> Array:
        return self.map(wanted.__contains__, False)

    def take(self, rows: Array) -> Labels:
        return Labels(self.codes[rows], self.values)


class Spans:
    """Times are nanoseconds on each machine's own clock."""

    def __init__(self, table: pa.Table) -> None:
        self.table = table
        self.span_id, self.parent_id = self._numbers("span_id"), self._numbers("parent_id")
        self.start, self.end = self._numbers("start_ns"), self._numbers("end_ns")
        self.rank, self.world_size = self._numbers("rank"), self._numbers("world_size")
        self.step, self.has_step = self._numbers("step"), self._present("step")
        self.failed = self._present("error")
        self.trace, self.name, self.kind = map(self._labels, ("trace_id", "name", "kind"))
        self.attempt, self.machine = map(self._labels, ("attempt", "machine"))
        self._chunks = [_AttributeChunk(chunk) for chunk in table["attributes"].chunks]
        self._chunk_starts = np.cumsum([0, *map(len, table["attributes"].chunks)])
        self._attributes: dict[str, tuple[Array, Labels]] = {}

    def __len__(self) -> int:
        return len(self.start)

    def rows_of(self, *kinds: str) -> Array:
        return np.flatnonzero(self.kind.among(*kinds))

    def rows_with(self, key: str) -> Array:
        return self._attribute(key)[0]

    def attribute(self, key: str, rows: Array) -> Labels:
        having, (codes, values) = self._attribute(key)
        if not len(having):
            return Labels(np.full(len(rows), -1, np.int32), [])
        place = np.minimum(np.searchsorted(having, rows.astype(having.dtype)), len(having) - 1)
        return Labels(np.where(having[place] == rows, codes[place], np.int32(-1)), values)

    def integers(self, key: str, rows: Array, absent: int = -1) -> Array:
        def convert(value: Any) -> int:
            return absent if (number := whole_number(value)) is None else number

        return self.attribute(key, rows).map(convert, absent)

    def trace_and_rank(self, rows: Array) -> Array:
        """As one number."""
        return np.asarray(self.trace.codes[rows].astype(np.int64) << 32 | self.rank[rows])

    def in_traces_of(self, tops: Array) -> list[Array]:
        """For each of these spans, the rows of all that its rank gave to its trace."""
        key = self.trace_and_rank
        wanted = np.zeros(len(self.trace.values), bool)
        wanted[self.trace.codes[tops]] = True
        rows = np.flatnonzero(wanted[self.trace.codes])
        rows = rows[np.argsort(key(rows), kind="stable")]
        firsts, stops = (np.searchsorted(key(rows), key(tops) + beyond) for beyond in (0, 1))
        return [rows[first:stop] for first, stop in zip(firsts, stops, strict=True)]

    def get(self, rows: Array) -> list[Span]:
        """Ask for many rows at once: each call has a fixed cost."""
        chunks = np.searchsorted(self._chunk_starts, rows, "right") - 1
        places = rows - self._chunk_starts[chunks]
        errors, steps = (self._whole(name).take(rows).to_pylist() for name in ("error", "step"))
        traces, names, kinds = (
            [column.values[code] for code in column.codes[rows].tolist()]
            for column in (self.trace, self.name, self.kind)
        )
        ids, parents, ranks, starts, ends = (
            column[rows].tolist()
            for column in (self.span_id, self.parent_id, self.rank, self.start, self.end)
        )
        attributes = [self._chunks[c].of(p) for c, p in zip(chunks.tolist(), places.tolist(), strict=True)]
        columns = (rows.tolist(), traces, ids, parents, names, kinds, ranks, steps, starts, ends, errors)
        return list(map(Span, *columns, attributes))

    def _whole(self, name: str) -> pa.Array:
        column = self.table[name]
        return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()

    def _numbers(self, name: str) -> Array:
        """Without a copy. What lies under a null has no meaning."""
        array = self._whole(name)
        values = pa.Array.from_buffers(
            array.type, len(array), [None, array.buffers()[1]], offset=array.offset
        )
        return np.asarray(values)

    def _present(self, name: str) -> Array:
        return np.asarray(self._whole(name).is_valid())

    def _labels(self, name: str) -> Labels:
        array = self._whole(name)
        return Labels(np.asarray(array.indices), array.dictionary.to_pylist())

    def _attribute(self, key: str) -> tuple[Array, Labels]:
        if key not in self._attributes:
            rows, texts = [np.empty(0, np.int32)], []
            for start, chunk in zip(self._chunk_starts, self._chunks, strict=False):
                if found := chunk.find(key):
                    rows.append((found[0] + start).astype(np.int32))
                    texts.append(found[1])
            encoded = pa.chunked_array(texts, pa.string()).combine_chunks().dictionary_encode()
            values = [_decoded(text) for text in encoded.dictionary.to_pylist()]
            self._attributes[key] = np.concatenate(rows), Labels(np.asarray(encoded.indices), values)
        return self._attributes[key]


class _AttributeChunk:
    def __init__(self, chunk: pa.MapArray) -> None:
        self._offsets = np.asarray(chunk.offsets)
        self._keys = Labels(np.asarray(chunk.keys.indices), chunk.keys.dictionary.to_pylist())
        self._value_codes, self._texts = np.asarray(chunk.items.indices), chunk.items.dictionary

    def find(self, key: str) -> tuple[Array, pa.Array] | None:
        """The rows that have the key, and its values as JSON."""
        if key not in self._keys.values:
            return None
        first, stop = self._offsets[[0, -1]]
        places = first + np.flatnonzero(self._keys.codes[first:stop] == self._keys.values.index(key))
        return np.searchsorted(self._offsets, places, "right") - 1, self._texts.take(
            self._value_codes[places]
        )

    def of(self, row: int) -> dict[str, Any]:
        items = slice(self._offsets[row], self._offsets[row + 1])
        pairs = zip(self._keys.codes[items].tolist(), self._value_codes[items].tolist(), strict=True)
        return {self._keys.values[key]: _decoded(self._texts[value].as_py()) for key, value in pairs}
