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

from otel_torch._common.compiling import transparent
from otel_torch._config.settings import HookSettings
from otel_torch._hooks.calls import Function, as_phase, wrap_inside, wrapped_cell
from otel_torch._hooks.patches import Patches
from otel_torch._hooks.updates import begin_scaler_step, begin_step, count_from
from otel_torch._recording.tracer import process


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
                count_from(optimizer, args[0] if args else kwargs.get("state_dict"))
            return result

        return wrapper

    wrapped_cell(Optimizer.profile_hook_step(lambda: None))  # raises if torch has changed
    for kind in _subclasses(Optimizer):
        if getattr(step := vars(kind).get("step"), "hooked", False):
            _patch_inside(step, patches)
    hooking = transparent(wrap_hooking(Optimizer.profile_hook_step))
    patches.set(Optimizer, "profile_hook_step", staticmethod(hooking))
    patches.wrap(Optimizer, "load_state_dict", wrap_loading)
    patches.wrap(torch.amp.GradScaler, "step", lambda step: as_phase(step, patches, begin_scaler_step))


def as_update(step: Function, patches: Patches) -> Function:
    """Make each call an `optimizer` phase. The optimizer is the first argument."""
    return as_phase(step, patches, begin_step)


def _subclasses(kind: type[Optimizer]) -> Iterator[type[Optimizer]]:
    for subclass in kind.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


def _patch_inside(hooked: Any, patches: Patches) -> None:
    # torch hooks a class when its first optimizer is made.
    process.has_optimizer = True
    # A subclass may claim to be hooked, to be left alone.
    with contextlib.suppress(AttributeError):
        wrap_inside(patches, hooked, lambda step: as_update(step, patches))
