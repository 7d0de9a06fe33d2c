"""`backward`: each run of the autograd engine, however it was asked for."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from otel_torch._common import names
from otel_torch._common.compiling import never_compile, transparent
from otel_torch._config.settings import HookSettings
from otel_torch._hooks.calls import Function, as_phase
from otel_torch._hooks.eager import is_plain_call
from otel_torch._hooks.patches import Patches
from otel_torch._recording import events
from otel_torch._recording.live_span import LiveSpan
from otel_torch._recording.loop import Loop
from otel_torch._recording.phases import BACKWARD, begin_phase, tracer_for
from otel_torch._recording.tracer import Tracer

# Each is given the engine's arguments as a backward begins.
listeners: tuple[Callable[[Tracer, Loop, tuple[Any, ...], dict[str, Any]], None], ...] = ()


def install(patches: Patches, settings: HookSettings) -> None:
    wrapper = patches.wrap(torch.autograd, "_engine_run_backward", lambda run: as_backward(run, patches))
    # torch.compiler patches both names for a while, and restores both from this one.
    patches.set(torch.autograd.graph, "_engine_run_backward", wrapper)
    # Megatron's pipeline schedules, among others, call the engine itself.
    variable = torch.autograd.Variable
    patches.set(variable, "_execution_engine", _Engine(variable._execution_engine, patches))


def as_backward(run: Function, patches: Patches) -> Function:
    return as_phase(run, patches, _begin)


class _Engine:
    """Stands in for the autograd engine, whose type is written in C and cannot be patched."""

    def __init__(self, engine: Any, patches: Patches) -> None:
        self._engine = engine
        self.run_backward = transparent(as_backward(engine.run_backward, patches))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)


@never_compile
def _begin(loop: Loop, args: tuple[Any, ...], kwargs: dict[str, Any]) -> LiveSpan | None:
    if loop.phases and loop.phases[-1][0].template is BACKWARD:
        return None  # `_engine_run_backward` has come to the engine
    # Reentrant checkpointing runs the engine again inside a backward.
    tracer = tracer_for(loop) if is_plain_call() else None
    if tracer is None:
        return None
    loop.uses_device = tracer.has_gradients = True
    span = begin_phase(tracer, loop, BACKWARD, events.BACKWARD)
    tracer.backward = span, loop
    if torch.is_anomaly_enabled():
        span.attributes = {names.ANOMALY_MODE: True}
    for listener in listeners:
        listener(tracer, loop, args, kwargs)
    return span
