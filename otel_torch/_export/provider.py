"""The application's own `TracerProvider` as a destination. Only its worker's thread calls into it."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.resources import SERVICE_NAME, Resource
from opentelemetry.sdk.trace import Tracer, TracerProvider
from opentelemetry.sdk.trace.id_generator import IdGenerator
from opentelemetry.sdk.trace.sampling import ALWAYS_ON

from otel_torch._common import names
from otel_torch._common.faults import warn_once
from otel_torch._common.pacing import Pacer
from otel_torch._common.spans import Batch, FinishedSpan, ProcessResource, all_attributes
from otel_torch._common.version import __version__
from otel_torch._export.counters import DELIVERED, Dropped
from otel_torch._export.encoding.non_finite import all_finite_or_text
from otel_torch._export.encoding.sdk_spans import link_to, status_of
from otel_torch._export.sampling import TraceSampler, parent_context
from otel_torch._export.sink import ExportResult, Sink

# A batch processor holds 2,048 spans by default, and silently drops the oldest. After this many of ours we
# wait until it has exported them, which leaves half of its queue for the application's own spans.
_FLUSH_EVERY = 1024
_ESSENTIAL = (names.RANK, names.NODE_ID, names.STEP, names.KIND, names.CLOCK)


class _GivenIds(IdGenerator):
    trace_id = span_id = 0

    def generate_trace_id(self) -> int:
        return self.trace_id

    def generate_span_id(self) -> int:
        return self.span_id


class ProviderSink(Sink):
    name = "provider"

    def __init__(self, provider: TracerProvider, override_service_name: bool) -> None:
        self.sampler = TraceSampler(provider.sampler)
        self._provider = provider
        self._override_service_name = override_service_name
        self._ids = _GivenIds()
        self._unflushed = 0

    def write(self, batches: Sequence[Batch], pacer: Pacer) -> Iterator[ExportResult]:
        tracers = {source: self._tracer(source) for source in {batch.source for batch in batches}}
        for batch in batches:
            failed = 0
            for span in pacer.paced(batch.spans):
                try:
                    self._replay(tracers[batch.source], span, batch)
                except Exception as error:
                    failed += 1
                    warn_once("a processor of the tracer provider raised %s", type(error).__name__)
                self._unflushed += 1
                if self._unflushed >= _FLUSH_EVERY:
                    self.flush()
            yield ExportResult(len(batch.spans) - failed, DELIVERED)
            yield ExportResult(failed, Dropped.EXPORT_FAILED)

    def flush(self) -> None:
        if self._unflushed:
            self._unflushed = 0
            try:
                self._provider.force_flush()
            except Exception as error:
                warn_once("flushing the tracer provider raised %s", type(error).__name__)

    def _tracer(self, source: ProcessResource) -> trace.Tracer:
        """The API cannot choose a span's ids, so a copy of the provider's tracer gets our generator."""
        tracer = copy.copy(self._provider.get_tracer(names.SCOPE, __version__))
        if isinstance(tracer, Tracer):
            tracer.id_generator = self._ids
            tracer.sampler = ALWAYS_ON  # the provider's own has already decided, for the whole trace
            if self._override_service_name:
                tracer.resource = tracer.resource.merge(
                    Resource({SERVICE_NAME: source.resource[SERVICE_NAME]})
                )
        return tracer

    def _replay(self, tracer: trace.Tracer, span: FinishedSpan, batch: Batch) -> None:
        self._ids.trace_id, self._ids.span_id = batch.trace_id, span.span_id
        attributes = all_finite_or_text(all_attributes(span, batch))
        started = tracer.start_span(
            span.template.name,
            parent_context(batch.trace_id, span.parent_id, True) if span.parent_id else Context(),
            span.template.span_kind,
            attributes,
            [
                link_to(link.trace_id, link.span_id, all_finite_or_text(link.attributes))
                for link in span.links
            ],
            span.start + batch.wall_offset,
        )
        if getattr(started, "dropped_attributes", 0):
            # Over the limit, older SDKs drop the first attributes, which are those that analysis needs.
            started.set_attributes({key: attributes[key] for key in _ESSENTIAL if key in attributes})
        for event in span.events:
            started.add_event(
                event.name, all_finite_or_text(event.attributes), event.time + batch.wall_offset
            )
        if span.status is not trace.StatusCode.UNSET:
            started.set_status(status_of(span))
        started.end(span.end + batch.wall_offset)
