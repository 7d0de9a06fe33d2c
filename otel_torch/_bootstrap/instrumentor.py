"""The entry point through which `opentelemetry-instrument python train.py` traces torch.

It has the methods of contrib's `BaseInstrumentor` but not that base, which a job need not install.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from otel_torch import _api
from otel_torch._bootstrap import automatic

if TYPE_CHECKING:
    from opentelemetry.metrics import MeterProvider
    from opentelemetry.sdk.trace import TracerProvider


class TorchInstrumentor:
    def instrumentation_dependencies(self) -> tuple[str, ...]:
        return ("torch >= 2.8",)

    def instrument(
        self,
        *,
        tracer_provider: TracerProvider | None = None,
        meter_provider: MeterProvider | None = None,
        **_: object,
    ) -> None:
        """Add the hooks once the process imports torch. Distributions pass options of their own, too."""
        if tracer_provider is not None or meter_provider is not None:
            _api.configure(tracer_provider=tracer_provider, meter_provider=meter_provider)
        automatic.begin()

    def uninstrument(self, **_: object) -> None:
        automatic.end()
