"""Tracing for a process that did not ask for it, under `otel-torch run` or `opentelemetry-instrument`.

Hooks go in when the process has imported torch, and tracing starts with its first span. So a launcher, which
imports torch but never trains, gets no thread and leaves no trace.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

from otel_torch import _hooks, _runtime
from otel_torch._bootstrap import launchers
from otel_torch._common import launched
from otel_torch._common.faults import report_fault
from otel_torch._common.imports import when_imported
from otel_torch._config.settings import hook_settings_from, sdk_disabled, settings_from
from otel_torch._recording.tracer import process

_cancel: Callable[[], None] | None = None


def begin() -> None:
    global _cancel
    try:
        if _cancel is None and not sdk_disabled():
            if not _runtime.is_configured():
                _runtime.start_when_needed(settings_from({}))
            launchers.follow_workers()
            if launched.is_torchrun_worker():
                _start_on_uncaught_exception()
            _cancel = when_imported("torch", lambda _: _install())
    except Exception:
        report_fault("starting")


def end() -> None:
    global _cancel
    if _cancel is not None:
        _cancel()
        _cancel = None
    _hooks.uninstall()


@functools.cache
def _start_on_uncaught_exception() -> None:
    """A rank may fail before its first span, as on a wrong path, and that must be told too."""
    original = sys.excepthook

    @functools.wraps(original)
    def excepthook(*exception: Any) -> None:
        original(*exception)
        if process.wake:
            process.wake()

    sys.excepthook = excepthook


def _install() -> None:
    try:
        _hooks.install(hook_settings_from({}))
    except Exception:
        report_fault("adding hooks")
