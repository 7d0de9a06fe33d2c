"""In IPython, a cell's end closes the open step and flushes, and the time between cells is nobody's."""

from __future__ import annotations

import sys
from collections.abc import Callable
from time import monotonic_ns
from typing import Any

from otel_torch._faults import report_fault
from otel_torch._tracing.ending import rest_this_thread
from otel_torch._tracing.tracer import Tracer, process, this_thread

# Delivery goes on behind the prompt; this is only so that a working backend has the cell when it ends.
_FLUSH_TIMEOUT_S = 0.5


def follow_cells(flush: Callable[[float], bool]) -> None:
    get_shell = getattr(sys.modules.get("IPython"), "get_ipython", None)
    shell = get_shell and get_shell()
    if shell is None or process.in_notebook:
        return
    process.in_notebook = True
    last_span_id = 0

    def before_cell(*_: object) -> None:
        process.between_cells, process.busy_since = False, monotonic_ns()

    def after_cell(result: Any = None) -> None:
        nonlocal last_span_id
        process.between_cells = True
        try:
            if (tracer := process.tracer) is not None:
                _close_step(tracer, failed=getattr(result, "error_in_exec", None) is not None)
                # Ids count up. A cell that took none must not wait for a backend that is away.
                previous, last_span_id = last_span_id, next(tracer.span_ids)
                if last_span_id != previous + 1:
                    flush(_FLUSH_TIMEOUT_S)
        except Exception:
            report_fault("ending a cell")

    shell.events.register("pre_run_cell", before_cell)
    shell.events.register("post_run_cell", after_cell)


def _close_step(tracer: Tracer, failed: bool) -> None:
    """A step that was cut short must not go on in the next cell. A first one may span several."""
    loop = this_thread.loop
    if loop is not None and loop.tracer is tracer and not loop.depth and not loop.by_hand:
        with tracer.lock:
            if failed and loop.pending is not None:
                loop.pending.failed = True
            loop.rest(final=loop.stepped)
    rest_this_thread(tracer, idle=True)
