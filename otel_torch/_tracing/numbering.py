"""Numbers and keys for a run's steps and passes. Callers hold the tracer's lock, or have its only loop."""

from __future__ import annotations

from otel_torch._tracing.ids import Key
from otel_torch._tracing.records import Trace


class StepNumbers:
    def __init__(self) -> None:
        self.detecting = True
        self.by_hand = False
        self._next = 0
        self._next_by_hand = False
        self._count = 0
        self.last_key: Key | None = None
        self._last_pass: tuple[Key | None, int] = None, 0
        self._last_given = -1
        self._repeats = 0

    def assign_next(self, step: Trace) -> None:
        """Keyed by count, since `set_step` may renumber it after its id has been handed out."""
        step.number, step.numbered_by_hand = self._next, self._next_by_hand
        self._count += 1
        step.key = self._count
        self._next += 1
        self._next_by_hand = False

    def assign(self, step: Trace, number: int) -> None:
        """Keyed by the user's number, so that ranks agree even if they take different steps."""
        if number <= self._last_given:
            self._repeats += 1
        self._last_given = step.number = number
        step.key = number, self._repeats
        self._next, self._next_by_hand = number + 1, False

    def assign_pass(self, evaluation: Trace) -> None:
        """Keyed by the step before it, so that a pass on one rank alone shifts nothing."""
        after, count = self._last_pass
        self._last_pass = self.last_key, count + 1 if after == self.last_key else 1
        evaluation.key = f"{self.last_key}/eval {self._last_pass[1]}"

    def renumber(self, step: Trace | None, number: int, by_hand: bool) -> None:
        """Give `number` to the step, or with None to the next one."""
        self.by_hand |= by_hand
        if step is None:
            self._next, self._next_by_hand = number, by_hand
        else:
            step.number, step.numbered_by_hand = number, by_hand
            self._next = number + 1
