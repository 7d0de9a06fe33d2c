"""Adds up every finished span, in constant memory, for a process's timing table."""

from __future__ import annotations

import threading
from collections import Counter, deque
from collections.abc import Iterable
from math import exp, log

from opentelemetry.trace import SpanKind

from otel_torch._common import names
from otel_torch._common.names import Fallback, Kind, Phase
from otel_torch._common.spans import Batch, FinishedSpan, SpanTemplate
from otel_torch._common.step_work import work_of
from otel_torch._pipeline.summary import EXPECTED, Row, Summary

# Durations fall in bins 2% wide, so a quantile is within 1%, and a row never has more than 2,000 bins.
_BINS_PER_E = 1 / log(1.02)
# Names that hold a counter or an id must not grow the table for ever.
_MAX_ROWS = 500
# Counting this many takes about a quarter of a millisecond.
_MAX_UNCOUNTED = 1024
_OVERFLOW = "(other names)"
_MAX_UNPLACED = 4096
_MFU = "mfu"


class _Tally:
    def __init__(self) -> None:
        self.calls = self.total_ns = self.children_ns = self.host_less_device_ns = 0
        # Time before the first step or after the last, which is no part of a share.
        self.outside_ns = 0
        self.on_device = self.is_rank = False
        self.bins: Counter[int] = Counter()
        # Durations that are not in the figures above yet. Many at once are counted far faster than one by
        # one.
        self.recent: list[int] = []

    def count_recent(self) -> None:
        if recent := self.recent:
            calls, total_ns, bins = self.calls + len(recent), self.total_ns + sum(recent), self.bins.copy()
            bins.update([int(_BINS_PER_E * log(duration)) if duration > 0 else 0 for duration in recent])
            # All at once, since a signal's handler may cut a summary short.
            self.calls, self.total_ns, self.bins, self.recent = calls, total_ns, bins, []

    def absorb(self, other: _Tally) -> None:
        self.calls += other.calls
        self.total_ns += other.total_ns
        self.children_ns += other.children_ns
        self.host_less_device_ns += other.host_less_device_ns
        self.on_device |= other.on_device
        self.bins.update(other.bins)

    def row(self, name: str, whole_ns: int, outside_ns: int) -> Row:
        return Row(
            name,
            self.calls,
            self.total_ns / 1e6,
            (self.total_ns - self.children_ns) / 1e6,
            self.total_ns / self.calls / 1e6,
            self._quantile_ms(0.5),
            self._quantile_ms(0.99),
            (self.total_ns - outside_ns) / max(1, whole_ns),
            (self.total_ns + self.host_less_device_ns) / 1e6 if self.on_device else None,
        )

    def _quantile_ms(self, fraction: float) -> float:
        if self.calls == 1:
            return self.total_ns / 1e6
        seen = 0
        for index in sorted(self.bins):
            seen += self.bins[index]
            if seen >= fraction * self.calls:
                break
        return exp((index + 0.5) / _BINS_PER_E) / 1e6


class _Rates:
    """Each count over the time of the steps that had it. The first step warms up, so it counts only alone."""

    def __init__(self) -> None:
        self._steps = 0
        self._sums: dict[str, tuple[float, int]] = {}

    def add(self, rank_span: FinishedSpan) -> None:
        self._steps += 1
        if self._steps == 2:
            self._sums.clear()
        counts, _, ideal_ns = work_of(rank_span)
        if ideal_ns is not None:
            counts[_MFU] = ideal_ns
        for name, count in counts.items():
            total, time = self._sums.get(name, (0, 0))
            self._sums[name] = total + count, time + rank_span.end - rank_span.start

    def per_ns(self, name: str, scale: float) -> float | None:
        total, time = self._sums.get(name, (0, 0))
        return scale * total / time if time > 0 else None


class Totals:
    """The pipeline thread adds, and any thread may take a summary."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._by_name: dict[tuple[str, str], _Tally] = {}
        self._by_template: dict[SpanTemplate, _Tally] = {}
        self._first, self._last = 2**63 - 1, 0
        self._rank = self._uncounted = 0
        self._unsupported_accelerator = False
        self._callees: dict[str, _Tally] = {}
        # From the first step's start to the end of the last step or evaluation.
        self._training: tuple[int, int] | None = None
        # Spans outside steps, until it is known how much of each lies within training.
        self._unplaced: deque[tuple[_Tally, int, int]] = deque()
        self._rates = _Rates()

    def add(self, batch: Batch) -> None:
        with self._lock:
            for span in batch.spans:
                tally = self._by_template.get(span.template) or self._tally_for(span.template)
                start, end = span.start, span.end
                tally.recent.append(end - start)
                if span.template.kind == Kind.SETUP:
                    tally.outside_ns += end - start  # even if it stays open into the first step
                elif batch.step is None:
                    self._unplaced.append((tally, start, end))
                if tally.is_rank:
                    self._add_pass(span, is_step=batch.step is not None)
                elif span.template.span_kind is SpanKind.CLIENT:
                    self._callee_of(span.template).recent.append(end - start)
                if start < self._first:
                    self._first = start
                if end > self._last:
                    self._last = end
                if span.children_ns:
                    tally.children_ns += min(span.children_ns, end - start)
                if span.stream is not None:
                    tally.on_device = True
                    tally.host_less_device_ns += span.host_end - span.host_start - (end - start)
                elif span.attributes and span.attributes.get(names.CLOCK_FALLBACK) == Fallback.UNSUPPORTED:
                    self._unsupported_accelerator = True
            while len(self._unplaced) > _MAX_UNPLACED:
                tally, start, end = self._unplaced.popleft()
                # Once training has begun, it will most likely go on.
                tally.outside_ns += end - start if self._training is None else 0
            self._uncounted += len(batch.spans)
            if self._uncounted > _MAX_UNCOUNTED:
                self._count_recent()
            self._rank = batch.source.rank

    def summary(self) -> Summary:
        with self._lock:
            self._count_recent()
            run_ns = max(0, self._last - self._first)
            start, end = self._training or (self._first, self._first + run_ns)
            outside = Counter({tally: tally.outside_ns for tally in self._by_name.values() if self._training})
            for tally, began, ended in self._unplaced:
                outside[tally] += _time_outside(began, ended, start, end)
            whole: dict[str, _Tally] = {}
            for (name, _), tally in self._by_name.items():
                whole.setdefault(name, _Tally()).absorb(tally)
                outside[whole[name]] += outside[tally]
            named = []
            for name in sorted(whole, key=lambda name: (_place(name), -whole[name].total_ns)):
                parts = [
                    (f"{name}/{part}", t) for (of, part), t in self._by_name.items() if of == name and part
                ]
                named += [(name, whole[name]), *_longest_first(parts)]
            no_span_ns = sum(t.total_ns - t.children_ns for t in self._by_name.values() if t.is_rank)
            rows, remote_calls = (
                tuple(tally.row(name, end - start, outside[tally]) for name, tally in tallies)
                for tallies in (named, _longest_first(self._callees.items()))
            )
            return Summary(
                rank=self._rank,
                run_ms=run_ns / 1e6,
                no_span_ms=no_span_ns / 1e6,
                rows=rows,
                unsupported_accelerator=self._unsupported_accelerator,
                training_ms=(end - start) / 1e6 if self._training else None,
                samples_per_s=self._rates.per_ns(names.SAMPLES, 1e9),
                tokens_per_s=self._rates.per_ns(names.TOKENS, 1e9),
                mfu=self._rates.per_ns(_MFU, 1),
                remote_calls=remote_calls,
            )

    def _add_pass(self, span: FinishedSpan, is_step: bool) -> None:
        if is_step:
            self._rates.add(span)
        elif self._training is None:
            return
        start, end = self._training or (span.start, span.end)
        start, end = self._training = min(start, span.start), max(end, span.end)
        while self._unplaced and self._unplaced[0][2] <= end:
            tally, began, ended = self._unplaced.popleft()
            tally.outside_ns += _time_outside(began, ended, start, end)

    def _callee_of(self, template: SpanTemplate) -> _Tally:
        name = str(template.attributes.get(names.RPC_CALLEE, ""))
        if name not in self._callees and len(self._callees) >= _MAX_ROWS:
            name = _OVERFLOW
        return self._callees.get(name) or self._callees.setdefault(name, _Tally())

    def _count_recent(self) -> None:
        self._uncounted = 0
        for tally in (*self._by_name.values(), *self._callees.values()):
            if tally.recent:
                tally.count_recent()

    def _tally_for(self, template: SpanTemplate) -> _Tally:
        name, part = template.name, ""
        if template.kind == Kind.RANK:
            name = str(template.attributes[names.PASS])
        elif template.kind == Kind.PHASE and name == Phase.FORWARD:
            part = str(template.attributes.get(names.MODULE_CLASS, ""))
        elif template.attributes.get(names.MODULE_PASS) == Phase.BACKWARD:
            name = f"{name} ({Phase.BACKWARD})"
        if (name, part) not in self._by_name and len(self._by_name) >= _MAX_ROWS:
            name, part = name if template.kind in (Kind.RANK, Kind.PHASE) else _OVERFLOW, ""
        if len(self._by_template) >= 4 * _MAX_ROWS:
            self._by_template.clear()
        tally = self._by_template[template] = self._by_name.setdefault((name, part), _Tally())
        tally.is_rank |= template.kind == Kind.RANK
        return tally


def _place(name: str) -> int:
    return EXPECTED.index(name) if name in EXPECTED else len(EXPECTED)


def _longest_first(tallies: Iterable[tuple[str, _Tally]]) -> list[tuple[str, _Tally]]:
    return sorted(tallies, key=lambda item: -item[1].total_ns)


def _time_outside(start: int, end: int, first: int, last: int) -> int:
    return end - start - max(0, min(end, last) - max(start, first))
