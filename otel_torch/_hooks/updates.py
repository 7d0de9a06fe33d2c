"""Says which optimizer calls are phases, and from which step a resumed run goes on."""

from __future__ import annotations

from typing import Any

import torch
from torch.optim import Optimizer

from otel_torch._common import names
from otel_torch._common.caching import cached
from otel_torch._common.compiling import never_compile
from otel_torch._common.faults import report_fault
from otel_torch._common.names import Kind, Phase
from otel_torch._common.spans import SpanTemplate
from otel_torch._hooks.eager import is_plain_call, is_tracing
from otel_torch._hooks.wrappers import class_name
from otel_torch._recording import events
from otel_torch._recording.live_span import LiveSpan
from otel_torch._recording.loop import Loop
from otel_torch._recording.phases import begin_phase, begin_update, count_inner_update, tracer_for
from otel_torch._recording.steps import number_step
from otel_torch._recording.tracer import process


@never_compile
def begin_step(loop: Loop, args: tuple[Any, ...], kwargs: dict[str, Any]) -> LiveSpan | None:
    return _begin(loop, args[0], (args[1] if len(args) > 1 else kwargs.get("closure")) is not None)


@never_compile
def begin_scaler_step(loop: Loop, args: tuple[Any, ...], kwargs: dict[str, Any]) -> LiveSpan | None:
    optimizer = args[1] if len(args) > 1 else kwargs.get("optimizer")
    span = _begin(loop, optimizer, has_closure=False)
    if span is not None and isinstance(optimizer, Optimizer):
        span.attributes = {names.OPTIMIZER_SKIPPED: True}  # until the optimizer is called
    return span


def _begin(loop: Loop, optimizer: Any, has_closure: bool) -> LiveSpan | None:
    if (outer := loop.update) is not None and not outer.end_ns:
        # Called by a scaler, a subclass or a wrapping optimizer.
        if outer.attributes and isinstance(optimizer, Optimizer):
            outer.attributes.pop(names.OPTIMIZER_SKIPPED, None)
        return None
    template = update_template(type(optimizer), has_closure)
    if not is_plain_call():
        return None if is_tracing() else _begin_in_gradient_hook(loop, template)
    tracer = tracer_for(loop)
    if tracer is None:
        return None
    kind, has_state = events.UPDATE, bool(getattr(optimizer, "state", True))
    # An optimizer that serves others says nothing of this process's steps.
    if not (tracer.updates or loop.is_handler):
        if not has_state:
            tracer.new_optimizers.add(id(optimizer))
        elif id(optimizer) not in tracer.new_optimizers:
            count_from(optimizer)
    if not (has_closure or has_state or tracer.has_gradients or loop.marked or loop.is_handler):
        if _stands_still(optimizer):
            return None
        kind = events.BARE_UPDATE
    span = loop.update = begin_update(
        tracer, loop, template, kind, (id(optimizer), _first_parameter(optimizer))
    )
    # Without a closure, a module that runs inside is the optimizer's own, such as its compiled graph.
    loop.nested = not has_closure or loop.phases[-1][2]
    return span


def _begin_in_gradient_hook(loop: Loop, template: SpanTemplate) -> LiveSpan | None:
    """`loop` may be that of one of autograd's threads."""
    tracer = process.tracer
    if tracer is None or tracer.backward is None or tracer.running_backward() is None:
        return None
    count_inner_update(tracer, tracer.backward[1])
    loop.uses_device = True
    loop.update = begin_phase(tracer, loop, template, None)
    return loop.update


def _first_parameter(optimizer: object) -> int | None:
    """ZeRO steps one optimizer several times in a step, with other parameters in it each time."""
    groups = getattr(optimizer, "param_groups", None)
    for group in groups if type(groups) is list else ():
        if type(group) is dict and type(parameters := group.get("params")) is list and parameters:
            return id(parameters[0])
    return None


def _stands_still(optimizer: Any) -> bool:
    """Distributed checkpoints, among others, create an optimizer's state by a step with no learning rate."""
    return all(_on_host(rate := group.get("lr")) and rate == 0 for group in optimizer.param_groups)


@never_compile
def count_from(optimizer: Any, loaded: object = None) -> None:
    """A resumed run goes on from its optimizer's count, if reading that needs no device."""
    try:
        for states in (getattr(optimizer, "state", None), isinstance(loaded, dict) and loaded.get("state")):
            state = next(iter(states.values()), None) if isinstance(states, dict) else None
            count: Any = state.get("step") if isinstance(state, dict) else None
            if _on_host(count) and count > 0:
                number_step(int(count), by_hand=False)
                return
    except Exception:
        report_fault("reading an optimizer's count")


def _on_host(value: Any) -> bool:
    return isinstance(value, (int, float)) or (
        type(value) is torch.Tensor and value.is_cpu and value.numel() == 1
    )


@cached
def update_template(kind: type, has_closure: bool) -> SpanTemplate:
    closure = {names.OPTIMIZER_CLOSURE: True} if has_closure else {}
    return SpanTemplate(Phase.OPTIMIZER, Kind.PHASE, {names.OPTIMIZER_CLASS: class_name(kind), **closure})
