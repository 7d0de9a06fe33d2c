"""Metrics for every step, sampled or not, through the application's meter provider.

The pipeline thread calls `observe`. The provider's readers ask for the counts of spans on their own threads.
docs/existing-stacks.md describes each instrument; the names are public.
"""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from opentelemetry import trace
from opentelemetry.context import Context

from otel_torch import _names
from otel_torch._export.exemplars import private_draws
from otel_torch._export.span_counts import SpanCounts, counts_for
from otel_torch._faults import report_fault
from otel_torch._finished import Attributes, Batch, SpanData, Value
from otel_torch._names import Kind
from otel_torch._settings import Settings
from otel_torch._version import __version__

if TYPE_CHECKING:
    from opentelemetry.metrics import Meter, MeterProvider

PHASE = "torch.phase"

# From 1 ms to 700 s. A step's are closer together than a phase's, since each bucket is a series to store.
_STEP_BUCKETS = [float(f"{first}e{power}") for power in range(-3, 3) for first in (1, 1.5, 2, 3, 5, 7)]
_PHASE_BUCKETS = [float(f"{first}e{power}") for power in range(-4, 3) for first in (1, 2, 5)]
# More than have ever been seen open at once. Inference has phases but no rank span, so its sums age out.
_MAX_OPEN_TRACES = 64
_SAMPLED = trace.TraceFlags(trace.TraceFlags.SAMPLED)


class Metrics:
    def __init__(self, settings: Settings, stats: Callable[[], dict[str, Any]]) -> None:
        self._given = settings.meter_provider
        self._stats = stats
        self._instruments: _Instruments | None = None
        self._counts: SpanCounts | None = None
        self._closed = False

    def observe(self, batch: Batch) -> None:
        if self._closed:
            return
        try:
            if self._instruments is None:
                provider = self._given or _global_provider()
                if provider is None:
                    return
                meter = provider.get_meter(_names.SCOPE, __version__)
                self._instruments, self._counts = _Instruments(meter), counts_for(meter)
            assert self._counts is not None
            self._counts.follow(self._stats, batch.source.rank)
            with private_draws:
                self._instruments.record(batch)
        except Exception:
            self._closed = True
            report_fault("recording metrics")

    def close(self) -> None:
        """Call once delivery has stopped. The provider's last collection then has the final counts."""
        self._closed = True
        if self._counts is not None:
            self._counts.settle(self._stats)


class _PhaseTimes:
    """One trace's time in each phase. A phase inside another, as in an optimizer's closure, counts once."""

    def __init__(self) -> None:
        self.by_name: Counter[str] = Counter()
        self._by_parent: Counter[int] = Counter()

    def add(self, span: SpanData) -> None:
        duration = span.end - span.start
        self.by_name[span.site.name] += max(0, duration - self._by_parent.pop(span.span_id, 0))
        self._by_parent[span.parent_id] += duration


class _Instruments:
    def __init__(self, meter: Meter) -> None:
        def durations(name: str, description: str, buckets: list[float]) -> Any:
            return meter.create_histogram(name, "s", description, explicit_bucket_boundaries_advisory=buckets)

        self._passes = {
            Kind.STEP: durations("torch.step.duration", "A training step on one rank", _STEP_BUCKETS),
            Kind.EVAL: durations("torch.eval.duration", "An evaluation pass on one rank", _STEP_BUCKETS),
        }
        self._phase = durations("torch.phase.duration", "A step's or pass's time in a phase", _PHASE_BUCKETS)
        self._calls = meter.create_counter("torch.collective.calls", "{call}", "Collectives completed")
        self._io = meter.create_counter("torch.collective.io", "By", "The size of the collectives' tensors")
        self._time = meter.create_counter("torch.collective.time", "s", "Time in collectives, with waiting")
        self._open: dict[int, _PhaseTimes] = {}

    def record(self, batch: Batch) -> None:
        """Spans are added up first, because a measurement costs the SDK as much as several spans cost us."""
        top = None
        collectives: dict[tuple[Value, Value | None], list[int]] = {}
        for span in batch.spans:
            kind = span.site.kind
            if kind == Kind.PHASE:
                self._phases_of(batch.trace_id).add(span)
            elif kind == Kind.RANK:
                top = span
            elif kind == Kind.COLLECTIVE:
                said: Any = {**span.site.attributes, **(span.attributes or {})}
                key = said.get(_names.COLLECTIVE_OP, span.site.name), said.get(_names.TIMING)
                sums = collectives.setdefault(key, [0, 0, 0])
                sums[0] += 1
                sums[1] += said.get(_names.COLLECTIVE_BYTES, 0)
                sums[2] += span.end - span.start

        rank = {_names.RANK: batch.source.rank}
        for (op, timing), (calls, size, duration) in collectives.items():
            attributes: Attributes = {**rank, _names.COLLECTIVE_OP: op}
            self._calls.add(calls, attributes)
            self._io.add(size, attributes)
            self._time.add(duration / 1e9, {**attributes, _names.TIMING: timing} if timing else attributes)
        if top is not None:
            self._record_pass(batch, top, rank)

    def _record_pass(self, batch: Batch, top: SpanData, rank: Attributes) -> None:
        phases = self._open.pop(batch.trace_id, None)
        kind = str(top.site.attributes[_names.PASS])
        if kind not in self._passes:
            return
        exemplar = _leading_to(batch.trace_id, top.span_id) if batch.sampled else None
        self._passes[kind].record((top.end - top.start) / 1e9, rank, exemplar)
        for name, duration in phases.by_name.items() if phases else ():
            self._phase.record(duration / 1e9, {**rank, _names.PASS: kind, PHASE: name}, exemplar)

    def _phases_of(self, trace_id: int) -> _PhaseTimes:
        phases = self._open.get(trace_id)
        if phases is None:
            if len(self._open) >= _MAX_OPEN_TRACES:
                del self._open[next(iter(self._open))]
            phases = self._open[trace_id] = _PhaseTimes()
        return phases


def _leading_to(trace_id: int, span_id: int) -> Context:
    span = trace.NonRecordingSpan(trace.SpanContext(trace_id, span_id, False, _SAMPLED))
    return trace.set_span_in_context(span, Context())


def _global_provider() -> MeterProvider | None:
    """An application that has made one has imported the SDK."""
    sdk_class = getattr(sys.modules.get("opentelemetry.sdk.metrics"), "MeterProvider", None)
    if sdk_class is None:
        return None
    provider: MeterProvider = sys.modules["opentelemetry.metrics"].get_meter_provider()
    return provider if isinstance(provider, sdk_class) else None
