"""Tells real execution from torch tracing a program, which runs the same Python."""

from __future__ import annotations

import torch

# Holds the flag that `is_compiling()` takes two calls to return.
_compiler = vars(torch.compiler)
_is_jit_tracing = torch._C._is_tracing
_dispatch_modes = torch._C._len_torch_dispatch_stack
_graph_task = torch._C._current_graph_task_id
_TRACING_MODES = (torch._C._TorchDispatchModeKey.FAKE, torch._C._TorchDispatchModeKey.PROXY)


def is_tracing() -> bool:
    """Under `torch.compile`'s front or back end, `torch.export`, `jit.trace`, `make_fx` or fake tensors."""
    if torch.compiler.is_compiling() or _is_jit_tracing():
        return True
    return bool(_dispatch_modes()) and any(torch._C._get_dispatch_mode(mode) for mode in _TRACING_MODES)


def is_plain_call() -> bool:
    """Neither under a tracer nor inside a backward."""
    if _graph_task() != -1:
        return False
    may_trace = _compiler.get("_is_compiling_flag", True) or _is_jit_tracing() or _dispatch_modes()
    return not may_trace or not is_tracing()
