"""Tells the loop when a pipeline schedule begins a batch.

A later stage has no loader, and waits for its input before it calls any module. That receive would
otherwise end the step before, and be in another trace than its send.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from otel_torch import _compiling
from otel_torch._compiling import never_compile
from otel_torch._faults import report_fault
from otel_torch._hooks.patches import Patches
from otel_torch._tracing.phases import current_loop


def install(patches: Patches) -> None:
    def wrap(step: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(schedule: Any, /, *args: Any, **kwargs: Any) -> Any:
            if not _compiling.is_dynamo_compiling() and patches.active:
                _announce(schedule)
            return step(schedule, *args, **kwargs)

        return wrapper

    def patch(schedules: Any) -> None:
        for kind in (schedules.PipelineScheduleSingle, schedules.PipelineScheduleMulti):
            patches.wrap(kind, "step", wrap)

    patches.when_imported("torch.distributed.pipelining.schedules", patch)


@never_compile
def _announce(schedule: Any) -> None:
    try:
        loop = current_loop()
        if loop is not None and not loop.depth and not loop.by_hand:
            with_gradients = torch.is_grad_enabled()
            at = loop.tracer.now()
            with loop.tracer.lock:
                loop.call(at, trains=with_gradients and schedule._has_backward, evaluates=not with_gradients)
    except Exception:
        report_fault("tracing a pipeline schedule")
