"""A range of events whose trace is not known yet. It keeps only what the rules ask about."""

from __future__ import annotations

from otel_torch._recording import events
from otel_torch._recording.events import LoopEvent

# More forwards than anyone makes to try a model out or warm it up.
_MOST_TRIALS = 16


class Undecided:
    fetches = backwards = 0
    # Phases other than fetches.
    calls = 0
    # A module ran in eval() mode without gradients, before anything trained.
    evaluated = False
    # A forward in training mode, a backward or an update ran.
    trains = False
    # A fetch came between a forward and its backward, so it was for the next step.
    fetched_ahead = False
    failed = False

    def __init__(self, first: LoopEvent) -> None:
        self.first = first
        self.count = 0
        self._last_phase = first.kind

    @property
    def only_evaluated(self) -> bool:
        return self.evaluated and not self.trains

    @property
    def is_for_request(self) -> bool:
        """Whether it began, with no fetch, under another library's span."""
        return not self.fetches and self.first.caller is not None and self.first.caller.is_foreign

    @property
    def is_long_pass(self) -> bool:
        """Whether it is many calls that do not train, with no span round them to hold them together."""
        return self.calls > _MOST_TRIALS and not self.trains and self.first.caller is None

    @property
    def is_fed(self) -> bool:
        """Whether it fetched its own batch."""
        return self.fetches > 0 and not self.fetched_ahead

    def add_phase(self, kind: str) -> None:
        self.count += 1
        if kind == events.FETCH:
            self.fetches += 1
        else:
            if kind == events.BACKWARD:
                self.backwards += 1
                self.fetched_ahead |= self.trains and self._last_phase == events.FETCH
            self.calls += 1
            if kind in events.TRAINING_KINDS:
                self.trains = True
            elif kind == events.INFERENCE and not self.trains:
                self.evaluated = True
        self._last_phase = kind
