"""`forward` and `loss`: each outermost module call.

It wraps `Module.__call__`. Module hooks would be copied and pickled with the model, break scripting and
export, and turn off fused inference.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import fx, nn

from otel_torch import _compiling, _names
from otel_torch._caching import cached
from otel_torch._compiling import never_compile
from otel_torch._faults import report_fault
from otel_torch._finished import Site
from otel_torch._hooks.batches import note_batch
from otel_torch._hooks.calls import spanning
from otel_torch._hooks.eager import is_plain_call
from otel_torch._hooks.patches import Patches
from otel_torch._hooks.wrappers import class_name, unwrap, wrapped_child
from otel_torch._names import Kind, Phase
from otel_torch._settings import HookSettings
from otel_torch._tracing.phases import PhaseSpan, begin_call, current_loop, recover
from otel_torch._tracing.tracer import this_thread

_DYNAMO_MODULES = ("torch._dynamo.utils", "torch._dynamo.variables.nn_module")


def install(patches: Patches, settings: HookSettings) -> None:
    def wrap(call: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if _compiling.is_dynamo_compiling() or this_thread.nested:
                return call(module, *args, **kwargs)
            try:
                span = _begin(module, args or kwargs) if patches.active else None
                if span is None:
                    return call(module, *args, **kwargs)
                with span:
                    return call(module, *args, **kwargs)
            except KeyboardInterrupt:
                recover()
                raise

        return wrapper

    patches.on_undo(tell_dynamo)
    patches.wrap(nn.Module, "__call__", wrap)
    tell_dynamo()
    for package in ("lightning.pytorch", "pytorch_lightning"):
        patches.when_imported(f"{package}.strategies.strategy", lambda m: _wrap_strategy(m.Strategy, patches))


def _wrap_strategy(strategy: type, patches: Patches) -> None:
    """Lightning compiles a module's step methods and calls those, so that no module call is left to see."""

    def span_for(args: tuple[Any, ...], _: object) -> PhaseSpan | None:
        module = args[0].lightning_module
        if this_thread.nested or args[0].model is not module or not getattr(module, "_compiler_ctx", None):
            return None
        return _begin(module, args[1:])

    for name in ("training_step", "validation_step", "test_step", "predict_step"):
        patches.wrap(strategy, name, spanning(patches, span_for))


def tell_dynamo() -> None:
    """Dynamo goes straight to `forward` only if `__call__` is the one it knows. It must trace as it did."""
    for name in _DYNAMO_MODULES:
        module: Any = sys.modules.get(name)
        known = getattr(module, "unpatched_nn_module_call", None)
        if known is not None and _innermost(known) is _innermost(nn.Module.__call__):
            module.unpatched_nn_module_call = nn.Module.__call__


def _innermost(call: Any) -> Any:
    """Past our own wrappers only: dynamo should still trace anybody else's."""
    while getattr(call, "__globals__", {}).get("__package__") == __package__:
        call = call.__wrapped__
    return call


@never_compile
def _begin(module: nn.Module, inputs: object) -> PhaseSpan | None:
    try:
        site = _plain_site(type(module)) or _special_site(module)
        # A DataParallel's replica is part of another call.
        if site is None or "_is_replica" in module.__dict__ or not is_plain_call():
            return None
        loop = current_loop()
        if loop is None:
            return None
        if site.name == Phase.LOSS:
            return begin_call(loop, site, False, False)
        if not torch.is_grad_enabled():
            return begin_call(loop, site, False, not module.training)
        span = begin_call(loop, site, module.training, False)
        if module.training and loop.pending is not None and not loop.pending.fetches:
            note_batch(loop, inputs)
        return span
    except Exception:
        report_fault("tracing a module call")
        return None


@cached
def _plain_site(kind: type) -> Site | None:
    """None for a class whose instances have to be looked at."""
    is_lightning = hasattr(kind, "automatic_optimization")
    is_special = is_lightning or wrapped_child(kind) or issubclass(kind, fx.GraphModule)
    return None if is_special else _site(kind)


def _special_site(module: nn.Module) -> Site | None:
    inner = unwrap(module)
    if isinstance(inner, fx.GraphModule) and "compile_subgraph_reason" in vars(inner):
        return None  # part of a compiled function's call
    # Under Lightning's manual optimization the call holds the whole step. Its children are the phases.
    if vars(inner).get("_automatic_optimization") is False and torch.is_grad_enabled():
        return None
    return _site(type(inner))


@cached
def _site(kind: type) -> Site:
    name = Phase.LOSS if issubclass(kind, nn.modules.loss._Loss) else Phase.FORWARD
    return Site(name, Kind.PHASE, {_names.MODULE_CLASS: class_name(kind)})
