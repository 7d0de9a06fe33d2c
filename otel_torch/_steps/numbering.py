"""Numbers and keys for a run's steps and evaluations. All the loops of a process share one count."""

from __future__ import annotations

from otel_torch._recording.live_span import Trace, TraceKey


class StepNumbers:
    def __init__(self) -> None:
        self.any_by_hand = False
        # The key of the step that began last.
        self.last_key: TraceKey | None = None
        self.next = 0
        self._next_by_hand = False
        self._count = 0
        self._last_evaluation: tuple[TraceKey | None, int] = None, 0
        self._last_given = -1
        self._repeats = 0

    def assign_next(self, step: Trace) -> None:
        """The key is a count, since `set_step` may renumber the step after its id has been handed out."""
        step.number, step.numbered_by_hand = self.next, self._next_by_hand
        self._count += 1
        step.key = self._count
        self.next += 1
        self._next_by_hand = False

    def assign(self, step: Trace, number: int) -> None:
        """The key is the user's number, so that ranks agree even if they take different steps."""
        if number <= self._last_given:
            self._repeats += 1
        self._last_given = step.number = number
        step.key = number, self._repeats
        self.next, self._next_by_hand = number + 1, False

    def assign_evaluation(self, evaluation: Trace) -> None:
        """The key is that of the step before it, so that an evaluation on one rank alone shifts nothing."""
        after, count = self._last_evaluation
        self._last_evaluation = self.last_key, count + 1 if after == self.last_key else 1
        evaluation.key = f"{self.last_key}/eval {self._last_evaluation[1]}"

    def renumber(self, step: Trace | None, number: int, by_hand: bool) -> None:
        """Give `number` to the step, or with None to the next one."""
        self.any_by_hand |= by_hand
        if step is None:
            self.next, self._next_by_hand = number, by_hand
        else:
            step.number, step.numbered_by_hand = number, by_hand
            self.next = number + 1
