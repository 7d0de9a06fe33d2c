"""While `torch.profiler` is recording, our spans appear in its timeline too.

A span's thread enters and leaves its range. The thread that stops the profiler ends those still open.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.autograd import profiler

from otel_torch._faults import report_fault
from otel_torch._hooks.patches import Patches
from otel_torch._settings import HookSettings
from otel_torch._tracing.tracer import process


def install(patches: Patches, settings: HookSettings) -> None:
    """torch tells its Python side when recording starts and stops, so a span pays nothing otherwise."""
    named_range = torch._C._profiler._RecordFunctionFast
    unended: dict[Range, Any] = {}

    class Range:
        def __init__(self, name: str) -> None:
            entered = named_range(name)
            entered.__enter__()
            unended[self] = entered

        def __exit__(self, *_: object) -> None:
            if (entered := unended.pop(self, None)) is not None:
                entered.__exit__(None, None, None)

    def follow(recording: bool) -> None:
        process.profiler = Range if recording and patches.active else None
        if not recording:
            # A span may enclose `profiler.step()`. Ending its range during a later recording would
            # have torch write to the earlier one's memory, which it has freed.
            for each in list(unended):
                each.__exit__()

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
