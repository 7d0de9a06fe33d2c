"""Gives each stack sample its step and phase, and puts the samples on spans. The pipeline thread runs it."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections import deque
from operator import attrgetter

from otel_torch._common import names, stack_tree
from otel_torch._common.attributes import clean_text
from otel_torch._common.names import Kind, Phase
from otel_torch._common.spans import FinishedSpan, Value
from otel_torch._common.stack_tree import (
    BETWEEN_STEPS,
    LOADER_WORKERS,
    MAX_SAMPLES,
    NO_SPAN,
    OTHER_THREADS,
    WAITING,
    Frame,
    Sample,
    Stack,
)
from otel_torch._common.user_code import is_library

_TIME = attrgetter("time")
# Of a step's distinct stacks, the rarer ones count only towards their phase.
_MOST_STACKS = 8
# A span gets `code.*` attributes if one line holds half of its time, and at least this much.
_SLOW_MS = 25
# A device that is less far behind than this is keeping up.
_LAG_NS = 1_000_000


class StepStacks:
    def __init__(self, incoming: deque[Sample]) -> None:
        self._incoming = incoming
        self._samples: list[Sample] = []

    def attribute(self, spans: list[FinishedSpan]) -> None:
        """Take some of a step's spans, children first. As in the report, a phase outranks a user's span."""
        while self._incoming:
            insort(self._samples, self._incoming.popleft(), key=_TIME)
        del self._samples[:-MAX_SAMPLES]
        if not spans or not self._samples:
            return
        if self._samples[0].time > spans[-1].end and spans[-1].stream is None:
            return  # most short steps have no sample
        for span in spans:
            if (kind := span.template.kind) == Kind.PHASE and span.stream is not None:
                self._mark_waiting(span.host_start, span.start - _LAG_NS)
                self._mark_waiting(span.host_end, span.end - _LAG_NS)
            if kind in (Kind.PHASE, Kind.PAUSE, Kind.USER):
                for sample in self._within(span):
                    if sample.root == NO_SPAN or not (sample.is_settled or kind == Kind.USER):
                        sample.root, sample.is_settled = span.template.name, kind != Kind.USER

    def name_slow_line(self, spans: list[FinishedSpan]) -> None:
        """Of spans that have been through `attribute`, replace the slowest by one that names its line."""
        if spans[-1].template.kind == Kind.RANK and spans[-1].end - spans[-1].start < _SLOW_MS * 1e6:
            return  # so short a step has no slow span
        most, slowest = float(_SLOW_MS), None
        for index, span in enumerate(spans):
            length, kind = (span.end - span.start) / 1e6, span.template.kind
            if length > most and kind in (Kind.PHASE, Kind.USER, Kind.RANK) and not _waits(span, spans):
                root = NO_SPAN if kind == Kind.RANK else span.template.name
                frame, ms = _busiest_line(self._within(span), root)
                if min(ms, length) > max(most, length / 2):
                    most, slowest = min(ms, length), (index, frame)
        if slowest is not None:
            index, (function, line, file) = slowest
            code: dict[str, Value] = {
                names.CODE_FUNCTION: function,
                names.CODE_FILE: file,
                names.CODE_LINE: line,
            }
            spans[index] = spans[index]._replace(attributes={**code, **(spans[index].attributes or {})})

    def take(self, rank_span: FinishedSpan) -> list[Sample]:
        """The samples of a step that has ended, with those since the step before. They are then forgotten."""
        samples = self._between(0, rank_span.host_end or rank_span.end)
        del self._samples[: len(samples)]
        for sample in samples:
            if sample.time < (rank_span.host_start or rank_span.start) and not sample.is_settled:
                sample.root = BETWEEN_STEPS
        return samples

    def _mark_waiting(self, start: int, end: int) -> None:
        """While the device has earlier work to do, nothing that the host does holds it up."""
        for sample in self._between(start, end) if start < end else ():
            if sample.root not in (LOADER_WORKERS, OTHER_THREADS):
                sample.stack = *(frame for frame in sample.stack if frame.file), WAITING

    def _within(self, span: FinishedSpan) -> list[Sample]:
        return self._between(span.host_start or span.start, span.host_end or span.end)

    def _between(self, start: int, end: int) -> list[Sample]:
        samples = self._samples
        return samples[bisect_left(samples, start, key=_TIME) : bisect_left(samples, end, key=_TIME)]


def as_attributes(samples: list[Sample]) -> dict[str, Value]:
    times: dict[Stack, float] = {}
    for sample in samples:
        stack = Frame(sample.root), *sample.stack
        times[stack] = times.get(stack, 0) + sample.ms
    for stack in sorted(times, key=times.__getitem__, reverse=True)[_MOST_STACKS:]:
        rest = times.pop(stack)
        times[stack[:1]] = times.get(stack[:1], 0) + rest
    return {names.STACKS: clean_text(stack_tree.as_text(times))} if times else {}


def _waits(span: FinishedSpan, spans: list[FinishedSpan]) -> bool:
    """DDP waits for its peers in C++, under the line that called `backward`, so no stack shows it."""
    return span.template.name == Phase.BACKWARD and any(
        call.template.kind == Kind.COLLECTIVE
        and call.parent_id == span.span_id
        and 2 * (call.end - call.start) > span.end - span.start
        for call in spans
    )


def _busiest_line(samples: list[Sample], root: str) -> tuple[Frame, float]:
    if root == Phase.DATA and any(sample.root == LOADER_WORKERS for sample in samples):
        root = LOADER_WORKERS
    times = {Frame(""): 0.0}
    for sample in samples:
        if sample.root == root and sample.stack and sample.stack[-1].file:
            own = [frame for frame in sample.stack if not is_library(frame.file)] or sample.stack
            times[own[-1]] = times.get(own[-1], 0) + sample.ms
    return max(times.items(), key=lambda item: item[1])
