"""The events from which steps are found. Each says what a hook saw, and nothing about steps."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, Final, NamedTuple

from otel_torch._recording.live_span import LiveSpan
from otel_torch._recording.loop import Loop

# A phase that is inside no other begins.
FETCH: Final = "fetch"  # subject: a number for the iterator, or None for a function
FORWARD: Final = "forward"  # a module in training mode, with gradients
INFERENCE: Final = "inference"  # a module in eval() mode, without gradients
CALL: Final = "call"  # any other module, such as a loss
BACKWARD: Final = "backward"
UPDATE: Final = "update"  # subject: the optimizer's id, and that of the first parameter that it holds now
BARE_UPDATE: Final = "bare_update"  # an update with no backward before it, by an optimizer with no state
UNMARKED: Final = "unmarked"  # what the reader makes of those that train, once `step()` is in use

# The thread says that it is training, as by opening a distributed autograd context.
TRAINING: Final = "training"
# `step()` is entered. Subject: its number, or None.
MARK: Final = "mark"

# What became of the latest phase or of an iterator, which is the subject of the last two.
EXHAUSTED: Final = "exhausted"  # the fetch found no batch
FAILED: Final = "failed"
LEFT_LOADER: Final = "left_loader"  # the loop let go of its iterator, as by `break`
LOST_LOADER: Final = "lost_loader"  # the iterator was freed in another way, as by an exception

# These go wherever the loop is at that moment, and change nothing.
SPAN: Final = "span"  # subject: on another thread, the phase after which the context was copied
PAUSE: Final = "pause"
COLLECTION: Final = "collection"  # a garbage collection on any thread
VALUES: Final = "values"  # subject: numbers by attribute name, and the marked step around them if any

NUMBER: Final = "number"  # subject: the number, whether it was given by hand, and the phase or step around it
FLUSH: Final = "flush"  # close what is over
END: Final = "end"  # nothing more is coming
IDLE: Final = "idle"  # the time until the next trace belongs to none, as between a notebook's cells
CRASH: Final = "crash"  # an uncaught exception; subject: a function to call with the rank span

TRAINING_KINDS: Final = frozenset({FORWARD, TRAINING, BACKWARD, UPDATE, BARE_UPDATE})
# After these, the thread is on its way to an update.
MID_STEP_KINDS: Final = frozenset({FETCH, FORWARD, TRAINING, BACKWARD})


class Caller(NamedTuple):
    """The trace of the span that was open around an event, where that is no step or evaluation."""

    trace: Hashable
    # Another library began it, as a web server does for a request.
    is_foreign: bool


@dataclass(slots=True, eq=False)
class LoopEvent:
    kind: str
    subject: Any = None
    loop: Loop | None = None
    # The span that begins with the event, and gives it its time.
    span: LiveSpan | None = None
    # What the context held as its span. Reading the log makes a `Parent` of it, and fills in the caller.
    current: Any = None
    caller: Caller | None = None
