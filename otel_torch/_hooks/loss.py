"""The loss: the scalar on which `backward` is called, read without waiting for the device."""

from __future__ import annotations

from typing import Any

import torch

from otel_torch._clocks.scalars import read_later
from otel_torch._common import compiling
from otel_torch._common.step_values import BACKWARD_LOSS
from otel_torch._config.settings import HookSettings
from otel_torch._hooks import backward
from otel_torch._hooks.calls import Function, guarded
from otel_torch._hooks.eager import is_plain_call
from otel_torch._hooks.patches import Patches
from otel_torch._recording import loop as loops
from otel_torch._recording.loop import Loop
from otel_torch._recording.tracer import Tracer, process
from otel_torch._recording.values import log_values


def install(patches: Patches, settings: HookSettings) -> None:
    def wrap_scaling(scale: Function) -> Function:
        def wrapper(scaler: Any, /, outputs: Any) -> Any:
            if not compiling.is_dynamo_compiling() and patches.active:
                guarded(_note_unscaled, outputs)
            return scale(scaler, outputs)

        return wrapper

    patches.add_listener(backward, "listeners", _note_loss)
    patches.wrap(torch.amp.GradScaler, "scale", wrap_scaling)


def _note_unscaled(loss: object) -> None:
    if process.tracer is not None and isinstance(loss, torch.Tensor) and is_plain_call():
        loops.this_thread.loop.unscaled_loss = read_later(loss)


def _note_loss(tracer: Tracer, loop: Loop, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Not of `autograd.grad`, nor of a direct call of the engine: Megatron's passes a tensor with no data."""
    if args and kwargs.get("accumulate_grad") and len(args[0]) == 1:
        reading, loop.unscaled_loss = loop.unscaled_loss, None
        if reading is not None or (reading := read_later(args[0][0])) is not None:
            log_values(tracer, {BACKWARD_LOSS: reading})
