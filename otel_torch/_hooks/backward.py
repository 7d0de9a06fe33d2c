"""`backward`: each run of the autograd engine, however it was asked for."""

from __future__ import annotations

import torch

from otel_torch._hooks.calls import Function, as_phase
from otel_torch._hooks.patches import Patches
from otel_torch._hooks.updates import span_of_backward
from otel_torch._settings import HookSettings


def install(patches: Patches, settings: HookSettings) -> None:
    wrapper = patches.wrap(torch.autograd, "_engine_run_backward", lambda run: as_backward(run, patches))
    # torch.compiler patches both names for a while, and restores both from this one.
    patches.set(torch.autograd.graph, "_engine_run_backward", wrapper)


def as_backward(run: Function, patches: Patches) -> Function:
    return as_phase(run, patches, span_of_backward)
