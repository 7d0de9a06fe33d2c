"""Chooses a new span's parent and its clock."""

from __future__ import annotations

from asyncio import _get_running_loop
from typing import Any, TypeAlias

from otel_torch._clocks.marks import Mark
from otel_torch._tracing.records import Parent
from otel_torch._tracing.stretch import parent_from
from otel_torch._tracing.tracer import Tracer, process, this_thread

# A CUDA device's index, or one of the three below.
Device: TypeAlias = int
AUTOMATIC, HOST, CURRENT_CUDA = -1, -2, -3


def find_parent(tracer: Tracer, current: Any) -> Parent:
    """The parent of a span that starts while `current` is the current one."""
    parent = None if current is None else parent_from(current)
    if parent is None:
        if tracer.backward is not None and _in_backward():
            return tracer.backward
        tracer.identity.notice()
    return parent


def mark_for(tracer: Tracer | None, device: Device) -> Mark | None:
    if device == AUTOMATIC:
        if this_thread.uses_device or (tracer and tracer.backward and _in_backward()):
            # A coroutine's span would take in whatever the others queue meanwhile.
            return _mark(tracer, None) if _get_running_loop() is None or process.in_notebook else None
        return None
    if device == CURRENT_CUDA:
        return _mark(tracer, None) or _mark(tracer, 0)
    return None if device == HOST else _mark(tracer, device)


def _mark(tracer: Tracer | None, device: int | None) -> Mark | None:
    return process.clock.mark(device) if tracer is None else tracer.mark(device)


def _in_backward() -> bool:
    import torch

    return bool(torch._C._current_graph_task_id() != -1)
