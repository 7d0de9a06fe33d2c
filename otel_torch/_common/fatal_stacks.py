"""Finds the stack that Python's `faulthandler` printed as a process died of a signal.

We never enable `faulthandler`: that would install signal handlers, and change where the user's own dump goes.
So there is a stack if the user enabled it, and the process's stderr was a file.
"""

from __future__ import annotations

import os
import re
import signal
import threading
from typing import Any

from otel_torch._common import names

_OPENING = "Fatal Python error: "
_SIGNALS = {
    "Segmentation fault": signal.SIGSEGV,
    "Aborted": signal.SIGABRT,
    "Bus error": signal.SIGBUS,
    "Illegal instruction": signal.SIGILL,
    "Floating": signal.SIGFPE,
}
_FRAME = re.compile(r'^  File "(.+)", line (\d+) in (.+)', re.MULTILINE)
_MOST_FRAMES = 20
_SEARCHED_BYTES = 2**20


def describe_stderr() -> dict[str, Any]:
    """Ranks may share a log. A dump names its threads, and their ids differ from process to process."""
    return {"stderr": os.path.realpath("/proc/self/fd/2"), "thread": threading.main_thread().ident}


def find_fatal_stack(stderr: str, thread: int) -> dict[str, Any]:
    """The signal and the stack as a span's attributes, or none."""
    dumps = _tail(stderr).split(_OPENING)[1:]
    dump = next((dump for dump in reversed(dumps) if f"{thread:#018x}" in dump), "")
    if not (number := next((n for text, n in _SIGNALS.items() if dump.startswith(text)), 0)):
        return {}
    # A thread that Python did not start has no stack of its own.
    stack = _stack(dump, "Current thread") or stack_in_dump(dump, thread)
    return {names.PROCESS_EXIT_CODE: -number, names.STACKTRACE: stack}


def stack_in_dump(dump: str, thread: int) -> str:
    """The innermost frame is last."""
    return _stack(dump, f"{thread:#018x}")


def _stack(dump: str, mark: str) -> str:
    wanted = [part for part in dump.split("\n\n") if mark in part]
    frames = next(filter(None, map(_FRAME.findall, wanted)), [])[:_MOST_FRAMES]
    return "".join('  File "{}", line {}, in {}\n'.format(*frame) for frame in reversed(frames))


def _tail(path: str) -> str:
    if not os.path.isfile(path):
        return ""
    try:
        with open(path, "rb") as log:
            log.seek(max(0, os.fstat(log.fileno()).st_size - _SEARCHED_BYTES))
            return log.read(_SEARCHED_BYTES).decode(errors="replace")
    except OSError:
        return ""
