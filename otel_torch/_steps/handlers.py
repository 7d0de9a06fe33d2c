"""Finds the steps in one remote call's handler, if it has any of its own."""

from __future__ import annotations

from otel_torch._recording import events
from otel_torch._recording.events import LoopEvent
from otel_torch._steps import hindsight
from otel_torch._steps.detector import MAX_LOOKAHEAD, StepDetector
from otel_torch._steps.rulings import OUTSIDE, Place, Ruling


class HandlerDetector(StepDetector):
    """Its events wait until the handler has shown itself to be a training loop, or has returned.

    Until then they most likely belong under the server span, which is outside every step of this process.
    """

    def __init__(self) -> None:
        super().__init__()
        self._waiting: list[LoopEvent] | None = []
        self._question = hindsight.until_handler_trains_again()
        next(self._question)

    def feed(self, event: LoopEvent) -> list[Ruling]:
        waiting = self._waiting
        if waiting is None:
            return super().feed(event)
        waiting.append(event)
        try:
            self._question.send(event)
        except StopIteration:
            self._waiting = None
            return [ruling for event in waiting for ruling in self.feed(event)]
        if event.kind != events.END and len(waiting) < MAX_LOOKAHEAD:
            return []
        self._waiting = []
        return [Place(OUTSIDE, len(waiting), waiting[0])]
