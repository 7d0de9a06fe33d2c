"""`forward` and `loss`: each outermost module call.

It wraps `Module.__call__`. Module hooks would be copied and pickled with the model, break scripting and
export, and turn off fused inference.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from torch import nn

from otel_torch import _compiling
from otel_torch._hooks.calls import as_phase, begin_phase, end_phase
from otel_torch._hooks.module_calls import span_of_call
from otel_torch._hooks.patches import Patches
from otel_torch._settings import HookSettings
from otel_torch._tracing.phases import PhaseSpan, recover
from otel_torch._tracing.tracer import this_thread

_DYNAMO_MODULES = ("torch._dynamo.utils", "torch._dynamo.variables.nn_module")


def install(patches: Patches, settings: HookSettings) -> None:
    def wrap(call: Callable[..., Any]) -> Callable[..., Any]:
        only_passes_on = _only_passes_on(call)

        def wrapper(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if _compiling.is_dynamo_compiling():
                return call(module, *args, **kwargs)
            loop = this_thread.loop
            if loop is not None and loop.nested:
                # A large model makes thousands of these calls, so we take the place of torch's first frame.
                if only_passes_on and module._compiled_call_impl is None:
                    return module._call_impl(*args, **kwargs)
                return call(module, *args, **kwargs)
            try:
                span = begin_phase(span_of_call, module, args or kwargs) if patches.active else None
                if span is None:
                    return call(module, *args, **kwargs)
                try:
                    result = call(module, *args, **kwargs)
                except BaseException as error:
                    end_phase(span, error)
                    raise
                end_phase(span, None)
                return result
            except KeyboardInterrupt:
                recover()
                raise

        return wrapper

    patches.on_undo(tell_dynamo)
    patches.wrap(nn.Module, "__call__", wrap)
    tell_dynamo()
    for package in ("lightning.pytorch", "pytorch_lightning"):
        patches.when_imported(f"{package}.strategies.strategy", lambda m: _wrap_strategy(m.Strategy, patches))


def _only_passes_on(call: Any) -> bool:
    """Whether this is torch's own `__call__`, and does nothing but choose between two methods."""
    code = getattr(call, "__code__", None)
    is_torchs = call is nn.Module._wrapped_call_impl
    return is_torchs and code is not None and code.co_names == ("_compiled_call_impl", "_call_impl")


def _wrap_strategy(strategy: type, patches: Patches) -> None:
    """Lightning compiles a module's step methods and calls those, so that no module call is left to see."""

    def span_for(args: tuple[Any, ...], _: object) -> PhaseSpan | None:
        module = args[0].lightning_module
        if this_thread.nested or args[0].model is not module or not getattr(module, "_compiler_ctx", None):
            return None
        return span_of_call(module, args[1:])

    for name in ("training_step", "validation_step", "test_step", "predict_step"):
        patches.wrap(strategy, name, lambda step: as_phase(step, patches, span_for))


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
