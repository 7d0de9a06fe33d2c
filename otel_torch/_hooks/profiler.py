"""While `torch.profiler` is recording, our spans appear in its timeline too."""

from __future__ import annotations

from typing import Any

import torch
from torch.autograd import profiler

from otel_torch._hooks.patches import Patches
from otel_torch._settings import HookSettings
from otel_torch._tracing.tracer import process


def install(patches: Patches, settings: HookSettings) -> None:
    """torch tells its Python side when recording starts and stops, so a span pays nothing otherwise."""
    named_range = torch._C._profiler._RecordFunctionFast

    def enter(name: str) -> Any:
        entered = named_range(name)
        entered.__enter__()
        return entered

    def follow(recording: bool) -> None:
        process.profiler = enter if recording and patches.active else None

    def wrap(set_enabled: Any) -> Any:
        def wrapper(enable: bool) -> None:
            set_enabled(enable)
            follow(enable)

        return wrapper

    patches.wrap(profiler, "_set_is_profiler_enabled", wrap)
    patches.on_undo(lambda: follow(False))
    follow(profiler._is_profiler_enabled)
