"""Turns a trace's ready spans into a batch: shown whole to observers, then sampled and cut to the limits."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from math import isfinite
from operator import attrgetter

from opentelemetry.trace import StatusCode

from otel_torch._clocks.wall import WallClock
from otel_torch._common import names
from otel_torch._common.faults import report_fault
from otel_torch._common.names import Kept, Kind
from otel_torch._common.pacing import Pacer
from otel_torch._common.spans import Attributes, Batch, FinishedSpan, Stream, Value
from otel_torch._pipeline.local_roots import Described, LocalRoots
from otel_torch._pipeline.readings import StepReadings
from otel_torch._pipeline.slow_steps import SlowSteps
from otel_torch._pipeline.span_limits import SPANS_PER_TRACE, SpanLimits
from otel_torch._pipeline.stacks import StepStacks, as_attributes
from otel_torch._pipeline.step_batches import StepBatches
from otel_torch._pipeline.trace_buffer import TraceBuffer
from otel_torch._pipeline.unsampled import UNSAMPLED, UnsampledSteps, add_child_times
from otel_torch._recording.live_span import LiveSpan, Trace
from otel_torch._recording.tracer import Tracer
from otel_torch._steps.ids import TraceIds

Observer = Callable[[Batch], None]
# A large batch is finished and observed in pieces, between which the training thread can run.
_PIECE = 128
_ERROR = StatusCode.ERROR
_BY_END = attrgetter("end_ns")
# The class's own constructor is a Python function, which costs as much as the rest of finishing a span.
_new_tuple = tuple.__new__


class BatchBuilder:
    def __init__(
        self,
        tracer: Tracer,
        ids: TraceIds,
        wall: WallClock,
        observers: Sequence[Observer],
        left_out: Counter[str],
        pacer: Pacer,
    ) -> None:
        self.batches: list[Batch] = []
        self._tracer, self._ids, self._wall = tracer, ids, wall
        self._observers = observers
        self._left_out = left_out
        self._pacer = pacer
        self._limits = SpanLimits(ids.span_ids, left_out, pacer)
        self._slow_steps = SlowSteps()
        self._unsampled = UnsampledSteps()
        self._stacks, self._readings = StepStacks(tracer.samples), StepReadings(tracer.readings)
        self._loss_was_finite = True
        self._local_roots: LocalRoots | None = None

    def add(self, trace: Trace, buffer: TraceBuffer, spans: list[LiveSpan], flushing: bool) -> None:
        """Take some of a trace's finished spans, usually all."""
        roots = self._roots()
        # A trace under another library's span has no end that we see, only a silence.
        is_over = buffer.closed or not (trace.local_root_id or spans)
        has_root = buffer.closed and not buffer.root_released
        live = _children_first(spans, trace.local_root_id if has_root else 0)
        if not (live or buffer.held or buffer.folds):
            return
        trace_id, sampled = self._ids.trace_id(trace, roots.group), self._ids.is_sampled(trace)
        if trace.kind == Kind.STEP:
            buffer.batches = buffer.batches or StepBatches()
            buffer.batches.add(live)
        finished: list[FinishedSpan] = []
        for start in range(0, len(live), _PIECE):
            if start:
                self._pacer.maybe_yield()
            self._finish(live[start : start + _PIECE], trace, buffer, roots, finished)
        has_root = has_root and bool(live) and live[-1].span_id == trace.local_root_id
        buffer.root_released = buffer.closed
        if trace.kind == Kind.STEP:
            self._judge_step(trace, buffer, finished, has_root)
        if trace.kind is not None and finished:
            self._add_causes(trace, finished, has_root)

        batch = self._batch(trace, buffer, roots, trace_id, finished)
        self._observe(batch)
        if not batch.sampled and (is_over or trace.remote_parent):
            self._left_out["sampling"] += len(finished) + len(buffer.held) + len(buffer.folds or ())
            buffer.held, buffer.folds = (), None
        else:
            room = SPANS_PER_TRACE // roots.ranks_in_trace - 1
            kept = self._limits.apply(trace, buffer, live, finished, room, is_last=is_over or flushing)
            if buffer.held:
                kept, buffer.held = [*buffer.held, *kept], ()
            if not batch.sampled:
                buffer.held = kept
            elif kept:
                batch.spans = self._with_root(trace, buffer, roots, kept, sampled) if has_root else kept
                self.batches.append(batch)
        if not has_root:
            # A callback that schedules itself would otherwise keep all its ancestors alive.
            for span in live:
                span.parent = None

    def add_alone(self, trace: Trace, span: LiveSpan) -> bool:
        """A short cut for a plain span that is a whole trace, as of a bare `@traced` function. Else False."""
        is_plain = span.start_mark is None and span.parent is None and not (span.discarded or span.events)
        if not (is_plain and trace.kind is None and trace.attributes is None and self._ids.is_sampled(trace)):
            return False
        if span.status is _ERROR or trace.kept or span.template.kind == Kind.SETUP:
            return False
        roots = self._roots()
        fields = (
            roots.identified(span.template), span.span_id, 0, span.start_ns, span.end_ns, None, 0, 0,
            0, span.attributes, (), span.links, span.status, "",
        )  # fmt: skip
        spans = (_new_tuple(FinishedSpan, fields),)
        batch = Batch(roots.source, self._ids.trace_id(trace), spans, self._wall.offset_at(trace.start_ns))
        self._observe(batch)
        self.batches.append(batch)
        return True

    def add_unsampled_tail(self) -> None:
        """At the end of a run, send what is known of the steps after the last exported one."""
        start, end = self._unsampled.start, self._unsampled.end
        if attributes := self._take_unsampled():
            roots, trace = self._roots(), Trace(Kind.UNSAMPLED, start)
            span = FinishedSpan(roots.identified(UNSAMPLED), next(self._ids.span_ids), 0, start, end)
            spans = [span._replace(attributes=attributes)]
            self._ids.is_sampled(trace)
            self.batches.append(self._batch(trace, TraceBuffer(), roots, self._ids.trace_id(trace), spans))

    def _take_unsampled(self) -> dict[str, Value]:
        if attributes := self._unsampled.attributes():
            self._unsampled = UnsampledSteps()
        return attributes

    def _roots(self) -> LocalRoots:
        source = self._tracer.identity.source()
        if self._local_roots is None or self._local_roots.source is not source:
            self._local_roots = LocalRoots(self._tracer, source)
        return self._local_roots

    def _finish(
        self,
        spans: list[LiveSpan],
        trace: Trace,
        buffer: TraceBuffer,
        roots: LocalRoots,
        finished: list[FinishedSpan],
    ) -> None:
        """Add each span's immutable form to `finished`, and its time to its parent's time in children."""
        for span in spans:
            if (times := span.device_times) is None:
                start, end, attributes = span.start_ns, span.end_ns, span.attributes
                stream, host_start, host_end = None, 0, 0
            else:
                start, end, attributes = times.start, times.end, times.attributes
                stream, host_start, host_end = times.stream, times.host_start, times.host_end
            parent, template, links = span.parent, span.template, span.links
            if span.late_attributes is not None:
                attributes = {**(attributes or {}), **span.late_attributes()}
            if span.status is _ERROR and not (buffer.root_released or trace.remote_parent):
                trace.kept = Kept.FAILED

            while isinstance(parent, LiveSpan) and parent.discarded:
                parent = parent.parent
            if isinstance(parent, LiveSpan):
                parent_id = parent.span_id
                parent.children_ns += end - start
            elif trace.kind is None or span.span_id != trace.local_root_id:
                parent_id = 0 if parent is None else parent.span_id
                if trace.local_root_id in (0, span.span_id):
                    template = roots.identified(template)
            else:
                recorded = {} if trace.values is None else trace.values.attributes()
                described = self._describe_step(buffer, roots, stream, recorded)
                template, parent_id, links = roots.rank_fields(trace, described, links)
                # A step that began before the process used CUDA has the host's times, and children that lag.
                if trace.ends_with_children or (stream is None and span.end_mark is not None):
                    end = max(end, buffer.last_end)
                if recorded:
                    attributes = {**(attributes or {}), **recorded}
            # A pause may as well have come after the step.
            if end > buffer.last_end and template.kind != Kind.PAUSE:
                buffer.last_end = end
            fields = (
                template, span.span_id, parent_id, start, end, stream, host_start, host_end,
                span.children_ns, attributes, span.events, links, span.status, span.status_message,
            )  # fmt: skip
            finished.append(_new_tuple(FinishedSpan, fields))

    def _describe_step(
        self, buffer: TraceBuffer, roots: LocalRoots, stream: Stream | None, recorded: Attributes
    ) -> Described:
        """What `record()` was given takes the place of what we worked out."""
        if buffer.batches is None:
            return ()
        found = buffer.batches.attributes(self._tracer.layout, roots.source.world_size)
        if stream is not None and stream.peak_flops is not None:
            found[names.PEAK_FLOPS] = stream.peak_flops
        return tuple([item for item in found.items() if item[0] not in recorded])

    def _judge_step(
        self, trace: Trace, buffer: TraceBuffer, finished: list[FinishedSpan], has_root: bool
    ) -> None:
        """Keep a slow step whatever sampling says, and add up one that is not exported."""
        if not trace.sampled:
            buffer.child_ns = add_child_times(buffer.child_ns or {}, finished, trace.local_root_id)
        if has_root:
            rank = finished[-1]
            if self._slow_steps.is_slow(rank.end - rank.start):
                trace.kept = trace.kept or Kept.SLOW
            if isinstance(loss := rank.attributes and rank.attributes.get(names.LOSS), float):
                if self._loss_was_finite and not isfinite(loss):
                    trace.kept = trace.kept or Kept.NOT_FINITE
                self._loss_was_finite = isfinite(loss)
            if not (trace.sampled or trace.kept):
                self._unsampled.add(rank, buffer.child_ns or {})

    def _add_causes(self, trace: Trace, finished: list[FinishedSpan], has_root: bool) -> None:
        """Stack samples and readings, on the spans of a trace that is exported."""
        self._stacks.attribute(finished)
        if is_exported := trace.sampled or trace.kept:
            self._stacks.name_slow_line(finished)
        if has_root:
            rank, samples = finished[-1], self._stacks.take(finished[-1])
            found = as_attributes(samples) if is_exported and samples else {}
            if is_exported and trace.kind == Kind.STEP:
                found |= self._readings.changes_until(rank.end)
            if found:
                finished[-1] = rank._replace(attributes={**found, **(rank.attributes or {})})

    def _batch(
        self, trace: Trace, buffer: TraceBuffer, roots: LocalRoots, trace_id: int, spans: list[FinishedSpan]
    ) -> Batch:
        if buffer.wall_offset is None:
            buffer.wall_offset = self._wall.offset_at(trace.start_ns)
        attributes: dict[str, Value] = {**trace.attributes} if trace.attributes else {}
        if trace.number is not None:
            attributes[names.STEP] = trace.number
        is_kept = trace.kept is not None
        return Batch(
            roots.source,
            trace_id,
            spans,
            buffer.wall_offset,
            attributes,
            trace.number,
            trace.sampled or is_kept,
            is_kept or trace.local_root_kind == Kind.SETUP,
            None if trace.remote_parent is None else trace.sampled,
        )

    def _with_root(
        self, trace: Trace, buffer: TraceBuffer, roots: LocalRoots, spans: list[FinishedSpan], sampled: bool
    ) -> list[FinishedSpan]:
        """Say on the local root, which is last, what was not exported. Then add the root that ranks share."""
        notes: dict[str, Value] = self._take_unsampled() if trace.kind == Kind.STEP else {}
        if trace.kept is not None and not sampled:
            notes[names.KEPT] = trace.kept
        if buffer.left_out_spans:
            notes |= {names.LEFT_OUT_SPANS: buffer.left_out_spans, names.LEFT_OUT_NS: buffer.left_out_ns}
        local_root = spans[-1]
        if notes:
            spans = [*spans[:-1], local_root._replace(attributes={**(local_root.attributes or {}), **notes})]
        return [*spans, roots.shared_root(trace, local_root)] if trace.kind and roots.sends_root else spans

    def _observe(self, batch: Batch) -> None:
        spans = batch.spans
        try:
            if len(spans) > _PIECE:
                for start in range(0, len(spans), _PIECE):
                    batch.spans = spans[start : start + _PIECE]
                    self._observe(batch)
                    self._pacer.maybe_yield()
            elif spans:
                for observe in self._observers:
                    observe(batch)
        except Exception:
            report_fault("adding up spans")


def _children_first(spans: list[LiveSpan], local_root_id: int) -> list[LiveSpan]:
    """In the order in which they ended, with the local root last, and without those that were nothing."""
    ordered = [span for span in reversed(spans) if not span.discarded]
    if len(ordered) > 1:
        ordered.sort(key=_BY_END)
        if local_root_id and ordered[-1].span_id != local_root_id:
            ordered.sort(key=lambda span: span.span_id == local_root_id)
    return ordered
