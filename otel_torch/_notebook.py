"""In IPython, a cell's end closes the open step and flushes, and the time between cells is nobody's."""

from __future__ import annotations

import sys
from collections.abc import Callable
from time import monotonic_ns

from otel_torch._faults import report_fault
from otel_torch._tracing.ending import rest_this_thread
from otel_torch._tracing.tracer import process

# Delivery goes on behind the prompt; this is only so that a working backend has the cell when it ends.
_FLUSH_TIMEOUT_S = 0.5


def follow_cells(flush: Callable[[float], bool]) -> None:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if shell is None or process.in_notebook:
        return
    process.in_notebook = True

    def before_cell(*_: object) -> None:
        process.between_cells, process.busy_since = False, monotonic_ns()

    def after_cell(*_: object) -> None:
        process.between_cells = True
        try:
            if process.tracer is not None:
                rest_this_thread(process.tracer, idle=True)
                flush(_FLUSH_TIMEOUT_S)
        except Exception:
            report_fault("ending a cell")

    shell.events.register("pre_run_cell", before_cell)
    shell.events.register("post_run_cell", after_cell)
