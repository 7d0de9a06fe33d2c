"""Works out why the process is ending.

Python keeps an uncaught exception for exit handlers, but not a `SystemExit`. So the functions that exit are
wrapped to note their code, and the script's own frame shows whether the script ran to its end after all.
"""

from __future__ import annotations

import builtins
import functools
import multiprocessing
import opcode
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterable
from time import monotonic_ns
from types import FrameType, ModuleType
from typing import Any, NamedTuple

from otel_torch._common import names
from otel_torch._common.attributes import clean_text, describe_exception, exception_name
from otel_torch._common.error_texts import is_from_communication
from otel_torch._common.faults import report_fault
from otel_torch._common.interrupts import code_of_handler
from otel_torch._common.names import Outcome
from otel_torch._common.spans import Attributes
from otel_torch._monitors.frames import handled_exception, innermost_frame
from otel_torch._recording.ending import interrupting_exception
from otel_torch._recording.live_span import is_failure
from otel_torch._recording.loop import Loop, this_thread
from otel_torch._recording.tracer import process

_LONGEST_CHAIN = 20
# A launcher's own code, which calls the script's, may ask for the same exit again.
_SAME_EXIT_NS = 5_000_000_000


class Ending(NamedTuple):
    outcome: str
    exit_code: int | None = None
    # The attributes of OpenTelemetry's exception event, if it failed.
    exception: Attributes | None = None


_FINISHED = Ending(Outcome.FINISHED)
_TERMINATED = Ending(Outcome.KILLED, -signal.SIGTERM)
_script: FrameType | None = None
_requested = 0, _FINISHED  # when an exit was last asked for, and which
_listeners: dict[int, Callable[[Ending], None]] = {}  # by process id, since a fork inherits them


def follow_exits() -> None:
    """Call once."""
    global _script
    frame = innermost_frame(threading.main_thread().ident or 0)
    while frame and (frame.f_code.co_name, frame.f_globals.get("__name__")) != ("<module>", "__main__"):
        frame = frame.f_back
    _script = frame
    # Without the `site` module there is no `exit` or `quit`.
    for module, name in ((sys, "exit"), (builtins, "exit"), (builtins, "quit"), (os, "_exit")):
        if hasattr(module, name):
            note = _note_immediate_exit if module is os else _note_request
            setattr(module, name, _ExitFunction(module, name, note))


def before_immediate_exit(listener: Callable[[Ending], None]) -> None:
    """`os._exit` runs no exit handler. The listener may wait only for a moment: the process may be hung."""
    _listeners[os.getpid()] = listener


def ending_so_far() -> Ending:
    """For `shutdown()`, which a `finally` block may call while an exception is on its way up."""
    error = interrupting_exception(this_thread.loop)
    return _FINISHED if error is None else _raised(error)


def ending_at_exit(last_phase_start: int, is_cut_off: bool) -> Ending:
    """`is_cut_off` says that the training loop had not come to an end by itself."""
    global _script
    script, _script = _script, None  # it would keep the script's globals alive
    if process.in_notebook or hasattr(sys, "ps1"):
        return _FINISHED  # there `last_value` is an old exception that ended nothing
    # A child of `multiprocessing` runs its exit handlers while the exception is still on its way up.
    if (error := _uncaught() or sys.exc_info()[1]) is not None:
        return _raised(error)
    is_known = script is not None and multiprocessing.parent_process() is None
    if script and is_known and opcode.opname[script.f_code.co_code[script.f_lasti]].startswith("RETURN"):
        return _FINISHED
    if _requested[0] > last_phase_start:
        return _requested[1]
    # Somebody raised SystemExit, and only the launcher will learn its code.
    return Ending(Outcome.EXIT if is_cut_off else Outcome.UNKNOWN) if is_known else _FINISHED


def being_handled(loop: Loop) -> Attributes | None:
    """For the watchdog: the exception whose `except` or `finally` block the loop's thread is in."""
    error = handled_exception(loop.thread_id)
    is_new = isinstance(error, Exception) and id(error) != loop.handled_id and is_failure(error)
    return _describe_plainly(error) if error and is_new else None


def _describe_plainly(error: BaseException) -> Attributes:
    """Like `describe_exception`, but it runs none of the application's code and reads no file."""
    words = (str(part) for part in error.args if type(part) in (str, int))
    return {
        names.EXCEPTION_TYPE: exception_name(type(error)),
        names.EXCEPTION_MESSAGE: clean_text(" ".join(words)),
        "exception.stacktrace": _stack_text(traceback.walk_tb(error.__traceback__)),
    }


class _ExitFunction:
    """Stands in for a function that exits. Like a built-in, it pickles by name and never becomes a method."""

    def __init__(
        self, module: ModuleType, name: str, note: Callable[[object, FrameType | None], None]
    ) -> None:
        original = getattr(module, name)
        functools.update_wrapper(self, original, updated=())
        self._original, self._name, self._note, self.__module__ = original, name, note, module.__name__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            self._note(next(iter((*args, *kwargs.values())), None), sys._getframe().f_back)
        except Exception:
            report_fault("noting an exit code")
        return self._original(*args, **kwargs)

    def __reduce__(self) -> str:
        return self._name

    def __repr__(self) -> str:
        return repr(self._original)


def _note_request(status: object, frame: FrameType | None) -> None:
    global _requested
    # Python ignores a SystemExit once the script has ended, as in an exit handler.
    has_ended = getattr(threading, "_SHUTTING_DOWN", False)
    if threading.current_thread() is threading.main_thread() and not has_ended:
        now, ending = monotonic_ns(), _exit_with(status, sys.exc_info()[1], frame)
        is_repeated = ending.exit_code == _requested[1].exit_code and now - _requested[0] < _SAME_EXIT_NS
        _requested = now, _requested[1] if is_repeated else ending


def _note_immediate_exit(status: object, frame: FrameType | None) -> None:
    if isinstance(status, int) and (listener := _listeners.get(os.getpid())):
        listener(_exit_with(status, sys.exc_info()[1], frame))


def _uncaught() -> BaseException | None:
    """pytest and debuggers set `last_value` too, but only an uncaught one has left the outermost frame."""
    error: BaseException | None = getattr(sys, "last_value", None)
    frames = error and error.__traceback__
    return error if frames and frames.tb_frame.f_back is None else None


def _raised(error: BaseException) -> Ending:
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if isinstance(error, SystemExit):
        if frames and frames[-1].f_globals is globals():
            return _requested[1]
        return _exit_with(error.code, error.__context__, frames[-1] if frames else None)
    if _is_in_sigterm_handler(frames):
        return _TERMINATED
    return Ending(Outcome.EXCEPTION, None, describe_exception(_deciding(error)))


def _exit_with(status: object, handled: BaseException | None, frame: FrameType | None) -> Ending:
    stack = list(traceback.walk_stack(frame))[::-1] if frame else []
    if _is_in_sigterm_handler(frame for frame, _ in stack):
        return _TERMINATED
    code = 0 if status is None else int(status) % 256 if isinstance(status, int) else 1
    if not code:
        return Ending(Outcome.FINISHED, 0)
    # `torch.multiprocessing.spawn` and many scripts turn an exception into an exit code.
    if isinstance(handled, Exception) and id(handled) != this_thread.loop.handled_id:
        return Ending(Outcome.EXCEPTION, code, describe_exception(_deciding(handled)))
    exception = {**_describe_plainly(SystemExit(status)), "exception.stacktrace": _stack_text(stack)}
    return Ending(Outcome.EXIT, code, exception)


def _is_in_sigterm_handler(frames: Iterable[FrameType]) -> bool:
    """A process that ends there was told to stop, and has not failed by itself."""
    handler = code_of_handler(signal.getsignal(signal.SIGTERM))
    return any(frame.f_code is handler for frame in frames)


def _deciding(error: BaseException) -> BaseException:
    """The first exception of a chain, if one of them is from communication. Otherwise the last.

    A script may wrap a lost peer's error in its own. And its clean-up after a fault may fail in a barrier.
    """
    chain = [error]
    while len(chain) < _LONGEST_CHAIN and (earlier := chain[-1].__cause__ or chain[-1].__context__):
        if id(earlier) == this_thread.loop.handled_id:
            break  # the whole loop runs in its `except` block
        chain.append(earlier)
    return chain[-1] if any(map(_is_from_communication, chain)) else error


def _is_from_communication(error: BaseException) -> bool:
    described = _describe_plainly(error)
    return is_from_communication(f"{described[names.EXCEPTION_TYPE]}: {described[names.EXCEPTION_MESSAGE]}")


def _stack_text(frames: Iterable[tuple[FrameType, int]]) -> str:
    return "".join(
        f'  File "{f.f_code.co_filename}", line {line}, in {f.f_code.co_name}\n' for f, line in frames
    )
