"""`backward`: each run of the autograd engine, however it was asked for."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from otel_torch import _compiling
from otel_torch._compiling import never_compile
from otel_torch._faults import report_fault
from otel_torch._hooks.eager import in_backward, is_tracing
from otel_torch._hooks.patches import Patches
from otel_torch._settings import HookSettings
from otel_torch._tracing.phases import PhaseSpan, begin_backward, current_loop


def install(patches: Patches, settings: HookSettings) -> None:
    wrapper = patches.wrap(torch.autograd, "_engine_run_backward", lambda run: as_backward(run, patches))
    # torch.compiler patches both names for a while, and restores both from this one.
    patches.set(torch.autograd.graph, "_engine_run_backward", wrapper)


def as_backward(run: Callable[..., Any], patches: Patches) -> Callable[..., Any]:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if _compiling.is_dynamo_compiling():
            return run(*args, **kwargs)
        span = _begin() if patches.active else None
        if span is None:
            return run(*args, **kwargs)
        with span:
            return run(*args, **kwargs)

    return wrapper


@never_compile
def _begin() -> PhaseSpan | None:
    try:
        # Reentrant checkpointing runs the engine again inside a backward.
        loop = None if in_backward() or is_tracing() else current_loop()
        return begin_backward(loop) if loop else None
    except Exception:
        report_fault("tracing a backward")
        return None
