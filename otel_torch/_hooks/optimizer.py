"""`optimizer`: each update, one that `GradScaler` skips included.

torch wraps each optimizer class's `step` once, and schedulers, `torch.compile` and users then keep references
to that wrapper. So ours goes inside it, in place of the function that it calls. torch's global step hooks
cost more, fire twice for a subclass and never under `torch.compile`.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from otel_torch import _names
from otel_torch._caching import cached
from otel_torch._compiling import never_compile, transparent
from otel_torch._faults import report_fault
from otel_torch._finished import Site
from otel_torch._hooks.calls import Function, spanning, wrap_inside, wrapped_cell
from otel_torch._hooks.eager import is_plain_call, is_tracing
from otel_torch._hooks.patches import Patches
from otel_torch._hooks.wrappers import class_name
from otel_torch._names import Kind, Phase
from otel_torch._settings import HookSettings
from otel_torch._tracing.loop import Loop
from otel_torch._tracing.phases import PhaseSpan, begin_update, current_loop
from otel_torch._tracing.spans import Block
from otel_torch._tracing.steps import number_step
from otel_torch._tracing.tracer import process


def install(patches: Patches, settings: HookSettings) -> None:
    def wrap_hooking(hook_step: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(step: Callable[..., Any]) -> Any:
            hooked = hook_step(step)
            if patches.active:
                _patch_inside(hooked, patches)
            return hooked

        return wrapper

    def wrap_loading(load: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
            result = load(optimizer, *args, **kwargs)
            if patches.active:
                # A fused optimizer moves its count to the device; what it was given may be on the host.
                _count_from(optimizer, args[0] if args else kwargs.get("state_dict"))
            return result

        return wrapper

    wrapped_cell(Optimizer.profile_hook_step(lambda: None))  # raises if torch has changed
    for kind in _subclasses(Optimizer):
        if getattr(step := vars(kind).get("step"), "hooked", False):
            _patch_inside(step, patches)
    hooking = transparent(wrap_hooking(Optimizer.profile_hook_step))
    patches.set(Optimizer, "profile_hook_step", staticmethod(hooking))
    patches.wrap(Optimizer, "load_state_dict", wrap_loading)
    patches.wrap(torch.amp.GradScaler, "step", spanning(patches, _of_scaler))


def as_update(step: Function, patches: Patches) -> Function:
    """Make each call an `optimizer` phase. The optimizer is the first argument."""
    return spanning(patches, _of_optimizer)(step)


def _subclasses(kind: type[Optimizer]) -> Iterator[type[Optimizer]]:
    for subclass in kind.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


def _patch_inside(hooked: Any, patches: Patches) -> None:
    # A subclass may claim to be hooked, to be left alone.
    with contextlib.suppress(AttributeError):
        wrap_inside(patches, hooked, spanning(patches, _of_optimizer))


def _of_optimizer(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Block | None:
    return _begin(args[0], (args[1] if args[1:] else kwargs.get("closure")) is not None)


def _of_scaler(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Block | None:
    optimizer = args[1] if args[1:] else kwargs.get("optimizer")
    span = _begin(optimizer, has_closure=False)
    if span is not None and isinstance(optimizer, Optimizer):
        span.record.attributes = {_names.OPTIMIZER_SKIPPED: True}  # until the optimizer is called
    return span


def _begin(optimizer: object, has_closure: bool) -> Block | None:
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
        _count_from(optimizer)

    span = loop.update_span = begin_update(loop, site, id(optimizer), has_closure)
    span.on_exit = _end
    return span


def _end(span: PhaseSpan, error: BaseException | None) -> None:
    span.loop.update_span = None


def _in_gradient_hook(site: Site) -> Block | None:
    tracer = process.tracer
    if tracer is None or (loop := tracer.backward_loop) is None:
        return None
    loop.updated_inside = True
    return Block(tracer, site)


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
def _count_from(optimizer: Any, loaded: object = None) -> None:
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
