"""Metrics for every step, sampled or not, through the application's meter provider or our own.

The pipeline thread calls `observe`. The provider's readers ask for the counts of spans on their own threads.
docs/reference/spans.md describes each instrument; the names are public.
"""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from opentelemetry import trace
from opentelemetry.context import Context

from otel_torch._common import names
from otel_torch._common.faults import report_fault
from otel_torch._common.names import Kind
from otel_torch._common.spans import Attributes, Batch, FinishedSpan, Value
from otel_torch._common.step_work import work_of
from otel_torch._common.version import __version__
from otel_torch._config.settings import Settings
from otel_torch._export.metrics.exemplars import private_draws
from otel_torch._export.metrics.sender import MetricsSender
from otel_torch._export.metrics.span_counts import SpanCounts, counts_for
from otel_torch._export.otlp.endpoint import resolve_metrics_endpoint

if TYPE_CHECKING:
    from opentelemetry.metrics import Meter, MeterProvider

PHASE, MEMORY = "torch.phase", "torch.memory.kind"

# From 1 ms to 700 s. Phases have fewer buckets, since each bucket of each phase is a series to store.
_STEP_BUCKETS = [float(f"{first}e{power}") for power in range(-3, 3) for first in (1, 1.5, 2, 3, 5, 7)]
_PHASE_BUCKETS = [float(f"{first}e{power}") for power in range(-4, 3) for first in (1, 2, 5)]
# More than are ever open at once. Inference has phases but no rank span, so its oldest sums are dropped.
_MAX_OPEN_TRACES = 64
_SAMPLED = trace.TraceFlags(trace.TraceFlags.SAMPLED)


class Metrics:
    def __init__(
        self, settings: Settings, stats: Callable[[], dict[str, Any]], readings: Callable[[], Attributes]
    ) -> None:
        self._given, self._is_asked_to_send = settings.meter_provider, bool(settings.metrics_endpoint)
        self._stats, self._readings = stats, readings
        endpoint = resolve_metrics_endpoint(settings)
        self._sender = endpoint and MetricsSender(endpoint)
        self._meters: dict[MeterProvider, tuple[_Instruments, SpanCounts]] = {}
        self._closed = False

    def observe(self, batch: Batch) -> None:
        if self._closed:
            return
        try:
            for provider in self._providers(batch):
                if provider not in self._meters:
                    meter = provider.get_meter(names.SCOPE, __version__)
                    self._meters[provider] = _Instruments(meter), counts_for(meter)
                instruments, counts = self._meters[provider]
                counts.attach(self._stats, batch.source.rank)
                with private_draws:
                    instruments.record(batch)
                    instruments.record_memory(self._readings(), batch.source.rank)
        except Exception:
            self._closed = True
            report_fault("recording metrics")

    def close(self, deadline: float) -> None:
        """Call once delivery has stopped. The provider's last collection then has the final counts."""
        self._closed = True
        for _, counts in list(self._meters.values()):
            counts.detach(self._stats)
        if self._sender:
            self._sender.close(deadline)

    def abandon(self) -> None:
        """Called in a forked child."""
        if self._sender:
            self._sender.abandon()

    def _providers(self, batch: Batch) -> list[MeterProvider]:
        """An application's provider reads the standard variables too, so by those alone we send no copy."""
        applications = self._given or _global_provider()
        if self._sender and (self._is_asked_to_send or self._sender.provider or not applications):
            self._sender.observe(batch)
        return [provider for provider in (applications, self._sender and self._sender.provider) if provider]


class _PhaseTimes:
    """One trace's time in each phase. A phase inside another, as in an optimizer's closure, counts once."""

    def __init__(self) -> None:
        self.by_name: Counter[str] = Counter()
        self._by_parent: Counter[int] = Counter()

    def add(self, span: FinishedSpan) -> None:
        duration = span.end - span.start
        self.by_name[span.template.name] += max(0, duration - self._by_parent.pop(span.span_id, 0))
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
        self._counts = {
            names.SAMPLES: meter.create_counter(names.SAMPLES, "{sample}", "Samples trained on"),
            names.TOKENS: meter.create_counter(names.TOKENS, "{token}", "Tokens trained on"),
            names.FLOPS: meter.create_counter(names.FLOPS, "{flop}", "The model's floating-point operations"),
        }
        self._mfu = meter.create_gauge("torch.mfu", "1", "Model FLOPs utilisation in the latest step")
        self._used = meter.create_gauge("torch.memory.used", "By", "Memory that the rank holds")
        self._free = meter.create_gauge("torch.memory.free", "By", "Memory that is left to it")
        self._readings: Attributes | None = None
        self._open: dict[int, _PhaseTimes] = {}

    def record(self, batch: Batch) -> None:
        """Spans are added up first, because a measurement costs the SDK as much as several spans cost us."""
        rank_span = None
        collectives: dict[tuple[Value, Value | None], list[int]] = {}
        for span in batch.spans:
            kind = span.template.kind
            if kind == Kind.PHASE:
                self._phases_of(batch.trace_id).add(span)
            elif kind == Kind.RANK:
                rank_span = span
            elif kind == Kind.COLLECTIVE:
                merged: Any = {**span.template.attributes, **(span.attributes or {})}
                key = merged.get(names.COLLECTIVE_OP, span.template.name), merged.get(names.TIMING)
                sums = collectives.setdefault(key, [0, 0, 0])
                sums[0] += 1
                sums[1] += merged.get(names.COLLECTIVE_BYTES, 0)
                sums[2] += span.end - span.start

        rank = {names.RANK: batch.source.rank}
        for (op, timing), (calls, size, duration) in collectives.items():
            attributes: Attributes = {**rank, names.COLLECTIVE_OP: op}
            self._calls.add(calls, attributes)
            self._io.add(size, attributes)
            self._time.add(duration / 1e9, {**attributes, names.TIMING: timing} if timing else attributes)
        if rank_span is not None:
            self._record_pass(batch, rank_span, rank)

    def record_memory(self, readings: Any, rank: int) -> None:
        """Once for each set of readings, which come about a second apart."""
        if readings is self._readings:
            return
        self._readings, allocated = readings, readings.get(names.DEVICE_ALLOCATED_BYTES)
        figures = {"host": (readings.get(names.HOST_BYTES), readings.get(names.HOST_FREE_BYTES))}
        if allocated is not None:
            figures["device"] = allocated, readings[names.DEVICE_LIMIT_BYTES] - allocated
        for kind, sizes in figures.items():
            for gauge, size in zip((self._used, self._free), sizes, strict=True):
                if size is not None:
                    gauge.set(size, {names.RANK: rank, MEMORY: kind})

    def _record_pass(self, batch: Batch, rank_span: FinishedSpan, rank: Attributes) -> None:
        phases = self._open.pop(batch.trace_id, None)
        kind = str(rank_span.template.attributes[names.PASS])
        if kind not in self._passes:
            return
        exemplar = _exemplar_context(batch.trace_id, rank_span.span_id) if batch.sampled else None
        self._passes[kind].record((rank_span.end - rank_span.start) / 1e9, rank, exemplar)
        for name, duration in phases.by_name.items() if phases else ():
            self._phase.record(duration / 1e9, {**rank, names.PASS: kind, PHASE: name}, exemplar)
        if kind == Kind.STEP:
            work = work_of(rank_span)
            for name, count in work.counts.items():
                self._counts[name].add(count * work.share, rank)
            if work.ideal_ns is not None and rank_span.end > rank_span.start:
                self._mfu.set(work.ideal_ns / (rank_span.end - rank_span.start), rank)

    def _phases_of(self, trace_id: int) -> _PhaseTimes:
        phases = self._open.get(trace_id)
        if phases is None:
            if len(self._open) >= _MAX_OPEN_TRACES:
                del self._open[next(iter(self._open))]
            phases = self._open[trace_id] = _PhaseTimes()
        return phases


def _exemplar_context(trace_id: int, span_id: int) -> Context:
    span = trace.NonRecordingSpan(trace.SpanContext(trace_id, span_id, False, _SAMPLED))
    return trace.set_span_in_context(span, Context())


def _global_provider() -> MeterProvider | None:
    """The application's global SDK provider, if any. It imports nothing: having one imports the SDK."""
    sdk_class = getattr(sys.modules.get("opentelemetry.sdk.metrics"), "MeterProvider", None)
    if sdk_class is None:
        return None
    provider: MeterProvider = sys.modules["opentelemetry.metrics"].get_meter_provider()
    return provider if isinstance(provider, sdk_class) else None
