"""Numbers and keys for a run's steps and passes. Callers hold the tracer's lock."""

from __future__ import annotations

from otel_torch._tracing.records import Trace


class StepNumbers:
    def __init__(self) -> None:
        self.detecting = True
        self.by_hand = False
        self._next = 0
        self._next_by_hand = False
        self._count = 0
        self._last_key = "start"
        self._passes = 0
        self._last_given = -1
        self._repeats = 0

    def assign_next(self, step: Trace) -> None:
        """Keyed by count, since `set_step` may renumber it after its id has been handed out."""
        step.number, step.numbered_by_hand = self._next, self._next_by_hand
        self._count += 1
        self._follow(step, self._next, f"step {self._count}")

    def assign(self, step: Trace, number: int) -> None:
        """Keyed by the user's number, so that ranks agree even if they take different steps."""
        if number <= self._last_given:
            self._repeats += 1
        self._last_given = step.number = number
        self._follow(step, number, f"number {number}/{self._repeats}")

    def assign_pass(self, evaluation: Trace) -> None:
        self._passes += 1
        evaluation.key = f"{self._last_key}/eval {self._passes}"

    def renumber(self, step: Trace | None, number: int, by_hand: bool) -> None:
        """Give `number` to the step, or with None to the next one."""
        self.by_hand |= by_hand
        if step is None:
            self._next, self._next_by_hand = number, by_hand
        else:
            step.number, step.numbered_by_hand = number, by_hand
            self._next = number + 1

    def taken(self, step: Trace) -> None:
        """Passes are keyed by the step before them, so one on a single rank shifts nothing."""
        self._last_key, self._passes = step.key or "", 0

    def _follow(self, step: Trace, number: int, key: str) -> None:
        step.key = key
        self._next, self._next_by_hand = number + 1, False
