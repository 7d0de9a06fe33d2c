"""Tells from an error's text what went wrong, and whether a rank caused it or only met with a peer's."""

from __future__ import annotations

import re

_COMMUNICATION = re.compile(
    r"Dist(Network|Backend|Store)Error|gloo/(transport|common|rendezvous)/|Gloo connect|monitoredBarrier"
    r"|NCCL (error|communicator)|nccl(Remote|System)Error|[Cc]onnection (closed|reset) by peer \["
    r"|\(this error originated at tensorpipe|RPC ran for more than set|timeout caused pair closure"
)
_TIMEOUT = re.compile(r"timed out|time-?out|failed to pass monitoredBarrier", re.IGNORECASE)
_OUT_OF_MEMORY = re.compile(
    r"MemoryError|out of memory|can't allocate memory|Cannot allocate memory|bad_alloc|_ALLOC_FAILED"
)
# What a signal's handler raises: Python's own, torchrun's and Lightning's.
_INTERRUPT = re.compile(r"[\w.]*(KeyboardInterrupt|SignalException|SIGTERMException)\b")
# How torch passes on the exception of a loader's worker or a `DataParallel` replica.
_RELAYED = re.compile(r"Caught \S+ (in .+)\.\nOriginal Traceback ")
# One frame of a traceback, with its lines of source.
TRACEBACK_FRAME = re.compile(r'^  File ".*\n(?:    .*\n)*', re.MULTILINE)


def own_message(kind: str, message: str) -> str:
    """Without the traceback of a relayed exception, behind which its first message would be cut off."""
    if not (relayed := _RELAYED.match(message)):
        return message
    first = TRACEBACK_FRAME.split(message)[-1].strip().removeprefix(kind).removeprefix(": ")
    return f"{first} ({relayed[1]})".lstrip()


def is_out_of_memory(error: str | None) -> bool:
    return bool(error and _OUT_OF_MEMORY.search(error))


def is_from_communication(error: str | None) -> bool:
    """NCCL also reports its own failure to allocate, and that is this rank's."""
    return bool(error and _COMMUNICATION.search(error)) and not is_out_of_memory(error)


def is_timeout(error: str | None) -> bool:
    return is_from_communication(error) and bool(error and _TIMEOUT.search(error))


def is_ctrl_c(error: str | None) -> bool:
    return bool(error and error.startswith(KeyboardInterrupt.__name__))


def is_interrupt(error: str | None) -> bool:
    return bool(error and _INTERRUPT.match(error))
