"""Questions about a loop's beginning that only later events can answer.

Later steps are judged by the ones before them. The first has none, so the detector waits with it. Each
question is a generator: it is sent the events that follow, and returns as soon as it knows.
"""

from __future__ import annotations

from collections.abc import Generator, Hashable
from typing import NamedTuple, TypeAlias, TypeVar

from otel_torch._recording import events
from otel_torch._recording.events import LoopEvent

_T = TypeVar("_T")
Question: TypeAlias = Generator[None, LoopEvent, _T]

_UPDATES = (events.UPDATE, events.BARE_UPDATE)
_WORK = (events.FETCH, events.FORWARD, events.TRAINING, events.INFERENCE, events.CALL, events.BACKWARD)


class Habits(NamedTuple):
    """How a loop's steps begin."""

    # True while every step has started with an eval-mode forward and no fetch (a rollout or a teacher model).
    rolls_out: bool = True
    # The last step began with a fetch of its own, so the next fetch ends it.
    fed: bool = False
    # The last step fetched its successor's batch between its forward and its backward, as nanoGPT does.
    fetches_ahead: bool = False


def first_habits(has_fetched: bool) -> Question[Habits]:
    """Is the eval-mode pass before the first forward a rollout, or an evaluation before training?"""
    fetches_ahead = False
    while (event := (yield)).kind not in (events.BACKWARD, *_UPDATES):
        if event.kind in _WORK:
            fetches_ahead = event.kind == events.FETCH
    if has_fetched and not fetches_ahead:
        return Habits()
    # It was a rollout only if the second step begins in the same way. The first may have several optimizers.
    optimizers: set[Hashable] = set()
    while True:
        while event.kind not in _UPDATES:
            event = yield
        if event.subject[0] in optimizers:
            return Habits(rolls_out=False, fetches_ahead=fetches_ahead)
        while event.kind not in _WORK:
            if event.kind in _UPDATES:
                optimizers.add(event.subject[0])
            event = yield
        if event.kind == events.FETCH:
            # An evaluation begins. The first pass was another only if it fetched too.
            return Habits(rolls_out=not has_fetched, fetches_ahead=fetches_ahead)
        if event.kind in (events.INFERENCE, events.CALL):
            return Habits(fetches_ahead=fetches_ahead)


def only_creates_state(first: Hashable) -> Question[bool]:
    """Do updates that nothing came before only create an optimizer's state, or is the loop made of them?"""
    seen = {first}
    while (event := (yield)).kind not in (*_WORK, events.MARK):
        if event.kind in _UPDATES:
            if event.subject in seen:
                return False
            seen.add(event.subject)
    return True


def until_handler_trains_again() -> Question[None]:
    """Returns once a remote call's handler has shown itself to be a training loop.

    Most handlers do a part of their caller's step, such as a parameter server's update. One that trains again
    after an update of its own, marks a step or opens a distributed autograd context runs a loop.
    """
    has_worked = has_updated = False
    while (kind := (yield).kind) not in (events.MARK, events.TRAINING):
        if kind in (events.FORWARD, events.BACKWARD) and has_updated:
            return
        if kind in (events.FETCH, events.BACKWARD):
            has_worked = True
        elif kind in _UPDATES and has_worked:
            if has_updated:
                return  # the model runs in the optimizer's closure
            has_worked, has_updated = False, True
