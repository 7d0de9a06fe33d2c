"""`forward` and `loss`: each outermost module call.

It wraps `Module.__call__`. Module hooks would be copied and pickled with the model, break scripting and
export, and turn off fused inference.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.autograd import profiler

from otel_torch._common import compiling
from otel_torch._common.compiling import never_compile
from otel_torch._config.settings import HookSettings
from otel_torch._hooks.calls import abandon_phase, as_phase
from otel_torch._hooks.module_calls import begin_call
from otel_torch._hooks.patches import Patches
from otel_torch._recording.live_span import LiveSpan
from otel_torch._recording.loop import Loop, this_thread
from otel_torch._recording.phases import end_phase, unwind

_DYNAMO_MODULES = ("torch._dynamo.utils", "torch._dynamo.variables.nn_module")


def install(patches: Patches, settings: HookSettings) -> None:
    def wrap(call: Callable[..., Any]) -> Callable[..., Any]:
        only_passes_on = _only_passes_on(call)

        # torch's profiler reads the local `self` of `Module.__call__`, and crashes if there is none.
        def wrapper(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if compiling.is_dynamo_compiling():
                return call(self, *args, **kwargs)
            loop = this_thread.loop
            if loop.nested:
                # A large model makes thousands of these calls, so we take the place of torch's first frame.
                # The profiler needs that frame to name the module.
                if only_passes_on and self._compiled_call_impl is None and not profiler._is_profiler_enabled:
                    return self._call_impl(*args, **kwargs)
                return call(self, *args, **kwargs)
            # This repeats `as_phase`, because dynamo and the profiler must find the module's call here.
            depth = len(loop.phases)
            try:
                try:
                    span = begin_call(loop, self, args or kwargs) if patches.active else None
                except Exception as fault:
                    abandon_phase(loop, depth, fault)
                    span = None
                result = call(self, *args, **kwargs)
                if span is not None:
                    end_phase(loop)
                return result
            except BaseException as error:
                unwind(loop, depth, error)
                raise

        return wrapper

    patches.on_undo(tell_dynamo)
    patches.wrap(nn.Module, "__call__", wrap)
    tell_dynamo()
    patches.wrap(profiler, "_enable_profiler", _with_original_call)
    for package in ("lightning.pytorch", "pytorch_lightning"):
        patches.when_imported(f"{package}.strategies.strategy", lambda m: _wrap_strategy(m.Strategy, patches))


def _only_passes_on(call: Any) -> bool:
    """Whether this is torch's own `__call__`, and does nothing but choose between two methods."""
    code = getattr(call, "__code__", None)
    is_torchs = call is nn.Module._wrapped_call_impl
    return is_torchs and code is not None and code.co_names == ("_compiled_call_impl", "_call_impl")


def _with_original_call(enable_profiler: Callable[..., Any]) -> Callable[..., Any]:
    """Take our wrappers off `Module.__call__` while the profiler starts.

    The first profiler with stacks remembers the code of `Module.__call__` for the life of the process. If
    that were ours, profiles would stop naming modules after `uninstrument()` or a change of `depth`.
    """

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        wrapped = nn.Module.__call__
        try:
            nn.Module.__call__ = _innermost(wrapped)  # type: ignore[method-assign]
            return enable_profiler(*args, **kwargs)
        finally:
            nn.Module.__call__ = wrapped  # type: ignore[method-assign]

    return wrapper


def _wrap_strategy(strategy: type, patches: Patches) -> None:
    """Lightning compiles a module's step methods and calls those, so that no module call is left to see."""

    @never_compile
    def begin(loop: Loop, args: tuple[Any, ...], _: object) -> LiveSpan | None:
        module = args[0].lightning_module
        if loop.nested or args[0].model is not module or not getattr(module, "_compiler_ctx", None):
            return None
        return begin_call(loop, module, args[1:])

    for name in ("training_step", "validation_step", "test_step", "predict_step"):
        patches.wrap(strategy, name, lambda step: as_phase(step, patches, begin))


def tell_dynamo() -> None:
    """Dynamo goes straight to `forward` only if `__call__` is the one it knows. It must trace as it did."""
    for name in _DYNAMO_MODULES:
        module: Any = sys.modules.get(name)
        known = getattr(module, "unpatched_nn_module_call", None)
        if known is not None and _innermost(known) is _innermost(nn.Module.__call__):
            module.unpatched_nn_module_call = nn.Module.__call__


def _innermost(call: Any) -> Any:
    """Past our own wrappers only: dynamo should still trace anybody else's."""
    while getattr(call, "__globals__", {}).get("__name__", "").startswith(f"{__package__}."):
        call = call.__wrapped__
    return call
