"""Notes in a launcher's own process how each worker ended, which a parent is the first to learn."""

from __future__ import annotations

import functools
import sys
from typing import Any

from otel_torch._common import launched
from otel_torch._common.error_texts import is_interrupt
from otel_torch._common.faults import report_fault
from otel_torch._common.imports import when_imported


@functools.cache
def follow_workers() -> None:
    if launched.launch_folder():
        when_imported("torch.distributed.elastic.multiprocessing.api", _follow_torchrun)
        when_imported("torch.multiprocessing.spawn", _follow_spawn)


def _follow_torchrun(module: Any) -> None:
    """It closes its workers together. Those that still run then are stopped by it, and are not the cause."""
    close = getattr(getattr(module, "SubprocessContext", None), "_close", None)
    if close is None:
        return

    @functools.wraps(close)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        # A scheduler signals the workers too, and some of them die before torchrun reacts.
        _report_exits(self, stopped=is_interrupt(type(sys.exc_info()[1]).__name__))
        try:
            return close(self, *args, **kwargs)
        finally:
            _report_exits(self, stopped=True)

    module.SubprocessContext._close = wrapper


def _report_exits(context: Any, stopped: bool) -> None:
    try:
        folder = launched.launch_folder()
        for handler in context.subprocess_handlers.values():
            if folder and (code := handler.proc.poll()) is not None:
                launched.report_exit(folder, handler.proc.pid, exit_code=code, stopped=stopped)
    except Exception:
        report_fault("noting how torchrun's workers ended")


def _follow_spawn(module: Any) -> None:
    """It raises this for the first worker to die. Wrapping `join` would put us in the traceback."""
    exited = getattr(module, "ProcessExitedException", None)
    if exited is None:
        return
    initialise = exited.__init__

    @functools.wraps(initialise)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> None:
        initialise(self, *args, **kwargs)
        try:
            if folder := launched.launch_folder():
                pid = self.error_pid if hasattr(self, "error_pid") else self.pid  # by torch's version
                launched.report_exit(folder, pid, exit_code=self.exit_code, stopped=False)
        except Exception:
            report_fault("noting how a spawned worker ended")

    exited.__init__ = wrapper
