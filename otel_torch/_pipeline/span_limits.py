"""Keeps a trace readable and within the backends' limits: repeated calls are folded, and detail left out."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from opentelemetry.trace import StatusCode

from otel_torch._common import names
from otel_torch._common.names import Kind
from otel_torch._common.pacing import Pacer
from otel_torch._common.spans import Attributes, FinishedSpan
from otel_torch._pipeline.trace_buffer import TraceBuffer
from otel_torch._recording.live_span import LiveSpan, Trace

SPANS_PER_TRACE = 10_000
FOLD_AFTER = 32
# Tempo silently drops spans past 5 MB a trace, so a span counts as more than one if it is larger than this.
_SPAN_BYTES = 450
# Ids, times and the attributes that every span has, and those of a device-timed one, in protobuf.
_HOST_SPAN_BYTES, _DEVICE_SPAN_BYTES = 190, 320
_ATTRIBUTE_BYTES = 12

# A span's `replaced_by`, until it is known which span takes its children.
_LEFT_OUT = -1
_FOLDED_KINDS = (Kind.PHASE, Kind.MODULE)
# The first to go come first. Phases and stalls never do.
_EXPENDABLE_KINDS = (Kind.OP, Kind.MODULE, Kind.COLLECTIVE, Kind.USER, Kind.RPC, Kind.GENERATION, Kind.PAUSE)

# Each span with its finished form.
_Spans = dict[LiveSpan, FinishedSpan]


class SpanLimits:
    def __init__(self, span_ids: Iterator[int], left_out: Counter[str], pacer: Pacer) -> None:
        self._span_ids = span_ids
        self._left_out = left_out
        self._pacer = pacer

    def apply(
        self,
        trace: Trace,
        buffer: TraceBuffer,
        live: list[LiveSpan],
        finished: list[FinishedSpan],
        room: int,
        is_last: bool,
    ) -> list[FinishedSpan]:
        """The spans to send, in their order. With `is_last`, the folded spans are complete and go too."""
        is_whole = buffer.closed and not buffer.weight and buffer.calls is None
        if is_whole and len(finished) * 8 < room and (len(finished) <= FOLD_AFTER or not _may_fold(finished)):
            weight = len(finished) + sum([_weight(s, trace) for s in finished if s.attributes or s.events])
            if weight * 2 < room:
                buffer.weight = weight
                return finished

        spans = dict(zip(live, finished, strict=True))
        parents_first = sorted(live, key=lambda span: (span.start_ns, -span.end_ns))
        self._fold(buffer, parents_first, spans)
        folds = _complete_folds(buffer, live, is_last)
        buffer.weight += sum(_weight(fold, trace) for fold in folds)
        self._leave_out(trace, buffer, parents_first, spans, room)
        for span in self._pacer.paced(parents_first):
            parent = _parent_of(span)
            if parent is not None and parent.replaced_by:
                spans[span] = spans[span]._replace(parent_id=parent.replaced_by)
            elif parent is not None:
                parent.exposed = True  # a child that leaves first needs its parent to follow
            if span.replaced_by == _LEFT_OUT:
                span.replaced_by = spans[span].parent_id or _LEFT_OUT
        return [*folds, *(finished for span, finished in spans.items() if not span.replaced_by)]

    def _fold(self, buffer: TraceBuffer, parents_first: list[LiveSpan], spans: _Spans) -> None:
        calls = buffer.calls = buffer.calls or {}
        for span in self._pacer.paced([s for s in parents_first if s.template.kind in _FOLDED_KINDS]):
            parent, name = _parent_of(span), span.template.name
            parent_id = (parent and parent.replaced_by) or spans[span].parent_id
            seen = calls.setdefault(parent_id, {})
            seen[name] = seen.get(name, 0) + 1
            if seen[name] > FOLD_AFTER and not _is_needed(span):
                span.replaced_by = self._add_to_fold(buffer, (parent_id, name), spans[span])
        if calls:
            for span in parents_first:
                calls.pop(span.span_id, None)

    def _add_to_fold(self, buffer: TraceBuffer, key: tuple[int, str], span: FinishedSpan) -> int:
        """Returns the id of the span that stands for the folded calls."""
        folds = buffer.folds = buffer.folds or {}
        fold = folds.get(key)
        if fold is None:
            times = span.start, span.end, span.stream, span.host_start, span.host_end
            fold = FinishedSpan(span.template, next(self._span_ids), key[0], *times)
        else:
            self._left_out["folded"] += 1
        so_far: dict[str, int] = fold.attributes or {names.CALLS: 0, names.BUSY_NS: 0}  # type: ignore[assignment]
        folds[key] = fold._replace(
            start=min(fold.start, span.start),
            end=max(fold.end, span.end),
            host_end=max(fold.host_end, span.host_end) if fold.stream else 0,
            attributes={
                names.CALLS: so_far[names.CALLS] + 1,
                names.BUSY_NS: so_far[names.BUSY_NS] + span.end - span.start,
            },
        )
        return fold.span_id

    def _leave_out(
        self, trace: Trace, buffer: TraceBuffer, parents_first: list[LiveSpan], spans: _Spans, room: int
    ) -> None:
        weights = {s: _weight(spans[s], trace) for s in self._pacer.paced(parents_first) if not s.replaced_by}
        total = buffer.weight + sum(weights.values())
        for position, kind in enumerate(_EXPENDABLE_KINDS):
            # An open trace keeps room for what matters more and is still to come.
            limit = room if buffer.closed else room * min(0.9, 0.5 + 0.15 * position)
            for span in self._pacer.paced(reversed(weights)):
                if total <= limit:
                    break
                if span.template.kind == kind and not _is_needed(span):
                    total -= weights[span]
                    span.replaced_by = _LEFT_OUT
                    buffer.left_out_spans += 1
                    self._left_out["span_limit"] += 1
                    if (parent := _parent_of(span)) is None or parent.template.kind != kind:
                        buffer.left_out_ns += spans[span].end - spans[span].start
        buffer.weight = total


def _may_fold(spans: list[FinishedSpan]) -> bool:
    return len([span for span in spans if span.template.kind in _FOLDED_KINDS]) > FOLD_AFTER


def _complete_folds(buffer: TraceBuffer, ended: list[LiveSpan], is_last: bool) -> list[FinishedSpan]:
    if not buffer.folds:
        return []
    parents = {span.span_id for span in ended}
    return [buffer.folds.pop(key) for key in list(buffer.folds) if is_last or key[0] in parents]


def _parent_of(span: LiveSpan) -> LiveSpan | None:
    parent = span.parent
    while isinstance(parent, LiveSpan) and parent.discarded:
        parent = parent.parent
    return parent if isinstance(parent, LiveSpan) else None


def _is_needed(span: LiveSpan) -> bool:
    is_local_root = span.trace is not None and span.trace.local_root_id == span.span_id
    return span.exposed or is_local_root or span.status is StatusCode.ERROR


def _weight(span: FinishedSpan, trace: Trace) -> float:
    size = _HOST_SPAN_BYTES if span.stream is None else _DEVICE_SPAN_BYTES
    size += len(span.template.name)
    for attributes in (span.template.attributes, span.attributes, trace.attributes):
        if attributes:
            size += _size(attributes)
    for event in span.events:
        size += _size(event.attributes)
    return max(1.0, size / _SPAN_BYTES)


def _size(attributes: Attributes) -> int:
    size = 0
    for key, value in attributes.items():
        size += len(key) + _ATTRIBUTE_BYTES
        if isinstance(value, str):
            size += len(value)
        elif isinstance(value, tuple):
            size += sum(len(item) + 4 if isinstance(item, str) else _ATTRIBUTE_BYTES for item in value)
    return size
