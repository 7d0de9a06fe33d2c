"""Gathers finished spans by trace, and says when they are ready. Only the pipeline thread runs it."""

from __future__ import annotations

from collections.abc import Callable
from time import monotonic_ns

from otel_torch._common.faults import report_fault
from otel_torch._common.pacing import Pacer
from otel_torch._export.counters import Dropped
from otel_torch._pipeline.batch_builder import BatchBuilder
from otel_torch._pipeline.trace_buffer import DeviceTimes, TraceBuffer
from otel_torch._recording.device import device_clock
from otel_torch._recording.live_span import LiveSpan, Trace
from otel_torch._steps.reader import LogReader

# A finished span waits this long for the rest of its trace, so that most traces leave in one piece.
_PATIENCE_NS = 2_000_000_000
# How long spans wait for the ranks to meet, which gives them their run and their folder.
_MEETING_PATIENCE_NS = 30_000_000_000
# The most spans that wait for either of those.
_MAX_WAITING = 10_000
# Spans that are handled between two chances for the training thread to run.
_PIECE = 128
# Stands for the buffer of a trace that had only one span, in case another comes late.
_RELEASED = TraceBuffer()


class TraceAssembler:
    def __init__(
        self, reader: LogReader, builder: BatchBuilder, pacer: Pacer, drop: Callable[[int, str], None]
    ) -> None:
        self._reader = reader
        self._builder = builder
        self._pacer = pacer
        self._drop = drop
        self._open: list[LiveSpan] = []
        self._active: dict[Trace, TraceBuffer] = {}
        self._meet_by: int | None = monotonic_ns() + _MEETING_PATIENCE_NS

    def collect(self, flushing: bool) -> bool:
        """Take in what has finished, and release what is ready: with `flushing`, all that can be.

        False if the log could not be read to its end.
        """
        reader, placer = self._reader, self._reader.placer
        self._pacer.hurry = flushing or reader.is_behind
        device_clock.poll()
        read_at = monotonic_ns()
        is_whole = reader.catch_up(self._pacer)
        reader.pin_overdue(everything=flushing)

        for buffer in self._active.values():
            if unresolved := buffer.unresolved:
                buffer.unresolved = []
                for span in unresolved:
                    self._resolve(span, buffer)
                self._pacer.maybe_yield()
        spans, self._open = self._open, []
        spans += [placer.queue.popleft() for _ in range(len(placer.queue))]
        for start in range(0, len(spans), _PIECE):
            self._take(spans[start : start + _PIECE], read_at)
            self._pacer.maybe_yield()
        del spans
        if dropped := placer.take_dropped():
            self._drop(dropped, Dropped.OVERLOADED)

        if self._knows_its_run(read_at) or flushing:
            self._release_ready(read_at, flushing)
        return is_whole

    def awaits_device(self, finished_before: int) -> bool:
        return any(s.end_ns <= finished_before for buffer in self._active.values() for s in buffer.unresolved)

    def give_up(self, reason: str) -> None:
        """Leave the spans that wait for the device with the host's times."""
        for buffer in self._active.values():
            for span in buffer.unresolved:
                device_clock.give_up(span.device_times, reason)
            buffer.ready += buffer.unresolved
            buffer.unresolved = ()

    def hand_back_open_spans(self) -> None:
        """For the pipeline that takes over when the settings change."""
        self._reader.placer.queue.extendleft(reversed(self._open))
        self._open = []

    def _take(self, spans: list[LiveSpan], read_at: int) -> None:
        for span in spans:
            end, trace = span.end_ns, span.trace
            # One that ended while the log was being read may have children that are still in the log.
            if not end or read_at < end <= monotonic_ns():
                self._open.append(span)
                continue
            assert trace is not None
            buffer: TraceBuffer | None = trace.buffer
            if buffer is None:
                if trace.size == 1 and self._meet_by is None and self._builder.add_alone(trace, span):
                    trace.buffer = _RELEASED
                    continue
                buffer = trace.buffer = TraceBuffer()
            elif buffer is _RELEASED:
                buffer = trace.buffer = TraceBuffer()
                buffer.closed = buffer.root_released = True
            if not buffer.since:
                buffer.since, self._active[trace] = end, buffer
            if span.span_id == trace.local_root_id:
                buffer.closed = True
            if span.start_mark is None:
                buffer.ready.append(span)
            else:
                span.device_times = DeviceTimes(
                    span.start_ns, end, span.start_mark, span.end_mark, span.attributes
                )
                self._resolve(span, buffer)

    @staticmethod
    def _resolve(span: LiveSpan, buffer: TraceBuffer) -> None:
        if device_clock.resolve(span.device_times):
            buffer.ready.append(span)
        elif isinstance(buffer.unresolved, list):
            buffer.unresolved.append(span)
        else:
            buffer.unresolved = [span]

    def _release_ready(self, now: int, flushing: bool) -> None:
        for trace, buffer in list(self._active.items()):
            if buffer.closed and buffer.unresolved:
                continue  # the device is nearly there, and the clock gives up on one that hangs
            is_patient = not flushing and now - buffer.since <= _PATIENCE_NS
            if is_patient and buffer.closed and trace.values and not trace.values.is_complete:
                continue
            if not is_patient or buffer.closed or len(buffer.ready) > _MAX_WAITING:
                spans, buffer.ready = buffer.ready, []
                try:
                    self._builder.add(trace, buffer, spans, flushing)
                except Exception:
                    self._drop(len(spans), Dropped.FAULT)
                    report_fault("assembling a trace")
                buffer.since = now
                if not (buffer.unresolved or buffer.held or buffer.folds):
                    buffer.since = 0
                    del self._active[trace]
                self._pacer.maybe_yield()

    def _knows_its_run(self, now: int) -> bool:
        if self._meet_by is None or not self._active:
            return True
        waiting = sum(buffer.size() for buffer in self._active.values())
        if self._reader.tracer.identity.settled or now > self._meet_by or waiting > _MAX_WAITING:
            self._meet_by = None
        return self._meet_by is None
