"""Sends the metrics by OTLP, through a meter provider of our own.

The SDK's periodic reader and exporters would restart in forked loader workers, draw on the global `random`
generator and delay the exit. So one thread of ours collects and posts. The totals are cumulative, so a
request that fails needs no retry: the next one holds all that it held.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from otel_torch._common import names
from otel_torch._common.faults import report_fault, warn_once
from otel_torch._common.names import Kind
from otel_torch._common.spans import Batch, ProcessResource
from otel_torch._common.version import __version__
from otel_torch._common.waiting import Event
from otel_torch._export.metrics.exemplars import private_draws
from otel_torch._export.otlp.client import Client, RetryableError
from otel_torch._export.otlp.endpoint import Endpoint
from otel_torch._export.threads import seconds_until, start_thread

if TYPE_CHECKING:
    from opentelemetry.metrics import Meter, MeterProvider

_INTERVAL = "OTEL_METRIC_EXPORT_INTERVAL"
_DEFAULT_INTERVAL_MS = 15_000
_LONGEST_EXIT_WAIT_S = 1.0
# These would make new series at every restart.
_OF_ONE_PROCESS = ("process.pid", names.RUN_ATTEMPT)
_OF_TRAINING = (Kind.RANK, Kind.STALL)


class MetricsSender:
    """The pipeline thread calls `observe`. The sending thread only reads what that sets."""

    def __init__(self, endpoint: Endpoint) -> None:
        # Imported now, because a fork during an import on another thread can hang the child.
        import opentelemetry.exporter.otlp.proto.common.metrics_encoder
        import opentelemetry.sdk.metrics.export  # noqa: F401

        self.provider: MeterProvider | None = None
        self._client, self._interval_s = Client(endpoint), _interval_ms() / 1000
        self._source: ProcessResource | None = None
        self._reader: Any = None
        self._stalled_at: int | None = None
        self._closing = Event()
        self._thread: threading.Thread | None = None

    def observe(self, batch: Batch) -> None:
        """Starts once the process is seen to train. A loader's worker would write to its parent's series."""
        for span in batch.spans:
            if span.template.kind == Kind.STALL:
                self._stalled_at = span.end
            elif self._stalled_at is not None and span.end > self._stalled_at:
                self._stalled_at = None
        if self.provider or any(span.template.kind in _OF_TRAINING for span in batch.spans):
            self._source = batch.source
            self.provider = self.provider or self._start(batch.source)

    def close(self, deadline: float) -> None:
        self._closing.set()
        if self._thread is not None:
            self._thread.join(min(_LONGEST_EXIT_WAIT_S, seconds_until(deadline)))

    def abandon(self) -> None:
        self._client.transport.abandon()

    def _start(self, source: ProcessResource) -> MeterProvider:
        from opentelemetry.sdk.metrics import MeterProvider
        from opentelemetry.sdk.metrics.export import InMemoryMetricReader

        self._reader = InMemoryMetricReader()
        provider = MeterProvider([self._reader], _resource(source), shutdown_on_exit=False)
        meter = provider.get_meter(names.SCOPE, __version__)
        self._add_flag(meter, "torch.running", "1 until tracing ends", lambda: not self._closing.is_set())
        self._add_flag(meter, "torch.stalled", "1 during a stall", lambda: self._stalled_at is not None)
        self._thread = start_thread("metrics", self._work)
        return provider

    def _add_flag(self, meter: Meter, name: str, description: str, read: Callable[[], bool]) -> None:
        from opentelemetry.metrics import Observation

        def observe(_options: object) -> list[Observation]:
            assert self._source is not None
            return [Observation(int(read()), {names.RANK: self._source.rank})]

        meter.create_observable_gauge(name, [observe], description=description)

    def _work(self) -> None:
        try:
            while not self._closing.wait(self._interval_s):
                self._send()
            self._send()
        except Exception:
            report_fault("sending metrics")
        finally:
            self._client.close()

    def _send(self) -> None:
        with private_draws:
            data = self._reader.get_metrics_data()
        assert self._source is not None
        outcome = self._client.deliver(_encoded(data, self._source), 1, self._give_up)
        for problem in outcome.problems.values() if outcome else ():
            self._warn(problem)

    def _give_up(self, error: RetryableError) -> bool:
        self._warn(error.problem)
        return False

    def _warn(self, problem: str) -> None:
        warn_once("cannot send metrics to %s (%s); training goes on", self._client.endpoint.url, problem)


def _resource(source: ProcessResource) -> Any:
    from opentelemetry.sdk.resources import Resource

    lasting: Any = {key: value for key, value in source.resource.items() if key not in _OF_ONE_PROCESS}
    return Resource({**lasting, "service.instance.id": f"{source.run_id}/{source.rank}"})


def _encoded(data: Any, source: ProcessResource) -> bytes:
    """Prometheus keeps a resource's attributes apart from its series, so each point names the run too."""
    from opentelemetry.exporter.otlp.proto.common.metrics_encoder import encode_metrics

    request = encode_metrics(data)
    for scope in (scope for part in request.resource_metrics for scope in part.scope_metrics):
        for metric in scope.metrics:
            for point in getattr(metric, metric.WhichOneof("data") or "gauge").data_points:
                point.attributes.add(key=names.RUN_ID).value.string_value = source.run_id
    return request.SerializeToString()


def _interval_ms() -> int:
    if (text := os.environ.get(_INTERVAL, "").strip()).isdecimal() and 0 < int(text) < 2**31:
        return int(text)
    if text:
        warn_once("%s accepts milliseconds above 0, not %r; ignoring it", _INTERVAL, text)
    return _DEFAULT_INTERVAL_MS
