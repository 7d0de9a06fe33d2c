"""`backward`: each run of the autograd engine, however it was asked for."""

from __future__ import annotations

from typing import Any

import torch

from otel_torch._hooks.calls import Function, spanning
from otel_torch._hooks.eager import is_plain_call
from otel_torch._hooks.patches import Patches
from otel_torch._settings import HookSettings
from otel_torch._tracing.phases import PhaseSpan, begin_backward, current_loop


def install(patches: Patches, settings: HookSettings) -> None:
    wrapper = patches.wrap(torch.autograd, "_engine_run_backward", lambda run: as_backward(run, patches))
    # torch.compiler patches both names for a while, and restores both from this one.
    patches.set(torch.autograd.graph, "_engine_run_backward", wrapper)


def as_backward(run: Function, patches: Patches) -> Function:
    return spanning(patches, _begin)(run)


def _begin(args: tuple[Any, ...], kwargs: dict[str, Any]) -> PhaseSpan | None:
    # Reentrant checkpointing runs the engine again inside a backward.
    loop = current_loop() if is_plain_call() else None
    return begin_backward(loop) if loop else None
