"""Turns a trace's ready records into a batch: shown whole to observers, then sampled and thinned."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence

from opentelemetry.trace import StatusCode

from otel_torch import _names
from otel_torch._faults import report_fault
from otel_torch._finished import Batch, Site, SpanData, Value
from otel_torch._names import Kept, Kind
from otel_torch._pacing import Pacer
from otel_torch._pipeline.assembly import Assembly
from otel_torch._pipeline.slow_steps import SlowSteps
from otel_torch._pipeline.thinning import SPANS_PER_TRACE, Thinner
from otel_torch._pipeline.tops import Tops
from otel_torch._tracing.records import Record, Trace, above
from otel_torch._tracing.stretch import Stretch
from otel_torch._tracing.tracer import Tracer

Observer = Callable[[Batch], None]
# An observer sees a large batch in pieces, between which we can let go of the GIL.
_PIECE = 128
_ERROR = StatusCode.ERROR
_RELEASED = Record(Site("released", Kind.OTHER), 0, None)
_RELEASED.finished = True


class Releaser:
    def __init__(
        self, tracer: Tracer, observers: Sequence[Observer], left_out: Counter[str], pacer: Pacer
    ) -> None:
        self.batches: list[Batch] = []
        self._tracer = tracer
        self._observers = observers
        self._left_out = left_out
        self._pacer = pacer
        self._thinner = Thinner(tracer, left_out, pacer)
        self._slow_steps = SlowSteps()
        self._tops: Tops | None = None

    def release(self, trace: Trace, assembly: Assembly, flushing: bool) -> None:
        records, is_whole = assembly.ready, assembly.closed and not assembly.top_released
        self._release(trace, assembly, flushing)
        if not is_whole:
            # A callback that schedules itself would otherwise keep all its forebears.
            for record in records:
                if not record.discarded:
                    record.parent = None
        if assembly.top_released:
            # The two refer to each other, which would leave every trace to the garbage collector.
            trace.top = _RELEASED

    def _release(self, trace: Trace, assembly: Assembly, flushing: bool) -> None:
        tracer, source = self._tracer, self._tracer.identity.source()
        tops = self._tops
        if tops is None or tops.source is not source:
            tops = self._tops = Tops(tracer, source)
        trace_id = tracer.trace_id_of(trace, tops.group)
        records, assembly.ready = assembly.ready, []
        top = trace.top if assembly.closed and not assembly.top_released else None
        # A trace under the application's span has no end that we see, only a silence.
        over = assembly.closed or (trace.top is None and not records)
        records = self._connect(trace, assembly, records, tops)
        if trace.kind is not None and (top is None or trace.ends_with_children or top.end_mark is not None):
            # A pause may as well have come after the step.
            ends = [r.end for r in records if r is not top and r.site.kind != Kind.PAUSE]
            assembly.last_end = max(assembly.last_end, max(ends, default=0))
        if top is not None:
            assembly.top_released = True
            if records and records[-1] is not top and top in records:
                records.append(records.pop(records.index(top)))
            if trace.kind is not None:
                self._close_rank(trace, assembly, top, tops)
        if assembly.wall_offset is None:
            first = trace.top or (records[0] if records else None)
            assembly.wall_offset = tracer.wall.offset_at(first.start if first else assembly.since)

        sampled = tracer.is_sampled(trace)
        attributes: dict[str, Value] = {**trace.attributes} if trace.attributes else {}
        if trace.number is not None:
            attributes[_names.STEP] = trace.number
        precious = trace.kept is not None or (trace.top is not None and trace.top.site.kind == Kind.SETUP)
        wanted = sampled or trace.kept is not None
        batch = Batch(
            source, trace_id, records, assembly.wall_offset, attributes, trace.number, wanted, precious
        )
        if trace.above is not None:
            batch.parent_sampled = sampled
        self._show(batch)

        if not wanted and (over or trace.above):
            self._left_out["sampling"] += len(records) + len(assembly.held) + len(assembly.folds or ())
            assembly.held, assembly.folds = (), None
            return
        room = SPANS_PER_TRACE // tops.ranks_in_trace - 1
        spans: list[SpanData] = [
            *assembly.held,
            *self._thinner.thin(trace, assembly, records, room, last=over or flushing),
        ]
        if not wanted:
            assembly.held = spans
            return
        assembly.held = ()
        if top is not None:
            if not sampled or assembly.left_out_spans:
                _explain(trace, assembly, top, sampled)
            if trace.kind is not None and tops.sends_root:
                spans.append(tops.root(trace, top))
        if spans:
            batch.spans = spans
            self.batches.append(batch)

    def _connect(self, trace: Trace, assembly: Assembly, records: list[Record], tops: Tops) -> list[Record]:
        """Give each record its parent's id, and each parent the time in its children."""
        connected, top = [], trace.top
        for record in records if len(records) <= _PIECE else self._pacer.paced(records):
            if record.discarded:
                continue
            connected.append(record)
            parent = record.parent
            if isinstance(parent, Stretch):
                parent = parent.parent
            if type(parent) is not Record or parent.discarded:
                parent = parent and above(parent)
            if type(parent) is Record:
                ours = parent
                record.parent_id = ours.span_id
                ours.children_ns += record.end - record.start
            elif record is not top or trace.kind is None:
                record.parent_id = 0 if parent is None else parent.span_id  # type: ignore[union-attr]
                if top is None or record is top:
                    tops.identify(record)
            if record.status is _ERROR and not (assembly.top_released or trace.above):
                trace.kept = Kept.FAILED
        return connected

    def _close_rank(self, trace: Trace, assembly: Assembly, top: Record, tops: Tops) -> None:
        tops.make_rank(trace, top)
        if trace.late_attributes is not None:
            top.attributes = {**(top.attributes or {}), **trace.late_attributes()}
        # A step that began before the process used CUDA has the host's times, and children that lag behind.
        if trace.ends_with_children or (top.stream is None and top.end_mark is not None):
            top.end = max(top.end, assembly.last_end)
        top.end_mark = None
        if trace.kind == Kind.STEP and self._slow_steps.is_slow(top.end - top.start):
            trace.kept = trace.kept or Kept.SLOW

    def _show(self, batch: Batch) -> None:
        spans = batch.spans
        try:
            if len(spans) > _PIECE:
                for start in self._pacer.paced(range(0, len(spans), _PIECE)):
                    batch.spans = spans[start : start + _PIECE]
                    self._show(batch)
            elif spans:
                for observe in self._observers:
                    observe(batch)
        except Exception:
            report_fault("adding up spans")


def _explain(trace: Trace, assembly: Assembly, top: Record, sampled: bool) -> None:
    """Say on the topmost span what is unusual about what was exported."""
    if trace.kept is not None and not sampled:
        top.attributes = {**(top.attributes or {}), _names.KEPT: trace.kept}
    if assembly.left_out_spans:
        left_out = {_names.LEFT_OUT_SPANS: assembly.left_out_spans, _names.LEFT_OUT_NS: assembly.left_out_ns}
        top.attributes = {**(top.attributes or {}), **left_out}
