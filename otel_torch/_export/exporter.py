"""Any `SpanExporter` as a destination. Only its worker's thread calls it, so calls never overlap."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterator, Sequence

from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult

from otel_torch._common.faults import warn_once
from otel_torch._common.pacing import Pacer
from otel_torch._common.spans import Batch
from otel_torch._export.counters import DELIVERED, Dropped
from otel_torch._export.encoding.limits import Limits
from otel_torch._export.encoding.sdk_spans import readable_span
from otel_torch._export.sink import ExportResult, Sink

# What exporters get from the SDK's batch processor at most.
_EXPORT_SIZE = 512
# Where the stock OTLP/HTTP exporter has kept its pool of connections, from release to release.
_CONNECTION_POOLS = ("_session", "_client._transport")


class ExporterSink(Sink):
    name = "exporter"
    _forked = False

    def __init__(self, exporter: SpanExporter, limits: Limits, owned: bool = False) -> None:
        """An exporter that is not `owned` is the application's, and is never shut down."""
        self._exporter = exporter
        self._limits = limits
        self._owned = owned
        self._inherited = ExporterSink._forked and not owned

    def write(self, batches: Sequence[Batch], pacer: Pacer) -> Iterator[ExportResult]:
        if self._inherited:
            self._inherited = False
            self._drop_connections()
        resources = {source: Resource(source.resource) for source in {batch.source for batch in batches}}
        spans = []
        for batch in batches:
            for span in pacer.paced(batch.spans):
                spans.append(readable_span(span, batch, resources[batch.source], self._limits))
                if len(spans) == _EXPORT_SIZE:
                    yield self._export(spans)
                    spans = []
        if spans:
            yield self._export(spans)

    def flush(self) -> None:
        self._call("force_flush")

    def close(self, deadline: float) -> None:
        self._call("shutdown" if self._owned else "force_flush")

    def abandon(self) -> None:
        ExporterSink._forked = True

    def _export(self, spans: list[ReadableSpan]) -> ExportResult:
        if self._call("export", spans) is not SpanExportResult.FAILURE:
            return ExportResult(len(spans), DELIVERED)
        warn_once("%s failed to export spans; they are counted as dropped", type(self._exporter).__name__)
        return ExportResult(len(spans), Dropped.EXPORT_FAILED)

    def _call(self, method: str, *arguments: object) -> object:
        try:
            return getattr(self._exporter, method)(*arguments) if hasattr(self._exporter, method) else None
        except Exception as error:
            # The message is left out, because it may hold a URL with credentials.
            warn_once("%s.%s raised %s", type(self._exporter).__name__, method, type(error).__name__)
            return SpanExportResult.FAILURE

    def _drop_connections(self) -> None:
        """In a forked child, the stock exporter would otherwise write on the parent's connection."""
        if type(self._exporter).__module__.startswith("opentelemetry.exporter.otlp.proto.http"):
            for path in _CONNECTION_POOLS:
                with contextlib.suppress(AttributeError):
                    operator.attrgetter(path)(self._exporter).close()
