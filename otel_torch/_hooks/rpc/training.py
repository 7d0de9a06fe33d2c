"""Steps for training by RPC: `dist_autograd.backward` and `DistributedOptimizer.step` are their phases.

A call hands out its ids at once, long before an update shows which step it is in. What tells us in time is
the distributed autograd context: from its start to its backward, a thread is in the next step's forward.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from otel_torch._common.compiling import never_compile
from otel_torch._common.faults import report_fault
from otel_torch._config.settings import HookSettings
from otel_torch._hooks.backward import as_backward
from otel_torch._hooks.optimizer import as_update
from otel_torch._hooks.patches import Patches
from otel_torch._recording import events
from otel_torch._recording.loop import this_thread
from otel_torch._recording.phases import announce, tracer_for


class _Autograd(threading.local):
    in_forward = False


_autograd = _Autograd()


def install(patches: Patches, settings: HookSettings) -> None:
    def wrap_optimizer(module: Any) -> None:
        patches.wrap(module.DistributedOptimizer, "step", lambda step: as_update(step, patches))

    # Without both phases no step would ever end, and the calls would all be in one.
    if not settings.skip & {"backward", "optimizer"}:
        autograd = torch.distributed.autograd
        patches.wrap(autograd.context, "__enter__", lambda enter: _marking(enter, patches, in_forward=True))
        patches.wrap(autograd.context, "__exit__", lambda leave: _marking(leave, patches, in_forward=False))
    if "backward" not in settings.skip:
        _wrap_backward(patches, torch.distributed.autograd)
    if "optimizer" not in settings.skip:
        patches.when_imported("torch.distributed.optim.optimizer", wrap_optimizer)


@never_compile
def note_forward() -> None:
    """Tell this thread's loop that it is training, if it is between a context's start and its backward."""
    try:
        loop = this_thread.loop
        if (
            _autograd.in_forward
            and torch.is_grad_enabled()
            and (tracer := tracer_for(loop))
            and tracer.detecting
        ):
            announce(tracer, loop, events.TRAINING)
    except Exception:
        report_fault("tracing a forward by RPC")


def _marking(function: Callable[..., Any], patches: Patches, in_forward: bool) -> Callable[..., Any]:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        _autograd.in_forward = in_forward and patches.active
        note_forward()
        return result

    return wrapper


def _wrap_backward(patches: Patches, autograd: Any) -> None:
    original = autograd.backward
    # TorchScript knows it by identity, from a table that is filled on first use.
    builtins = torch.jit._builtins._get_builtin_table()
    wrapper = patches.wrap(
        autograd, "backward", lambda run: _marking(as_backward(run, patches), patches, in_forward=False)
    )
    builtins[id(wrapper)] = builtins[id(original)]
    patches.on_undo(lambda: builtins.pop(id(wrapper)))
    # It is written in C++, so for those who have imported it by name there is nothing inside it to wrap.
    for module_name, module in list(sys.modules.items()):
        if type(module) is ModuleType and not module_name.startswith("torch."):
            for name in [name for name, value in list(vars(module).items()) if value is original]:
                patches.set(module, name, wrapper)
