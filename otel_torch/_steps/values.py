"""Gives the numbers that one loop records to their steps."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping

from otel_torch._common.step_values import BACKWARD_LOSS, TRAINER_LOSS, Reading, StepValues
from otel_torch._recording.live_span import Trace

_MAX_WAITING = 1024


class ValuePlacer:
    def __init__(self) -> None:
        self._for_next_step: deque[Mapping[str, Reading]] = deque(maxlen=_MAX_WAITING)
        # Names that were recorded before the first step began. With no fetch to show where a step begins,
        # that is the only sign that the loop records them at the top, and not at the bottom.
        self._leading: set[str] = set()
        self._has_stepped = False

    def place(self, readings: Mapping[str, Reading], trace: Trace | None, is_between_steps: bool) -> None:
        if trace is not None and not (is_between_steps and self._leading.issuperset(readings)):
            trace.values = trace.values or StepValues()
            trace.values.update(readings)
        elif BACKWARD_LOSS not in readings and TRAINER_LOSS not in readings:
            self._for_next_step.append(readings)
            if not self._has_stepped and len(self._leading) < _MAX_WAITING:
                self._leading.update(readings)

    def begin_step(self, trace: Trace) -> None:
        self._has_stepped = True
        while self._for_next_step:
            self.place(self._for_next_step.popleft(), trace, is_between_steps=False)
