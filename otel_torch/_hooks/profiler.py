"""While `torch.profiler` is recording, our spans appear in its timeline too.

A span's thread enters and leaves its range. The thread that stops the profiler ends those still open.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.autograd import profiler

from otel_torch._common.faults import report_fault
from otel_torch._common.names import Kind
from otel_torch._config.settings import HookSettings
from otel_torch._hooks.patches import Patches
from otel_torch._recording.live_span import LiveSpan
from otel_torch._recording.tracer import process


def install(patches: Patches, settings: HookSettings) -> None:
    """torch tells its Python side when recording starts and stops, so a span pays nothing otherwise."""
    named_range = torch._C._profiler._RecordFunctionFast
    unended: dict[LiveSpan, Any] = {}

    def begin_range(span: LiveSpan) -> None:
        if span.template.kind != Kind.RANK:
            entered = named_range(span.template.name)
            entered.__enter__()
            unended[span] = entered
            span.on_leave = (end_range, *span.on_leave)

    def end_range(span: LiveSpan) -> None:
        if (entered := unended.pop(span, None)) is not None:
            entered.__exit__(None, None, None)

    def follow(recording: bool) -> None:
        others = tuple(listener for listener in process.on_enter if listener is not begin_range)
        process.on_enter = (begin_range, *others) if recording and patches.active else others
        if not recording:
            # A span may enclose `profiler.step()`. Ending its range during a later recording would
            # have torch write to the earlier one's memory, which it has freed.
            for span in list(unended):
                end_range(span)

    def wrap(set_enabled: Any) -> Any:
        def wrapper(enable: bool) -> None:
            set_enabled(enable)
            try:
                follow(enable)
            except Exception:
                report_fault("following the profiler")

        return wrapper

    patches.wrap(profiler, "_set_is_profiler_enabled", wrap)
    patches.on_undo(lambda: follow(False))
    follow(profiler._is_profiler_enabled)
