"""Numbers the iterators that batches come from, and logs the moment at which a loop lets go of one.

A `break` frees the iterator, and ends the last step. An exception that leaves the loop frees it too, but that
step must stay open, so that it can be failed if nobody catches the exception.
"""

from __future__ import annotations

import inspect
import itertools
import opcode
import sys
import traceback
from types import CodeType, FrameType

from otel_torch._common.faults import report_fault
from otel_torch._common.weak import when_freed
from otel_torch._recording import events
from otel_torch._recording.ending import interrupting_exception
from otel_torch._recording.events import LoopEvent
from otel_torch._recording.loop import Loop, this_thread
from otel_torch._recording.tracer import process

# The instructions that drop a `for` loop's iterator when it ends, or at a `break` or a `return`.
_LEAVING = ("FOR_ITER", "END_FOR", "POP_ITER", "POP_TOP")
# Where a generator is when it has been closed, or has come to its end.
_CLOSING = ("YIELD_VALUE", "RESUME", "RERAISE", "RETURN_VALUE", "RETURN_CONST")
# Callers of a fetch that are searched for its `for` loop, past wrappers such as progress bars.
_MAX_FRAMES = 16

_numbers: dict[int, int] = {}  # by the iterator's id
_count = itertools.count(1)


def number_of(iterator: object, loop: Loop) -> int:
    """Unlike an id, the number is never used again."""
    return _numbers.get(id(iterator)) or _watch(iterator, loop)


def _watch(iterator: object, loop: Loop) -> int:
    key, number = id(iterator), next(_count)
    for_loops = _enclosing_for_loops()

    def freed() -> None:
        try:
            _numbers.pop(key, None)
            if (tracer := process.tracer) is not None and not loop.is_over:
                is_own = this_thread.loop is loop and loop.is_between_phases
                loop.has_lost_loader = is_own and _is_unwinding(loop, for_loops)
                has_left = is_own and not loop.has_lost_loader
                tracer.log.append(
                    LoopEvent(events.LEFT_LOADER if has_left else events.LOST_LOADER, number, loop)
                )
        except Exception:
            report_fault("following a loader")

    when_freed(iterator, freed)
    _numbers[key] = number
    return number


def _enclosing_for_loops() -> list[CodeType]:
    """The code of the function whose `for` statement asks for this batch, and of generators in between."""
    found = []
    for frame, _ in itertools.islice(traceback.walk_stack(sys._getframe()), _MAX_FRAMES):
        if _instruction(frame) == "FOR_ITER":
            found.append(frame.f_code)
            if not _is_generator(frame):
                break
    return found


def _is_unwinding(loop: Loop, for_loops: list[CodeType]) -> bool:
    """Whether an exception frees the iterator. A callback cannot see one that is on its way up."""
    if interrupting_exception(loop) is not None:
        return True  # a trainer is cleaning up after it
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if _is_generator(frame):
            if frame.f_code in for_loops and _instruction(frame) not in _LEAVING + _CLOSING:
                return True
        elif not frame.f_globals.get("__name__", "").startswith("otel_torch."):
            return frame.f_code in for_loops and _instruction(frame) not in _LEAVING
    return False


def _is_generator(frame: FrameType) -> bool:
    return bool(frame.f_code.co_flags & inspect.CO_GENERATOR)


def _instruction(frame: FrameType) -> str:
    """A frame that has called Python code can point at the cache entries after its instruction."""
    code, at = frame.f_code.co_code, frame.f_lasti
    while at > 0 and opcode.opname[code[at]] == "CACHE":
        at -= 2
    return opcode.opname[code[at]]
