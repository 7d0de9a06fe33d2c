"""Writes every thread's Python stack when a timer expires, without the GIL and at no risk to the process.

`faulthandler.dump_traceback_later` would not do. It has one slot, which is the user's, and it walks the
stacks inside the process, where one that changes meanwhile means a segfault.

Here a thread waits for the timer in C, and then starts a short-lived helper process, as `posix_spawn` does.
The helper walks the stacks, so a fault ends only the helper. No Python code can run in between, and the
package has no C code, so each of the two is a list of calls that `makecontext` links together.
"""

from __future__ import annotations

import ctypes
import os
import platform
import select
import signal
import threading
from collections.abc import Iterable
from ctypes import byref, c_char_p, c_int, c_long, c_void_p
from pathlib import Path

_libc = ctypes.CDLL(None) if os.name == "posix" else ctypes.pythonapi
# `_Context` and the constants below are those of glibc on these two.
IS_SUPPORTED = hasattr(_libc, "gnu_get_libc_version") and platform.machine() in ("x86_64", "aarch64")
# Python 3.10 and 3.13 do not export this function. There only `Py_FatalError` leads to it, and that also
# changes the interpreter, so the helper needs a copy of the memory.
_dump_threads = getattr(ctypes.pythonapi, "_Py_DumpTracebackThreads", None)
NEEDS_FORK = _dump_threads is None

_CLOCK_MONOTONIC = 1
_CLONE_VM, _CLONE_VFORK = 0x100, 0x4000
_ONLY_OWN_HELPER = 0x80000000 | 0x20000000  # __WCLONE and __WNOTHREAD
_STACK_BYTES = 64 * 1024
_HELPER_TIMEOUT_S = 5
_STDIN, _STDERR = c_int(0), c_int(2)

_Call = tuple[object, ...]  # a C function and its arguments


class StackDumper:
    """Dumps once after `timeout`, unless it is put off or closed in time. One thread uses it.

    The timer also runs while the process is stopped, as by Ctrl-Z. So it covers only the first half of
    `timeout`. The second half begins when our thread sees it expire, and so not before the process resumes.
    """

    def __init__(self, output: Path | None, heading: str, timeout: float) -> None:
        """The stacks are appended to `output`, or else to stderr. Raises `OSError`."""
        self._half, self._expiries = timeout / 2, ctypes.c_uint64()
        self._timer = _libc.timerfd_create(_CLOCK_MONOTONIC, os.O_CLOEXEC)
        if self._timer < 0:
            raise OSError("no timer can be made")
        fatal = (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGALRM)
        self._helper = _Chain(
            # These are the helper's own handlers, so it leaves no core file. The process's stay as they are.
            *((_libc.signal, c_int(number), _libc._exit) for number in fatal),
            (_libc.alarm, c_int(_HELPER_TIMEOUT_S)),
            *(_redirecting_calls(output) if output else ()),
            *_dumping_calls(heading.encode()),
            (_libc._exit, c_int(0)),
            unblocked=fatal,
        )
        self._helper_stack = ctypes.create_string_buffer(_STACK_BYTES)
        top = c_void_p(ctypes.addressof(self._helper_stack) + _STACK_BYTES)
        # With no signal in the flags, the process gets no SIGCHLD, and its own `wait` never sees the helper.
        flags = c_int(_CLONE_VFORK if NEEDS_FORK else _CLONE_VFORK | _CLONE_VM)
        # A semaphore. Whoever takes it first decides: the thread to dump, or `close` to call that off.
        self._decision = (c_long * 4)()
        _libc.sem_init(self._decision, 0, 1)
        timer_again = _PollRequest(self._timer, select.POLLIN)
        self._waiter = _Chain(
            (_libc.read, c_int(self._timer), byref(self._expiries), c_long(8)),
            (_libc.poll, byref(timer_again), c_long(1), c_int(int(min(self._half * 1e3, 2**31 - 1)))),
            (_libc.sem_wait, self._decision),
            (_libc.clone, _libc.setcontext, top, flags, self._helper.start),
            (_libc.waitpid, c_int(-1), c_void_p(), ctypes.c_uint(_ONLY_OWN_HELPER)),
        )
        self._set_timer(self._half)
        self._thread = threading.Thread(target=self._waiter.run, name="otel-torch-stack-dumper", daemon=True)
        self._thread.start()

    def put_off(self) -> bool:
        """False if the timer has expired or is lost. Only `close` can then prevent the dump."""
        return self._set_timer(self._half) and not self._expiries.value

    def close(self) -> None:
        if _libc.sem_trywait(self._decision) == 0:
            self._waiter.skip(_libc.clone)
            _libc.sem_post(self._decision)
        # It repeats, to end both of the thread's waits.
        is_ours = self._set_timer(1e-9, interval=1e-3)
        self._thread.join()
        if is_ours:
            os.close(self._timer)

    def _set_timer(self, seconds: float, interval: float = 0) -> bool:
        """False if the application has closed our descriptor. Its number may then be that of a file."""
        times = (part for each in (interval, seconds) for part in divmod(round(each * 1e9), 10**9))
        return not _libc.timerfd_settime(self._timer, 0, (c_long * 4)(*times), None)


def _redirecting_calls(output: Path) -> list[_Call]:
    """The helper has descriptors of its own, and a file that it opens gets the lowest free one."""
    return [
        (_libc.close, _STDIN),
        (_libc.close, _STDERR),
        (_libc.open, c_char_p(bytes(output)), c_int(os.O_WRONLY | os.O_APPEND)),
        (_libc.dup2, _STDIN, _STDERR),
    ]


def _dumping_calls(heading: bytes) -> list[_Call]:
    if NEEDS_FORK:
        return [(ctypes.pythonapi.Py_FatalError, c_char_p(heading))]
    interpreter = ctypes.PYFUNCTYPE(c_void_p)(("PyInterpreterState_Get", ctypes.pythonapi))()
    return [
        (_libc.write, _STDERR, c_char_p(heading + b"\n"), c_long(len(heading) + 1)),
        (_dump_threads, _STDERR, c_void_p(interpreter), c_void_p()),
    ]


class _PollRequest(ctypes.Structure):
    """A `struct pollfd`."""

    _fields_ = (("descriptor", c_int), ("events", ctypes.c_short), ("found", ctypes.c_short))


class _Context(ctypes.Structure):
    """The start of a `ucontext_t`, and room for the rest."""

    _fields_ = (
        ("flags", c_long),
        ("link", c_void_p),
        ("stack", c_void_p),
        ("stack_flags", c_int),
        ("stack_size", c_long),
        ("rest", ctypes.c_char * 16384),
    )


class _Chain:
    """Calls of C functions that run in order, with no Python code in between and with signals blocked."""

    def __init__(self, *calls: _Call, unblocked: Iterable[int] = ()) -> None:
        self._calls = calls  # the contexts point into their arguments
        self._contexts = [_Context() for _ in range(len(calls) + 1)]
        self._stacks = [ctypes.create_string_buffer(_STACK_BYTES) for _ in calls]
        self.start = byref(self._contexts[0])
        mask = signal.pthread_sigmask(signal.SIG_SETMASK, signal.valid_signals() - set(unblocked))
        for index, (function, *arguments) in enumerate(calls):
            context = self._contexts[index]
            _libc.getcontext(byref(context))
            context.link = ctypes.addressof(self._contexts[index + 1])
            context.stack, context.stack_size = ctypes.addressof(self._stacks[index]), _STACK_BYTES
            _libc.makecontext(byref(context), function, len(arguments), *arguments)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def run(self) -> None:
        _libc.swapcontext(byref(self._contexts[-1]), self.start)

    def skip(self, function: object) -> None:
        """Each call has a stack of its own, so this does not disturb an earlier one."""
        index = [call[0] for call in self._calls].index(function)
        _libc.makecontext(byref(self._contexts[index]), _libc.getpid, 0)
