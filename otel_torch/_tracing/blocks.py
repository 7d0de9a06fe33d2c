"""Begins and ends the span of a block, and chooses its parent and its clock."""

from __future__ import annotations

from asyncio import _get_running_loop
from time import monotonic_ns
from typing import Any, TypeAlias

from otel_torch import _names
from otel_torch._clocks.marks import Mark
from otel_torch._clocks.memory import PeakWatch, watch_peak
from otel_torch._faults import report_fault
from otel_torch._finished import Site
from otel_torch._tracing.context import get_context, span_in
from otel_torch._tracing.records import Parent, Record
from otel_torch._tracing.scope import Scope
from otel_torch._tracing.stretch import parent_from
from otel_torch._tracing.tracer import Tracer, process, record_failure, this_thread

# A CUDA device's index, or one of the three below.
Device: TypeAlias = int
AUTOMATIC, HOST, CURRENT_CUDA = -1, -2, -3


class OpenBlock(Scope):
    def __init__(self, tracer: Tracer, site: Site) -> None:
        self.hold(tracer, Record(site, 0, None))
        self.device: Device = AUTOMATIC
        self.memory = False
        self._peak: PeakWatch | None = None

    def open(self) -> bool:
        """False if it has been opened before."""
        if self._token is not None or self.record.finished:
            return False
        try:
            context = get_context()
            parent = find_parent(self.tracer, span_in(context))
            Scope.begin(self, context, parent, monotonic_ns(), mark_for(self.tracer, self.device))
            if self.memory and (mark := self.record.start_mark) and not mark.fallback:
                self._peak = watch_peak(mark.device)
        except Exception:
            report_fault("starting a span")
        return True

    def close(self, error: BaseException | None) -> None:
        record = self.record
        try:
            if error is not None and not record.finished:
                record_failure(record, error)
            if self._peak is not None:
                peak = self._peak.finish()
                if not record.finished:
                    record.attributes = {**(record.attributes or {}), _names.MEMORY_PEAK_BYTES: peak}
            self.tracer.finish(record)
            Scope.leave(self)
        except Exception:
            report_fault("ending a span")


def find_parent(tracer: Tracer, current: Any) -> Parent:
    """The parent of a span that starts while `current` is the current one."""
    parent = None if current is None else parent_from(current)
    if parent is None:
        if tracer.backward is not None and _in_backward():
            return tracer.backward
        tracer.identity.notice()
    return parent


def mark_for(tracer: Tracer | None, device: Device) -> Mark | None:
    if device == AUTOMATIC:
        if this_thread.uses_device or (tracer and tracer.backward and _in_backward()):
            # A coroutine's span would take in whatever the others queue meanwhile.
            return _mark(tracer, None) if _get_running_loop() is None or process.in_notebook else None
        return None
    if device == CURRENT_CUDA:
        return _mark(tracer, None) or _mark(tracer, 0)
    return None if device == HOST else _mark(tracer, device)


def _mark(tracer: Tracer | None, device: int | None) -> Mark | None:
    return process.clock.mark(device) if tracer is None else tracer.mark(device)


def _in_backward() -> bool:
    import torch

    return bool(torch._C._current_graph_task_id() != -1)
