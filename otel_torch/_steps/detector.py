"""Finds the steps and evaluations in one loop's events. It needs no torch, thread, lock or clock.

Events stay undecided until a later one shows what they were: an update shows a step, and the next fetch an
evaluation. There is one rule for each kind of event. docs/reference/steps.md has the loop shapes that
they add up to, and tests/steps/test_detector.py has a row for each.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from otel_torch._recording import events
from otel_torch._recording.events import Caller, LoopEvent
from otel_torch._steps import hindsight
from otel_torch._steps.hindsight import Habits, Question
from otel_torch._steps.rulings import (
    MARKED_STEP,
    NEW_EVAL,
    NEW_OTHER,
    NEW_STEP,
    NEXT,
    NOWHERE,
    OPEN,
    OUTSIDE,
    Close,
    Number,
    Place,
    Ruling,
)
from otel_torch._steps.undecided import Undecided

# More backward passes than anyone accumulates.
_BACKWARDS_WITHOUT_UPDATE = 2048
# A question that is open after so many events, or at one of these, gets its default answer.
MAX_LOOKAHEAD = 4096
_CANNOT_WAIT = (events.FLUSH, events.END, events.CRASH, events.MARK)


class _Lookahead(NamedTuple):
    question: Question[Any]
    # Rules on the events once there is an answer, which is None for the default.
    resume: Callable[[Any, list[LoopEvent]], None]
    guess: str
    events: list[LoopEvent]


class StepDetector:
    def __init__(self) -> None:
        self.has_stepped = False
        # Backward runs and no optimizer does.
        self.is_unreadable = False
        # The latest fetch was from an iterator that is still alive.
        self.has_loader = False
        self.undecided: Undecided | None = None
        # NEW_STEP or NEW_EVAL, while a trace of that kind is open.
        self._open: str | None = None
        # None until the first step's are known.
        self._habits: Habits | None = None
        self._lookahead: _Lookahead | None = None
        self._rulings: list[Ruling] = []
        # What has updated in the open step, and in the one before.
        self._updated: set[tuple[Hashable, Hashable]] = set()
        self._updated_before: set[tuple[Hashable, Hashable]] = set()
        # The iterators of the latest fetch, of the last step that fetched, and of an evaluation since then.
        self._iterator = self._step_iterator = self._eval_iterator = None
        # The latest fetch found no batch. A loader that reads ahead still has one to give after that.
        self._exhausted = False
        self._step_caller: Caller | None = None

    def feed(self, event: LoopEvent) -> list[Ruling]:
        """Take the next event, and return the rulings that it made possible."""
        if self._lookahead is None:
            _RULES[event.kind](self, event)
        else:
            self._look_ahead(self._lookahead, event)
        rulings, self._rulings = self._rulings, []
        return rulings

    # Questions. None of them changes anything.

    def guess(self) -> str:
        """Where the undecided events, or the next one, most likely go: OPEN, NEW_STEP or OUTSIDE."""
        held = self.undecided
        if self._lookahead is not None:
            return self._lookahead.guess
        if held is None:
            return OPEN if self._open == NEW_STEP or (self._open and not self._exhausted) else OUTSIDE
        if self._is_in_fed_step or (self._open == NEW_EVAL and self._belongs_to_evaluation(held)):
            return OPEN
        return NEW_STEP if self.has_stepped or held.trains else OUTSIDE

    @property
    def is_sure_of_guess(self) -> bool:
        """Whether only a missing update could prove `guess` wrong."""
        return self.undecided is None or (self.undecided.trains and self._open is None)

    @property
    def is_training(self) -> bool:
        """Whether the loop has stepped, or is on its way to its first update."""
        return self.has_stepped or self.awaits_backward

    @property
    def has_trained(self) -> bool:
        return self.has_stepped or (self.undecided is not None and self.undecided.backwards > 0)

    @property
    def awaits_backward(self) -> bool:
        is_first_step = self._lookahead is not None and self._lookahead.guess == NEW_STEP
        return is_first_step or (self.undecided is not None and self.undecided.trains)

    @property
    def is_mid_training(self) -> bool:
        """Whether the loop is surely in the middle of training, and not done or idle."""
        in_epoch = self.has_loader and (self.undecided is not None or self._open == NEW_STEP)
        return self.has_stepped and (in_epoch or self.awaits_backward)

    @property
    def updates_in_steps(self) -> tuple[int, int]:
        """How many updates the latest step has had, and how many it will most likely have in all."""
        return max(len(self._updated), 1), max(len(self._updated), len(self._updated_before), 1)

    # The rules.

    def _on_fetch(self, event: LoopEvent) -> None:
        if (held := self.undecided) is not None:
            if self._was_evaluation(held) or (held.only_evaluated and held.is_long_pass):
                self._evaluate(held)
            elif self._open == NEW_STEP:
                if held.trains and not self._is_in_fed_step:
                    self._close(held.first)  # the next step has begun, and is fetching ahead
                else:
                    self._place(OPEN)
            elif self._was_trial(held) and event.subject is not None:
                self._place(OUTSIDE)  # a look at one batch, or a trial forward, before the loop proper
        if self._open == NEW_STEP:
            self._close(event)
        self._iterator, self.has_loader, self._exhausted = event.subject, event.subject is not None, False
        self._hold(event)

    def _on_call(self, event: LoopEvent) -> None:
        """A module call that does not train."""
        self._leave_earlier_request(event)
        is_evaluating = self._open == NEW_EVAL and self.undecided is None
        if (is_evaluating or event.kind == events.INFERENCE) and self._serves_request(event):
            self._place_one(OUTSIDE, event)
        elif is_evaluating:
            self._place_one(OPEN, event)  # its next batch, its loss or a metric
        else:
            held = self._hold(event)
            if held.only_evaluated and not held.fetches and self._belongs_to_evaluation(held):
                self._evaluate(held)

    def _on_training(self, event: LoopEvent) -> None:
        """A forward in training mode, or a backward."""
        held = self.undecided
        self._leave_earlier_request(event)
        if self._habits is None and held is not None and held.only_evaluated and not held.is_for_request:
            self._ask(hindsight.first_habits(held.fetches > 0), self._take_habits, NEW_STEP, event)
        elif self._train(event).backwards == _BACKWARDS_WITHOUT_UPDATE:
            self.is_unreadable = True

    def _on_update(self, event: LoopEvent) -> None:
        held = self.undecided
        if self._open == NEW_STEP and not self._repeats_update(event.subject, held):
            self._join_open_step(event)
        else:
            held = self._train(event)
            self._close(held.first)
            self._begin_step(held, NEW_STEP)
        self._updated.add(event.subject)

    def _on_bare_update(self, event: LoopEvent) -> None:
        if self.has_stepped or self.undecided is not None:
            self._on_update(event)
        else:
            self._ask(hindsight.only_creates_state(event.subject), self._take_bare_updates, OUTSIDE, event)

    def _on_mark(self, event: LoopEvent) -> None:
        """A marked step takes in the batch that was fetched just before it, and nothing else."""
        if (held := self.undecided) is not None:
            if self._was_evaluation(held):
                self._evaluate(held)
            elif held.trains or not held.fetches:
                self._place(OPEN if self._open == NEW_STEP else OUTSIDE)
        held = self._hold(event)
        self._close(held.first)
        self._begin_step(held, MARKED_STEP)
        self._open, self._habits = None, Habits(rolls_out=False)

    def _on_unmarked(self, event: LoopEvent) -> None:
        self._close(self._hold(event).first)
        self._place(OUTSIDE)

    def _on_exhausted(self, event: LoopEvent) -> None:
        self._go_along(event)
        if (held := self.undecided) is not None:
            held.fetches -= 1
            if not (held.fetches or held.calls):
                self._place(OPEN if self._open else OUTSIDE)
        self._exhausted = True

    def _on_loader_freed(self, event: LoopEvent) -> None:
        held = self.undecided
        if event.kind == events.LEFT_LOADER and event.subject == self._step_iterator:
            if held is None:
                self._close(None)
            elif held.fetches == 1 and not (held.calls or self._exhausted):
                self._place(OUTSIDE)  # a `break` just after the fetch
        if event.subject == self._iterator:
            self.has_loader = False
        self._go_along(event)

    def _on_failed(self, event: LoopEvent) -> None:
        self._go_along(event)
        if self.undecided is not None:
            self.undecided.failed = True

    def _on_pause(self, event: LoopEvent) -> None:
        """Between two epochs, a pause lies in the time of a trace that has yet to begin."""
        if self.has_stepped and self.guess() == OUTSIDE and event.caller is None:
            self._place_one(OPEN if self._open else NEXT, event)
        else:
            self._go_along(event)

    def _on_number(self, event: LoopEvent) -> None:
        self._rulings.append(Number(event, self._open == NEW_STEP and self.guess() == OPEN))
        self._go_along(event)

    def _on_flush(self, event: LoopEvent) -> None:
        """Close what is over. With END, nothing more is coming, so everything is."""
        is_final = event.kind == events.END
        if is_final or self._open != NEW_STEP or not self._updated < self._updated_before:
            if (held := self.undecided) is not None:
                self._settle(held, is_final)
            self._close(self.undecided.first if self.undecided else None)
        self._go_along(event)

    def _on_crash(self, event: LoopEvent) -> None:
        """The trace that an uncaught exception struck is sent, though it never had its update."""
        if (held := self.undecided) is not None and self.guess() != OPEN:
            is_rollout = self.has_stepped and self._iterator in (None, self._step_iterator)
            if self._was_evaluation(held) and not is_rollout:
                self._evaluate(held)
            elif self.is_training:
                self._close(held.first)
                self._begin_step(held, NEW_STEP)
        self._go_along(event)
        if self.undecided is not None:
            self._place(OPEN if self._open else OUTSIDE)

    def _go_along(self, event: LoopEvent) -> None:
        """The rule for an event that decides nothing: it goes where the events before it go."""
        if self.undecided is None:
            self._place_one(self.guess(), event)
        else:
            self.undecided.count += 1

    # What the rules ask.

    @property
    def _is_in_fed_step(self) -> bool:
        return self._open == NEW_STEP and self._habits is not None and self._habits.fed

    def _was_evaluation(self, held: Undecided) -> bool:
        """Asked when no training has followed. Calls with no loader, before any step, only serve."""
        return held.only_evaluated and (self.has_stepped or held.fetches > 0)

    def _was_trial(self, held: Undecided) -> bool:
        return not (self.has_stepped or self.has_loader or held.backwards or held.is_long_pass)

    def _belongs_to_evaluation(self, held: Undecided) -> bool:
        """Whether these cannot be a step's own fetch, teacher, rollout or generator, whatever follows."""
        habits = self._habits or Habits()
        if held.trains:
            return False
        if held.fetches:
            is_eval_batch = self._iterator == self._eval_iterator not in (None, self._step_iterator)
            return is_eval_batch or (habits.fetches_ahead and not habits.rolls_out)
        return not (habits.rolls_out or self._exhausted or self._is_in_fed_step)

    def _serves_request(self, event: LoopEvent) -> bool:
        """Whether training is over, and this runs in a trace that the application has begun since."""
        if not self.has_stepped or self.undecided is not None or self._open == NEW_STEP:
            return False
        return event.caller is not None and event.caller.is_foreign and event.caller != self._step_caller

    def _repeats_update(self, update: tuple[Hashable, Hashable], held: Undecided | None) -> bool:
        """Other optimizers share a step. So do one's parameter groups, if nothing trains in between."""
        if held is not None and held.trains:
            return any(optimizer == update[0] for optimizer, _ in self._updated)
        return update in self._updated

    # What the rules do.

    def _hold(self, event: LoopEvent) -> Undecided:
        if (held := self.undecided) is None:
            # A step with no fetch of its own ends at whatever follows its last update.
            if self._open == NEW_STEP and not self._is_in_fed_step and self._updated == self._updated_before:
                self._close(event)
            held = self.undecided = Undecided(event)
        held.add_phase(event.kind)
        return held

    def _train(self, event: LoopEvent) -> Undecided:
        """Hold an event that trains. An evaluation that came before it is over."""
        if (held := self.undecided) is not None and held.only_evaluated and self._belongs_to_evaluation(held):
            self._evaluate(held)
        held = self._hold(event)
        if self._open == NEW_EVAL:
            self._close(held.first)
        return held

    def _join_open_step(self, event: LoopEvent) -> None:
        if self.undecided is not None:
            self._place(OPEN)
        self._place_one(OPEN, event)

    def _begin_step(self, held: Undecided, where: str) -> None:
        # Hindsight has judged the first step's rollout, which may have been left under its callers.
        has_rolled_out = held.evaluated or not self.has_stepped
        rolls_out = held.evaluated if self._habits is None else self._habits.rolls_out and has_rolled_out
        self._habits = Habits(rolls_out and not held.is_fed, held.is_fed, held.fetched_ahead)
        if held.fetches:
            self._step_iterator = self._iterator
        self._eval_iterator, self._step_caller = None, held.first.caller
        self._updated_before, self._updated = self._updated, set()
        self._open, self._exhausted, self.has_stepped = NEW_STEP, False, True
        self._place(where)

    def _evaluate(self, held: Undecided) -> None:
        if held.fetches:
            self._eval_iterator = self._iterator
        if self._open == NEW_EVAL:
            self._place(OPEN)
        elif not self.has_stepped and held.first.caller is not None:
            self._place(OUTSIDE)  # pure inference nests under its caller
        else:
            self._close(held.first)
            self._open = NEW_EVAL
            self._place(NEW_EVAL)

    def _leave_earlier_request(self, event: LoopEvent) -> None:
        """Before the first step, what ran for another caller is no part of this one's step."""
        if self.has_stepped or (held := self.undecided) is None:
            return
        if held.calls and not (held.trains or held.fetches) and held.first.caller != event.caller:
            self._place(OUTSIDE)

    def _settle(self, held: Undecided, is_final: bool) -> None:
        if held.trains and held.failed:
            self._close(held.first)
            self._begin_step(held, NEW_STEP)
        elif self._was_evaluation(held):
            self._evaluate(held)
        elif self._open == NEW_STEP and not held.trains:
            self._place(OPEN)
        elif is_final:
            self._close(held.first)
            self.is_unreadable |= held.backwards > 0 and not self.has_stepped
            if self.has_stepped and (held.trains or held.is_long_pass):
                self._open = NEW_OTHER
            self._place(self._open or OUTSIDE)
        elif not (self.has_stepped or held.backwards) and (held.calls or not self.has_loader):
            self._place(OUTSIDE)

    def _place(self, where: str) -> None:
        held, self.undecided = self.undecided, None
        assert held is not None
        self._rulings.append(Place(where, held.count, held.first))

    def _place_one(self, where: str, event: LoopEvent) -> None:
        self._rulings.append(Place(where, 1, event))

    def _close(self, before: LoopEvent | None) -> None:
        if self._open is not None:
            self._open = None
            self._rulings.append(Close(before))

    # Waiting for hindsight.

    def _ask(
        self, question: Question[Any], resume: Callable[[Any, Any], None], guess: str, event: LoopEvent
    ) -> None:
        """Hold back `event` and those after it until `question` has an answer. Then `resume` gets both."""
        next(question)
        self._lookahead = _Lookahead(question, resume, guess, [event])

    def _look_ahead(self, lookahead: _Lookahead, event: LoopEvent) -> None:
        lookahead.events.append(event)
        try:
            lookahead.question.send(event)
            if event.kind not in _CANNOT_WAIT and len(lookahead.events) < MAX_LOOKAHEAD:
                return
            answer = None
        except StopIteration as stop:
            answer = stop.value
        self._lookahead = None
        lookahead.resume(answer, lookahead.events)

    def _replay(self, waited: list[LoopEvent]) -> None:
        for event in waited:
            self._rulings = self.feed(event)

    def _take_habits(self, habits: Habits | None, waited: list[LoopEvent]) -> None:
        self._habits = habits or Habits()
        self._replay(waited)

    def _take_bare_updates(self, only_created_state: bool | None, waited: list[LoopEvent]) -> None:
        if not only_created_state:
            self._on_update(waited.pop(0))
            self._replay(waited)
            return
        for event in waited:
            if event.kind in (events.UPDATE, events.BARE_UPDATE):
                self._place_one(NOWHERE, event)
            else:
                self._replay([event])


_RULES: dict[str, Callable[[StepDetector, LoopEvent], None]] = {
    events.FETCH: StepDetector._on_fetch,
    events.INFERENCE: StepDetector._on_call,
    events.CALL: StepDetector._on_call,
    events.FORWARD: StepDetector._on_training,
    events.TRAINING: StepDetector._on_training,
    events.BACKWARD: StepDetector._on_training,
    events.UPDATE: StepDetector._on_update,
    events.BARE_UPDATE: StepDetector._on_bare_update,
    events.MARK: StepDetector._on_mark,
    events.UNMARKED: StepDetector._on_unmarked,
    events.EXHAUSTED: StepDetector._on_exhausted,
    events.LEFT_LOADER: StepDetector._on_loader_freed,
    events.LOST_LOADER: StepDetector._on_loader_freed,
    events.FAILED: StepDetector._on_failed,
    events.PAUSE: StepDetector._on_pause,
    events.COLLECTION: StepDetector._on_pause,
    events.NUMBER: StepDetector._on_number,
    events.FLUSH: StepDetector._on_flush,
    events.END: StepDetector._on_flush,
    events.CRASH: StepDetector._on_crash,
    events.SPAN: StepDetector._go_along,
    events.VALUES: StepDetector._go_along,
    events.IDLE: StepDetector._go_along,
}
