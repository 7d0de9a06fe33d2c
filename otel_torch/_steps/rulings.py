"""What `StepDetector` answers. Its rulings place every event exactly once, in the order of the log."""

from __future__ import annotations

from typing import Final, NamedTuple, TypeAlias

from otel_torch._recording.events import LoopEvent

# These four begin a trace.
NEW_STEP: Final = "step"
NEW_EVAL: Final = "eval"
NEW_OTHER: Final = "other"  # work that no update followed
MARKED_STEP: Final = "marked"  # its last event is the `step()` that ends it

OPEN: Final = "open"  # the trace that is open
NEXT: Final = "next"  # the trace that begins next, whose time starts where the last one ended
OUTSIDE: Final = "outside"  # no step: under the span that was current, or a trace of their own
NOWHERE: Final = "nowhere"  # they were nothing, and have no spans


class Place(NamedTuple):
    """The next `events` events, of which `first` is the first, go to `where`."""

    where: str
    events: int
    first: LoopEvent


class Close(NamedTuple):
    """The open trace ends where `before` begins, or with None where its own last phase ends."""

    before: LoopEvent | None


class Number(NamedTuple):
    """A NUMBER event is for the open step if `may_be_for_open_step`, and otherwise for the next."""

    event: LoopEvent
    may_be_for_open_step: bool


Ruling: TypeAlias = Place | Close | Number
