"""In IPython, a cell's end closes the open step and flushes, and the time between cells is nobody's."""

from __future__ import annotations

import sys
from collections.abc import Callable
from time import monotonic_ns
from typing import Any

from otel_torch._common.faults import report_fault
from otel_torch._recording import events
from otel_torch._recording.ending import close_finished_step
from otel_torch._recording.tracer import Tracer, process

# Delivery goes on behind the prompt; this is only so that a working backend has the cell when it ends.
_FLUSH_TIMEOUT_S = 0.5


def follow_cells(flush: Callable[[float], bool], count_recorded: Callable[[], int]) -> None:
    get_shell = getattr(sys.modules.get("IPython"), "get_ipython", None)
    shell = get_shell and get_shell()
    if shell is None or process.in_notebook:
        return
    process.in_notebook = True
    recorded = 0

    def before_cell(*_: object) -> None:
        process.between_cells, process.busy_since = False, monotonic_ns()

    def after_cell(result: Any = None) -> None:
        nonlocal recorded
        process.between_cells = True
        try:
            if (tracer := process.tracer) is not None:
                _close_step(tracer, failed=getattr(result, "error_in_exec", None) is not None)
                # A cell that recorded nothing must not wait for a backend that is away.
                before, recorded = recorded, count_recorded()
                if recorded != before:
                    flush(_FLUSH_TIMEOUT_S)
        except Exception:
            report_fault("ending a cell")

    shell.events.register("pre_run_cell", before_cell)
    shell.events.register("post_run_cell", after_cell)


def _close_step(tracer: Tracer, failed: bool) -> None:
    """A step that was cut short must not go on in the next cell. A first one may span several."""
    ending = events.END if tracer.updates else events.FLUSH
    close_finished_step(tracer, *[events.FAILED] * failed, ending, events.IDLE)
