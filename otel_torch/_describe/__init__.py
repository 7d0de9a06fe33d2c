"""`describe()`: how a model is built, wrapped and sharded. Only this file may be imported without torch."""

from __future__ import annotations

from typing import TYPE_CHECKING

from otel_torch._compiling import never_compile
from otel_torch._faults import report_fault

if TYPE_CHECKING:
    from torch import nn


@never_compile
def describe(model: nn.Module) -> None:
    """Record how a model is wrapped and sharded, as a span and as INFO lines of the `otel_torch` logger.

    It reads no tensor's values. `instrument()` calls it once for a model under DDP or FSDP.
    """
    from torch import nn

    if not isinstance(model, nn.Module):
        raise TypeError(f"describe() accepts a torch.nn.Module, not {type(model).__name__}")
    try:
        from otel_torch._describe.record import record

        record(model)
    except Exception:
        report_fault("describing a model")
