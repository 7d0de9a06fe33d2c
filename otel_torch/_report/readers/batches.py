"""Turns a few thousand OTLP spans into columns, and checks them."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable
from itertools import chain
from operator import attrgetter
from typing import Any

import numpy as np
import pyarrow as pa

from otel_torch._common import names
from otel_torch._report.readers.columns import text_array
from otel_torch._report.readers.formats import NotTraces, hex_id
from otel_torch._report.readers.otlp import OtlpSpan, attribute
from otel_torch._report.spans import MAX_RANKS, Array, Labels, whole_number

IDENTITY = (names.RUN_ID, names.RUN_ATTEMPT, names.WORLD_SIZE, names.NODE_RANK, names.LOCAL_RANK)
# These have columns, or follow from other attributes.
_NOT_REPEATED = {names.KIND, names.RANK, names.STEP, names.NODE_ID, names.CLOCK, *IDENTITY}
_SERVER, _ERROR = 2, 2
_NO_PARENT = "0" * 16
_TRACE_ID = re.compile("[0-9a-f]{32}")


class Batch:
    """`ours` marks the spans with `torch.kind`, and `problems` says by position which of them are unsound."""

    def __init__(self, spans: list[OtlpSpan]) -> None:
        self._spans = spans
        self.problems: dict[int, str] = {}
        self._read_attributes()
        self.kind = self._lookup(names.KIND)
        self.ours = self.kind.codes >= 0
        self.rank = self._integers(names.RANK, MAX_RANKS)
        self.node_id = self._integers(names.NODE_ID, 2**31)
        step = self._lookup(names.STEP)
        step = Labels(step.codes, [*map(whole_number, step.values)])
        self.has_step, self.step = step.codes >= 0, step.map(lambda number: number or 0, 0)
        self.start = np.fromiter(map(attrgetter("start_time_unix_nano"), spans), np.int64, len(spans))
        self.end = np.fromiter(map(attrgetter("end_time_unix_nano"), spans), np.int64, len(spans))
        self.trace = self._trace_ids()
        self.span_id = self._span_ids("spanId", [span.span_id for span in spans])
        self.parent_id = self._span_ids("parentSpanId", [span.parent_span_id or _NO_PARENT for span in spans])

        self._refuse(step.among(None), lambda _: f"{names.STEP} is no whole number that fits in 64 bits")
        self._refuse(
            (self.start == 0) | (self.start > self.end),
            lambda place: f"the span {spans[place].name[:40]!r} has impossible times",
        )
        self._refuse(
            self.rank < 0, lambda _: f"{names.RANK} is missing, or not between 0 and {MAX_RANKS - 1}"
        )

    def identities(self, places: Array) -> list[tuple[int, dict[str, Any]]]:
        """Of these spans, each that names its run, with the attributes that do so."""
        columns = {key: self._lookup(key) for key in IDENTITY}
        return [
            (place, {key: column.at(place) for key, column in columns.items() if column.codes[place] >= 0})
            for place in places[columns[names.RUN_ID].codes[places] >= 0].tolist()
        ]

    def numbers(self, kept: Array) -> dict[str, Array]:
        columns = {
            "span_id": self.span_id,
            "parent_id": self.parent_id,
            "rank": self.rank,
            "step": self.step,
            "has_step": self.has_step,
            "start_ns": self.start,
            "end_ns": self.end,
            "is_server": np.array([span.kind == _SERVER for span in self._spans], bool),
            "node_id": self.node_id,
        }
        return {name: column[kept] for name, column in columns.items()}

    def texts(self, kept: Array) -> dict[str, pa.DictionaryArray]:
        spans = self._spans if kept.all() else [self._spans[place] for place in np.flatnonzero(kept)]
        errors = [s.status.message if s.status and s.status.code == _ERROR else None for s in spans]
        return {
            "trace_id": text_array(self.trace.take(kept)),
            "name": pa.array([span.name for span in spans], pa.string()).dictionary_encode(),
            "kind": text_array(self.kind.take(kept)),
            "error": pa.array(errors, pa.string()).dictionary_encode(),
        }

    def attributes(self, kept: Array) -> pa.MapArray:
        stored = kept[self._owner] & ~self._key.among(*_NOT_REPEATED)
        counts = np.bincount(self._owner[stored], minlength=len(kept))[kept]
        values = Labels(self._item[stored], [item.json for item in self._distinct])
        offsets = np.append(0, np.cumsum(counts)).astype(np.int32)
        return pa.MapArray.from_arrays(offsets, text_array(self._key.take(stored)), text_array(values))

    def _read_attributes(self) -> None:
        lists = [span.attributes for span in self._spans]
        texts = list(chain.from_iterable(lists))
        offsets = np.zeros(len(texts) + 1, np.int64)
        np.cumsum(np.fromiter(map(len, texts), np.int64, len(texts)), out=offsets[1:])
        buffers = [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(texts))]
        encoded = pa.Array.from_buffers(pa.large_binary(), len(texts), buffers).dictionary_encode()
        self._distinct = [attribute(text) for text in encoded.dictionary.to_numpy(zero_copy_only=False)]
        keys = pa.array([item.key for item in self._distinct], pa.string()).dictionary_encode()
        self._distinct_keys = Labels(np.asarray(keys.indices), keys.dictionary.to_pylist())
        # For each attribute of each span: its span, which distinct attribute it is, and its key.
        self._owner = np.repeat(np.arange(len(lists)), np.fromiter(map(len, lists), np.int64, len(lists)))
        self._item = np.asarray(encoded.indices)
        self._key = self._distinct_keys.take(self._item)
        if "" in self._key.values:
            for place in np.flatnonzero(self._key.among("")):
                if problem := self._distinct[self._item[place]].problem:
                    self.problems.setdefault(int(self._owner[place]), problem)

    def _lookup(self, key: str) -> Labels:
        codes = np.full(len(self._spans), -1, np.int32)
        if key not in self._key.values:
            return Labels(codes, [])
        code = self._key.values.index(key)
        distinct, places = np.flatnonzero(self._distinct_keys.codes == code), self._key.codes == code
        codes[self._owner[places]] = np.searchsorted(distinct, self._item[places])
        return Labels(codes, [self._distinct[index].value for index in distinct.tolist()])

    def _integers(self, key: str, limit: int) -> Array:
        """-1 where absent or out of range."""

        def convert(value: Any) -> int:
            return number if (number := whole_number(value)) is not None and 0 <= number < limit else -1

        return self._lookup(key).map(convert, -1).astype(np.int32)

    def _refuse(self, unsound: Array, cause: Callable[[int], str]) -> None:
        for place in np.flatnonzero(unsound & self.ours).tolist():
            self.problems.setdefault(place, cause(place))

    def _trace_ids(self) -> Labels:
        encoded = pa.array([span.trace_id for span in self._spans], pa.string()).dictionary_encode()
        ids = Labels(np.asarray(encoded.indices), encoded.dictionary.to_numpy(zero_copy_only=False).tolist())
        causes = {}
        for code, text in enumerate(ids.values):
            try:
                ids.values[code] = text if _TRACE_ID.fullmatch(text) else hex_id(text, 16, "traceId")
            except NotTraces as error:
                causes[code] = str(error)
        self._refuse(np.isin(ids.codes, list(causes)), lambda place: causes[ids.codes[place]])
        return ids

    def _span_ids(self, field: str, texts: list[str]) -> Array:
        with contextlib.suppress(ValueError):
            if set(map(len, texts)) == {16} and len(raw := bytes.fromhex("".join(texts))) == 8 * len(texts):
                return np.frombuffer(raw, ">u8").astype(np.uint64)
        ids = np.zeros(len(texts), np.uint64)
        for place in np.flatnonzero(self.ours).tolist():
            try:
                if not texts[place]:
                    raise NotTraces(f"the field {field!r} is missing")
                ids[place] = int(hex_id(texts[place], 8, field), 16)
            except NotTraces as error:
                self.problems.setdefault(place, str(error))
        return ids
