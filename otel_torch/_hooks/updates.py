"""Says which backward passes and optimizer calls are phases, and from which step a resumed run goes on."""

from __future__ import annotations

from typing import Any

import torch
from torch.optim import Optimizer

from otel_torch import _names
from otel_torch._caching import cached
from otel_torch._compiling import never_compile
from otel_torch._faults import report_fault
from otel_torch._finished import Site
from otel_torch._hooks.eager import is_plain_call, is_tracing
from otel_torch._hooks.wrappers import class_name
from otel_torch._names import Kind, Phase
from otel_torch._tracing.loop import Loop
from otel_torch._tracing.phases import PhaseSpan, begin_backward, begin_update, current_loop
from otel_torch._tracing.spans import Block
from otel_torch._tracing.steps import number_step
from otel_torch._tracing.tracer import process


def span_of_backward(args: tuple[Any, ...], kwargs: dict[str, Any]) -> PhaseSpan | None:
    # Reentrant checkpointing runs the engine again inside a backward.
    loop = current_loop() if is_plain_call() else None
    return None if loop is None else begin_backward(loop)


def span_of_step(args: tuple[Any, ...], kwargs: dict[str, Any]) -> PhaseSpan | Block | None:
    return _begin(args[0], (args[1] if len(args) > 1 else kwargs.get("closure")) is not None)


def span_of_scaler(args: tuple[Any, ...], kwargs: dict[str, Any]) -> PhaseSpan | Block | None:
    optimizer = args[1] if len(args) > 1 else kwargs.get("optimizer")
    span = _begin(optimizer, has_closure=False)
    if span is not None and isinstance(optimizer, Optimizer):
        span.record.attributes = {_names.OPTIMIZER_SKIPPED: True}  # until the optimizer is called
    return span


def _begin(optimizer: object, has_closure: bool) -> PhaseSpan | Block | None:
    site = _site(type(optimizer), has_closure)
    if not is_plain_call():
        return None if is_tracing() else _in_gradient_hook(site)
    loop = current_loop()
    if loop is None:
        return None
    if loop.update_span is not None:
        # Called by a scaler, a subclass or a wrapping optimizer.
        if isinstance(optimizer, Optimizer) and loop.update_span.record.attributes:
            loop.update_span.record.attributes.pop(_names.OPTIMIZER_SKIPPED, None)
        return None
    has_gradients = has_closure or (loop.pending is not None and loop.pending.backwards)
    if not has_gradients and _only_initialises(loop, optimizer):
        return None
    if not loop.stepped and id(optimizer) not in loop.initialised:
        count_from(optimizer)

    span = loop.update_span = begin_update(loop, site, id(optimizer), has_closure)
    return span


def _in_gradient_hook(site: Site) -> Block | None:
    tracer = process.tracer
    if tracer is None or (loop := tracer.backward_loop) is None:
        return None
    loop.updated_inside = True
    span = Block(tracer, site)
    span.__enter__()
    return span


def _only_initialises(loop: Loop, optimizer: Any) -> bool:
    """Distributed checkpoints, among others, create an optimizer's state by a step that changes nothing."""
    pending = loop.pending
    if loop.by_hand or id(optimizer) in loop.initialised:
        return False
    if getattr(optimizer, "state", True):
        return False
    rates = [group.get("lr") for group in optimizer.param_groups]
    stands_still = all(_on_host(rate) and rate == 0 for rate in rates)
    if (stands_still and loop.passes.step is None) or (not loop.stepped and pending is None):
        loop.initialised.add(id(optimizer))
        return True
    return False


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
def _site(kind: type, has_closure: bool) -> Site:
    closure = {_names.OPTIMIZER_CLOSURE: True} if has_closure else {}
    return Site(Phase.OPTIMIZER, Kind.PHASE, {_names.OPTIMIZER_CLASS: class_name(kind), **closure})
