"""Tells the loop when a pipeline schedule begins a batch.

A later stage has no loader, and waits for its input before it calls any module. That receive would
otherwise end the step before, and be in another trace than its send.
"""

from __future__ import annotations

from typing import Any

import torch

from otel_torch._hooks.calls import spanning
from otel_torch._hooks.patches import Patches
from otel_torch._recording import events
from otel_torch._recording.loop import this_thread
from otel_torch._recording.phases import announce, tracer_for


def install(patches: Patches) -> None:
    def patch(schedules: Any) -> None:
        for kind in (schedules.PipelineScheduleSingle, schedules.PipelineScheduleMulti):
            patches.wrap(kind, "step", spanning(patches, _announce))

    patches.when_imported("torch.distributed.pipelining.schedules", patch)


def _announce(args: tuple[Any, ...], kwargs: object) -> None:
    schedule, loop = args[0], this_thread.loop
    if (tracer := tracer_for(loop)) is not None:
        stage = schedule._stages[0] if hasattr(schedule, "_stages") else schedule._stage
        tracer.layout.stage, tracer.layout.stages = stage.group_rank, stage.group_size
        with_gradients = events.FORWARD if schedule._has_backward else events.CALL
        announce(tracer, loop, with_gradients if torch.is_grad_enabled() else events.INFERENCE)
