"""OpenTelemetry tracing for PyTorch. Importing has no effect, and does not import torch."""

from otel_torch._api import (
    configure,
    describe,
    flush,
    instrument,
    load,
    shutdown,
    stats,
    summary,
    uninstrument,
)
from otel_torch._common.version import __version__
from otel_torch._recording.decorator import traced
from otel_torch._recording.logs import LogFilter
from otel_torch._recording.spans import span
from otel_torch._recording.steps import set_step, step
from otel_torch._recording.timer import Timer
from otel_torch._recording.values import record

__all__ = [
    "LogFilter",
    "Timer",
    "__version__",
    "configure",
    "describe",
    "flush",
    "instrument",
    "load",
    "record",
    "set_step",
    "shutdown",
    "span",
    "stats",
    "step",
    "summary",
    "traced",
    "uninstrument",
]
