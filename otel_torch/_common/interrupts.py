"""Keeps our code from losing Ctrl-C, or the exception that a signal handler raises.

Python runs a handler in whatever code the main thread is in, ours included. The exception would be lost in an
`except` of ours, and in a callback whose exceptions Python prints and discards: a weak reference's, the
garbage collector's or a fork's.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import inspect
import itertools
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

# Makes a thread raise an exception of the given class at its next bytecode.
_raise_in_thread = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_ulong, ctypes.py_object)(
    ("PyThreadState_SetAsyncExc", ctypes.pythonapi)
)
# Marks an interrupt that was raised in that way, since its traceback no longer shows the signal handler.
_RAISED_AGAIN = "_otel_torch_raised_again"


def reraise_interrupt() -> None:
    """Call it first in an `except` block. It raises the exception again if a signal handler raised it."""
    error = sys.exc_info()[1]
    if error is not None and threading.get_ident() == threading.main_thread().ident:
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        if _RAISED_AGAIN in vars(error) or any(itertools.starmap(_is_handler, itertools.pairwise(frames))):
            raise


def _is_handler(caller: FrameType, frame: FrameType) -> bool:
    """A handler is given the frame that it interrupted. It may have dropped that, or uninstalled itself."""
    if frame.f_globals.get("__name__", "").startswith("otel_torch."):
        return False
    for value in frame.f_locals.values():
        if value is caller or (type(value) is tuple and any(item is caller for item in value)):
            return True
    return any(code_of_handler(signal.getsignal(number)) is frame.f_code for number in signal.valid_signals())


def code_of_handler(handler: Any) -> object:
    while isinstance(handler, functools.partial):
        handler = handler.func
    function = handler if inspect.isroutine(handler) else getattr(handler, "__call__", None)  # noqa: B004
    return getattr(function, "__code__", None)


def as_callback(function: Callable[[], object], once: bool = False) -> Callable[[object], object]:
    """Make `function` safe to run where Python discards exceptions. The callback ignores its one argument.

    No `try` covers a function's first instruction, where Python looks for signals. A generator resumes inside
    its `try`, so the callback is a chain of built-ins that resumes one. After an interrupt the function runs
    again, to finish its work, and the interrupt is raised in the code that runs next.

    `function` is kept alive for ever, or with `once` until it has run.
    """
    key = object()
    finish = functools.partial(_unfinished.pop, key, None) if once else None
    runs = _unfinished[key] = _run_when_resumed(function, finish)
    next(runs)
    callback = functools.partial(next, itertools.starmap(_raise_in_thread, runs))
    # Python only lends a callback its weak reference, whose last owner may be `function`.
    vars(callback)["function"] = function
    return callback


# Freeing a generator that waits inside its `try` runs an `except`, where Python 3.10 would lose an interrupt.
_unfinished: dict[object, object] = {}


def _run_when_resumed(
    function: Callable[[], object], finish: Callable[[], object] | None
) -> Iterator[tuple[int, object]]:
    outcome: tuple[int, object] = _NOTHING
    while True:
        try:
            while True:
                yield outcome
                outcome = _NOTHING
                function()
                if finish:
                    finish()
                    return
        except GeneratorExit:
            return
        except BaseException as interrupt:
            outcome = threading.get_ident(), _class_that_gives(interrupt)
            with contextlib.suppress(BaseException):  # one exception is already on its way
                function()
        if finish:
            finish()
            # Outside any `try`, freeing the generator runs no code, in which the interrupt could be lost.
            yield outcome
            return


# No thread has the id 1, since ids are addresses. From Python 3.12, one that is about to start has the id 0.
_NOTHING = 1, None


def _class_that_gives(error: BaseException) -> type:
    """Only a class can be raised in this way, and the application must get the very exception."""
    if type(error) is KeyboardInterrupt and not error.args:
        return KeyboardInterrupt  # Python 3.10 ends by SIGINT only for this very class
    vars(error)[_RAISED_AGAIN] = True
    return type(type(error).__name__, (type(error),), {"__new__": lambda *_: error})
