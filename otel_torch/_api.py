"""The public functions that start, stop and question tracing."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from otel_torch import _hooks, _runtime
from otel_torch._common.compiling import never_compile
from otel_torch._common.faults import report_fault
from otel_torch._config.settings import hook_settings_from, sdk_disabled, settings_from
from otel_torch._pipeline.summary import Summary

if TYPE_CHECKING:
    from opentelemetry.metrics import MeterProvider
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SpanExporter
    from torch import nn

    from otel_torch._report.loaded import LoadedRun

# Long enough for the pipeline to take in what has finished, and too short to be a wait for the device.
_SUMMARY_TIMEOUT_S = 1.0


def configure(
    *,
    endpoint: str | None = None,
    protocol: str | None = None,
    headers: Mapping[str, str] | str | None = None,
    directory: str | os.PathLike[str] | None = None,
    max_disk: int | str | None = None,
    tracer_provider: TracerProvider | None = None,
    exporter: SpanExporter | None = None,
    meter_provider: MeterProvider | None = None,
    service_name: str | None = None,
    service_per_rank: bool | None = None,
    run_id: str | None = None,
    sample_every: int | None = None,
    ranks_per_trace: int | None = None,
    clock: str | None = None,
    stall_timeout: float | str | None = None,
    stack_hz: float | None = None,
    print_summary: bool | None = None,
    log_level: int | str | None = None,
    metrics_endpoint: str | None = None,
) -> None:
    """Start tracing, without hooks in torch. A setting left out comes from its variable, or its default.

    Calling it again flushes and replaces the settings. A new `run_id` starts a new run.
    """
    _runtime.start(settings_from(locals()))


def instrument(
    *,
    depth: int | None = None,
    ops: bool | None = None,
    spans: Iterable[str] | None = None,
    skip: Iterable[str] | None = None,
) -> None:
    """Add the automatic spans, and configure from the environment if need be. Safe to repeat.

    `depth`: levels of submodules with spans of their own, by default 0. `ops`: a span for each operator.
    `spans`: functions to trace, as `module:qualname[=name]`. `skip`: hooks to leave out.
    """
    settings = hook_settings_from(locals())
    if not sdk_disabled():
        if not _runtime.is_configured():
            configure()
        _hooks.install(settings)


def uninstrument() -> None:
    """Leave torch as it was found. `span`, `traced` and `step` go on working."""
    _hooks.uninstall()


@never_compile
def flush(timeout: float = 5.0) -> bool:
    """Deliver all that has finished, within `timeout` seconds. True only if all of it was delivered."""
    timeout = _bounded(timeout)
    try:
        return _runtime.flush(timeout)
    except Exception:
        report_fault("flushing")
        return False


@never_compile
def shutdown(timeout: float = 5.0) -> bool:
    """End open spans, flush and stop, within `timeout` seconds. It runs by itself at exit."""
    timeout = _bounded(timeout)
    try:
        return _runtime.shutdown(timeout)
    except Exception:
        report_fault("shutting down")
        return False


@never_compile
def stats() -> dict[str, Any]:
    """Counts of spans. For each destination, recorded = delivered + waiting + spooled + dropped."""
    return _runtime.stats()


@never_compile
def summary() -> Summary:
    """This process's timing table so far. It counts every step, sampled or not."""
    return _runtime.summary(_SUMMARY_TIMEOUT_S)


@never_compile
def describe(model: nn.Module) -> None:
    """Record how a model is wrapped and sharded, as a span and as INFO lines of the `otel_torch` logger.

    It reads no tensor's values. `instrument()` calls it once for a model under DDP or FSDP.
    """
    from torch import nn

    if not isinstance(model, nn.Module):
        raise TypeError(f"describe() accepts a torch.nn.Module, not {type(model).__name__}")
    try:
        from otel_torch._hooks.describe.record import record

        record(model)
    except Exception:
        report_fault("describing a model")


def load(
    source: str | os.PathLike[str], *, run: str | None = None, steps: int | range | slice | str | None = None
) -> LoadedRun:
    """Read a run from whatever `otel-torch report` reads: a directory, a file, or Jaeger's or Tempo's URL.

    `.spans` and `.steps` of the result are Arrow tables, and `.report` is the report's JSON as a dict.
    """
    # Imported here, so that a training process never pays for the report's libraries.
    from otel_torch._report.loaded import load_run

    return load_run(source, run, steps)


def _bounded(timeout: float) -> float:
    return min(max(0.0, float(timeout)), threading.TIMEOUT_MAX / 2)
