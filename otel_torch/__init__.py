"""OpenTelemetry tracing for PyTorch. Importing has no effect, and does not import torch."""

from otel_torch import _native  # noqa: F401
from otel_torch._api import configure, describe, flush, instrument, shutdown, stats, summary, uninstrument
from otel_torch._logging import LogFilter
from otel_torch._tracing.decorator import traced
from otel_torch._tracing.spans import span
from otel_torch._tracing.steps import set_step, step
from otel_torch._tracing.timer import Timer
from otel_torch._version import __version__

__all__ = [
    "LogFilter",
    "Timer",
    "__version__",
    "configure",
    "describe",
    "flush",
    "instrument",
    "set_step",
    "shutdown",
    "span",
    "stats",
    "step",
    "summary",
    "traced",
    "uninstrument",
]
