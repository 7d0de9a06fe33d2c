"""Keeps a trace readable and within the backends' limits: repeated calls are folded, and detail left out."""

from __future__ import annotations

from collections import Counter
from operator import attrgetter

from opentelemetry.trace import StatusCode

from otel_torch import _names
from otel_torch._finished import Attributes
from otel_torch._names import Kind
from otel_torch._pacing import Pacer
from otel_torch._pipeline.assembly import Assembly
from otel_torch._tracing.records import Record, Trace, nearest_record
from otel_torch._tracing.tracer import Tracer

SPANS_PER_TRACE = 10_000
FOLD_AFTER = 32
# Tempo silently drops spans past 5 MB a trace, so a span counts as more than one if it is larger than this.
_SPAN_BYTES = 450
# Ids, times and the attributes that every span has, and those of a device-timed one, in protobuf.
_HOST_SPAN_BYTES, _DEVICE_SPAN_BYTES = 190, 320
_ATTRIBUTE_BYTES = 12

# Until it is known which span takes its children.
_LEFT_OUT = -1
_FOLDED = (Kind.PHASE, Kind.MODULE)
# The first to go come first. Phases and stalls never do.
_EXPENDABLE = (Kind.OP, Kind.MODULE, Kind.COLLECTIVE, Kind.USER, Kind.RPC, Kind.PAUSE)


class Thinner:
    def __init__(self, tracer: Tracer, left_out: Counter[str], pacer: Pacer) -> None:
        self._tracer = tracer
        self._left_out = left_out
        self._pacer = pacer

    def thin(
        self, trace: Trace, assembly: Assembly, records: list[Record], room: int, last: bool
    ) -> list[Record]:
        """The records to send. With `last`, the folded spans are complete and go too."""
        whole = assembly.closed and not assembly.weight and assembly.calls is None
        if whole and len(records) <= FOLD_AFTER and len(records) * 8 < room:
            weight = float(len(records))
            for record in records:
                if record.attributes or record.events:
                    weight += _weight(record, trace)
            if weight * 2 < room:
                assembly.weight = weight
                return records

        records = self._fold(assembly, records)
        if assembly.folds:
            complete = {record.span_id for record in records}
            for key in [key for key in assembly.folds if last or key[0] in complete]:
                records.append(assembly.folds.pop(key))
        kept = self._fit(trace, assembly, records, room)
        # Ids count up, so parents come before their children.
        for record in self._pacer.paced(sorted(records, key=attrgetter("span_id"))):
            record.parent_id = _replacement(record) or record.parent_id
            if record.replaced_by == _LEFT_OUT:
                record.replaced_by = record.parent_id
            # A child that leaves first needs its parent to follow.
            if (parent := nearest_record(record.parent)) and not parent.replaced_by:
                parent.exposed = True
        return kept

    def _fold(self, assembly: Assembly, records: list[Record]) -> list[Record]:
        calls = assembly.calls = assembly.calls or {}
        kept = []
        # Ids count up, so parents come before their children.
        for record in sorted(records, key=attrgetter("span_id")):
            self._pacer.breathe()
            if record.site.kind in _FOLDED:
                parent_id, name = _replacement(record) or record.parent_id, record.site.name
                seen = calls.setdefault(parent_id, {})
                seen[name] = seen.get(name, 0) + 1
                if seen[name] > FOLD_AFTER and not _is_needed(record):
                    self._add_to_fold(assembly, (parent_id, name), record)
                    continue
            kept.append(record)
        for record in records:
            calls.pop(record.span_id, None)
        return kept

    def _add_to_fold(self, assembly: Assembly, key: tuple[int, str], record: Record) -> None:
        folds = assembly.folds = assembly.folds or {}
        fold = folds.get(key)
        if fold is None:
            fold = folds[key] = Record(record.site, next(self._tracer.span_ids), None)
            fold.parent_id = key[0]
            fold.start, fold.end, fold.exposed = record.start, record.end, True
            if record.stream is not None:
                fold.stream, fold.host_start, fold.host_end = (
                    record.stream,
                    record.host_start,
                    record.host_end,
                )
            if parent := nearest_record(record.parent):
                parent.exposed = parent.exposed or not parent.replaced_by
        else:
            self._left_out["folded"] += 1
        totals = fold.attributes or {_names.CALLS: 0, _names.BUSY_NS: 0}
        fold.attributes = {
            _names.CALLS: int(totals[_names.CALLS]) + 1,  # type: ignore[arg-type]
            _names.BUSY_NS: int(totals[_names.BUSY_NS]) + record.end - record.start,  # type: ignore[arg-type]
        }
        fold.start, fold.end = min(fold.start, record.start), max(fold.end, record.end)
        if fold.stream is not None and record.stream is not None:
            fold.host_end = max(fold.host_end, record.host_end)
        record.replaced_by = fold.span_id

    def _fit(self, trace: Trace, assembly: Assembly, records: list[Record], room: int) -> list[Record]:
        weights = {}
        for record in records:
            weights[record] = _weight(record, trace)
            self._pacer.breathe()
        total = assembly.weight + sum(weights.values())
        for position, kind in enumerate(_EXPENDABLE):
            # An open trace keeps room for what matters more and is still to come.
            limit = room if assembly.closed else room * min(0.9, 0.5 + 0.15 * position)
            for record in reversed(records):
                if total <= limit:
                    break
                if record.site.kind == kind and not _is_needed(record):
                    total -= weights.pop(record)
                    record.replaced_by = _LEFT_OUT
                    assembly.left_out_spans += 1
                    parent = nearest_record(record.parent)
                    if parent is None or parent.site.kind != kind:
                        assembly.left_out_ns += record.end - record.start
                    self._left_out["span_limit"] += 1
                    self._pacer.breathe()
        assembly.weight = total
        return list(weights)


def _is_needed(record: Record) -> bool:
    is_top = record.trace is not None and record.trace.top is record
    return record.exposed or is_top or record.status is StatusCode.ERROR


def _replacement(record: Record) -> int:
    """The id of the span that takes the record in, if its parent is not sent; otherwise 0."""
    parent = nearest_record(record.parent)
    return 0 if parent is None else parent.replaced_by


def _weight(record: Record, trace: Trace) -> float:
    size = _HOST_SPAN_BYTES if record.stream is None else _DEVICE_SPAN_BYTES
    size += len(record.site.name) + _size(record.site.attributes) + _size(record.attributes)
    size += _size(trace.attributes) + sum([_size(event.attributes) for event in record.events])
    return max(1.0, size / _SPAN_BYTES)


def _size(attributes: Attributes | None) -> int:
    size = 0
    for key, value in (attributes or {}).items():
        size += len(key) + _ATTRIBUTE_BYTES
        if isinstance(value, str):
            size += len(value)
        elif isinstance(value, tuple):
            size += sum(len(item) + 4 if isinstance(item, str) else _ATTRIBUTE_BYTES for item in value)
    return size
