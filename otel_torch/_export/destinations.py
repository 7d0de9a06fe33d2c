"""Chooses the destinations from the settings, the standard variables and the application's provider."""

from __future__ import annotations

import os
from collections.abc import Callable
from importlib.metadata import entry_points

from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SpanExporter

from otel_torch._common.faults import warn_once
from otel_torch._config.settings import Settings
from otel_torch._export.counters import ExportCounters
from otel_torch._export.encoding.limits import Limits
from otel_torch._export.exporter import ExporterSink
from otel_torch._export.files import FileSink
from otel_torch._export.otlp.endpoint import GRPC, HTTP, resolve_endpoint, standard_endpoint
from otel_torch._export.otlp.sink import OtlpSink
from otel_torch._export.provider import ProviderSink
from otel_torch._export.sampling import sampler_from_environment
from otel_torch._export.sink import Sink

_OTLP_EXPORTERS = {"otlp": None, "otlp_proto_http": HTTP, "otlp_proto_grpc": GRPC}


class Destinations:
    """`chosen` holds a sink and its counters for each. Nothing is opened until spans come."""

    def __init__(self, settings: Settings) -> None:
        if not isinstance(settings.tracer_provider, TracerProvider | None):
            given = type(settings.tracer_provider).__name__
            raise TypeError(f"tracer_provider accepts an opentelemetry.sdk.trace.TracerProvider, not {given}")
        self.chosen: list[tuple[Sink, ExportCounters]] = []
        self._settings = settings
        self.directory = settings.directory or settings.default_directory
        self._limits = Limits.from_environment()
        self._sampler = sampler_from_environment()
        self._awaits_provider = False
        if settings.endpoint:
            self._add_otlp()
        if settings.directory:
            self._add_files()
        if settings.exporter is not None:
            self._add_exporter(settings.exporter, owned=False)
        if settings.tracer_provider is not None:
            self.chosen.append((self._provider_sink(settings.tracer_provider), ExportCounters()))
        if not self.chosen:
            self._add_default()

    def late_provider(self) -> Sink | None:
        """A sink to replace the default one, the first time that the application has a global provider."""
        if self._awaits_provider and isinstance(provider := trace.get_tracer_provider(), TracerProvider):
            self._awaits_provider = False
            return self._provider_sink(provider)
        return None

    def _add_default(self) -> None:
        listed = os.environ.get("OTEL_TRACES_EXPORTER", "").split(",")
        names = list(dict.fromkeys(name.strip() for name in listed if name.strip()))
        if "none" in map(str.lower, names):
            return
        self._awaits_provider = True
        if provider := self.late_provider():
            self.chosen.append((provider, ExportCounters()))
            return
        if otlp := [name for name in map(str.lower, names) if name in _OTLP_EXPORTERS]:
            self._add_otlp(_OTLP_EXPORTERS[otlp[0]])
        for name in names:
            if name.lower() not in _OTLP_EXPORTERS and (exporter := _load_exporter(name)):
                self._add_exporter(exporter, owned=True)
        if not self.chosen:
            self._add_otlp() if standard_endpoint() else self._add_files()

    def _add_otlp(self, protocol: str | None = None) -> None:
        endpoint, max_disk = resolve_endpoint(self._settings, protocol), self._settings.max_disk
        self._add(lambda counters: OtlpSink(endpoint, self.directory, max_disk, self._limits, counters))

    def _add_files(self) -> None:
        announce = self._settings.directory is None
        self._add(lambda _: FileSink(self.directory, self._settings.max_disk, self._limits, announce))

    def _add_exporter(self, exporter: SpanExporter, owned: bool) -> None:
        self._add(lambda _: ExporterSink(exporter, self._limits, owned))

    def _add(self, make: Callable[[ExportCounters], Sink]) -> None:
        counters = ExportCounters()
        sink = make(counters)
        sink.sampler = self._sampler
        if alike := sum(type(other) is type(sink) for other, _ in self.chosen):
            sink.name = f"{sink.name}{alike + 1}"
        self.chosen.append((sink, counters))

    def _provider_sink(self, provider: TracerProvider) -> Sink:
        return ProviderSink(provider, bool(self._settings.service_name) or self._settings.service_per_rank)


def _load_exporter(name: str) -> SpanExporter | None:
    installed = entry_points(group="opentelemetry_traces_exporter")
    if name not in installed.names:
        accepted = ", ".join(sorted({"none", "otlp", *installed.names}))
        warn_once("OTEL_TRACES_EXPORTER accepts %s, not %r; ignoring it", accepted, name)
        return None
    try:
        exporter: SpanExporter = installed[name].load()()
    except Exception as error:
        warn_once(
            "the exporter %r in OTEL_TRACES_EXPORTER raised %s; ignoring it", name, type(error).__name__
        )
        return None
    return exporter
