"""`depth`: spans for submodules, in forward, in backward and when they are recomputed.

It wraps `Module.__call__` once more, round the wrapper for `forward`, so that `depth=0` pays nothing.
"""

from __future__ import annotations

import threading
from types import TracebackType
from typing import Any

import torch
from torch import nn

from otel_torch._common import compiling
from otel_torch._common.compiling import never_compile
from otel_torch._common.faults import warn_once
from otel_torch._common.weak import WeakKeyDict
from otel_torch._config.settings import HookSettings
from otel_torch._hooks.calls import Function, guarded
from otel_torch._hooks.eager import is_tracing
from otel_torch._hooks.forward import tell_dynamo
from otel_torch._hooks.patches import Patches
from otel_torch._hooks.submodules.backward import LayerBackward, hooks_would_be_compiled, running_backward
from otel_torch._hooks.submodules.layers import Layer, find_layers
from otel_torch._recording.context import current_span
from otel_torch._recording.loop import this_thread
from otel_torch._recording.spans import Block, PlacedBlock
from otel_torch._recording.tracer import Tracer, in_backward, process


class _Thread(threading.local):
    call: _Call | None = None


_this_thread = _Thread()
# A recomputation calls a layer without its model.
_last_known: WeakKeyDict[nn.Module, Layer] = WeakKeyDict()


def install(patches: Patches, settings: HookSettings) -> None:
    if "forward" in settings.skip:
        warn_once("depth needs the forward hook, which is skipped, so submodules have no spans")
        return

    def wrap(call_module: Function) -> Function:
        # torch's profiler reads the local `self` of `Module.__call__`, and crashes if there is none.
        def wrapper(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if compiling.is_dynamo_compiling():
                return call_module(self, *args, **kwargs)
            call = guarded(_call_of, self, settings.depth) if patches.active else None
            if call is None:
                return call_module(self, *args, **kwargs)
            with call:
                output = call_module(self, *args, **kwargs)
            if call.backward is not None:
                guarded(call.backward.watch, output)
            return output

        return wrapper

    patches.on_undo(_last_known.clear)
    patches.on_undo(tell_dynamo)
    patches.wrap(nn.Module, "__call__", wrap)
    tell_dynamo()


class _Call:
    """A call in progress: of a model, or of one of its layers."""

    layer: Layer | None = None
    span: Block | None = None
    backward: LayerBackward | None = None
    # The nearest backward that there is, at this level or above.
    enclosing: LayerBackward | None = None
    recomputes = False

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.outer = _this_thread.call
        self.layers: dict[nn.Module, Layer] = self.outer.layers if self.outer else {}

    @never_compile
    def __enter__(self) -> None:
        _this_thread.call = self

    @never_compile
    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        _this_thread.call = self.outer
        if self.span is not None:
            self.span.__exit__(kind, error, traceback)


def _call_of(module: nn.Module, depth: int) -> _Call | None:
    outer, recomputes = _this_thread.call, in_backward()
    if not (recomputes or this_thread.loop.nested):
        # Inside a model that has no `forward` span, as in a loader's worker, nothing has one.
        return None if outer else _call_of_model(module, depth)
    layers = _last_known if recomputes else outer.layers if outer else {}
    layer, tracer = layers.get(module), process.tracer
    if layer is None or tracer is None or this_thread.loop.captured is not None or is_tracing():
        return None
    if outer and outer.layer is layer and outer.module is not module and outer.recomputes == recomputes:
        return None  # its wrapper has the span
    if recomputes and tracer.running_backward() is None:
        return None
    return _call_of_layer(tracer, module, layer, recomputes)


def _call_of_model(model: nn.Module, depth: int) -> _Call | None:
    if not model._modules or "_is_replica" in vars(model) or is_tracing():
        return None
    if "_orig_mod" in model._modules or model._compiled_call_impl is not None:
        warn_once("submodules inside a compiled graph have no spans; compile each block to keep theirs")
    call = _Call(model)
    call.layers = find_layers(model, depth)
    _last_known.update(call.layers)
    return call


def _call_of_layer(tracer: Tracer, module: nn.Module, layer: Layer, recomputes: bool) -> _Call:
    call = _Call(module)
    call.layer, call.recomputes = layer, recomputes
    outer = call.outer
    if outer and outer.recomputes == recomputes:
        call.enclosing = outer.enclosing
    elif recomputes:
        call.enclosing = running_backward()
    if recomputes and not isinstance(current_span(), Block) and call.enclosing and call.enclosing.span:
        # A layer's backward is never the current span, since it begins in one hook and ends in another.
        call.span = PlacedBlock(tracer, layer.recompute)
        call.span.parent = call.enclosing.span
    else:
        call.span = Block(tracer, layer.recompute if recomputes else layer.forward)
    call.span.__enter__()
    if _will_run_backward(call, layer):
        call.backward = call.enclosing = LayerBackward(layer.backward, call.enclosing)
    return call


def _will_run_backward(call: _Call, layer: Layer) -> bool:
    if not torch.is_grad_enabled() or hooks_would_be_compiled():
        return False
    if not call.recomputes:
        return True
    # Reentrant checkpointing, a Python function, runs backward through what it recomputes. The other kind
    # only takes the values.
    reenters = isinstance(torch._C._current_autograd_node(), torch.autograd.function.BackwardCFunction)
    return reenters and not (call.enclosing and call.enclosing.template is layer.backward)
