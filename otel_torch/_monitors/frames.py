"""Takes another thread's Python stack, and keeps the few frames that say where the user's code is."""

from __future__ import annotations

import dis
import functools
import gc
import opcode
import re
import sys
from collections.abc import Iterator
from itertools import accumulate, chain, repeat, starmap, takewhile
from operator import attrgetter, methodcaller
from types import CodeType, FrameType
from typing import Any, TypeAlias, TypeVar

from otel_torch._common.attributes import MAX_NAME, clean_text
from otel_torch._common.pacing import Pacer
from otel_torch._common.stack_tree import ANOMALY_MODE, WAITING, Frame, Stack
from otel_torch._common.user_code import is_library

# A frame's code, line and instruction. Unlike the frame, these keep no local variable alive.
Place: TypeAlias = tuple[CodeType, int | None, int]
_T = TypeVar("_T")

_MOST_FRAMES = 5
_MAX_DEPTH = 256
_MAX_CACHED = 1024
_PLACE = attrgetter("f_code", "f_lineno", "f_lasti")
_ONCE = ((),)
_COMPREHENSIONS = ("<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>")

_USER, _PACKAGE, _PEERS, _DEVICE, _TRACEBACKS, _UNTOLD = range(6)
_IN_PACKAGE = re.compile(r"(?:.*[/\\])?(?:site|dist)-packages[/\\](.+)")
_TORCH_FILES = {
    "torch/distributed/distributed_c10d.py": _PEERS,
    "torch/distributed/_functional_collectives.py": _PEERS,
    "torch/cuda/streams.py": _DEVICE,
    "torch/_tensor_str.py": _DEVICE,
    "torch/fx/traceback.py": _TRACEBACKS,
}
_WAITS_FOR_PEERS = frozenset({"wait"})
_WAITS_FOR_DEVICE = _WAITS_FOR_PEERS | {
    *("item", "tolist", "numpy", "cpu", "synchronize", "nonzero", "unique", "float", "int", "bool")
}
# `if loss > 0:` and `f"{loss}"` read a tensor's value too.
_READS_A_VALUE = re.compile("IF_TRUE|IF_FALSE|TO_BOOL|UNARY_NOT|FORMAT_")


def capture(thread: int) -> list[Place]:
    """Innermost first."""
    innermost = map(methodcaller("get", thread), starmap(sys._current_frames, _ONCE))
    frames: Iterator[Any] = accumulate(chain(innermost, repeat("f_back", _MAX_DEPTH)), getattr)
    return _in_one_go(map(_PLACE, takewhile(bool, frames)))


def threads_with_frames() -> list[int]:
    return _in_one_go(chain.from_iterable(starmap(sys._current_frames, _ONCE)))


def innermost_frame(thread: int) -> FrameType | None:
    found = _in_one_go(map(methodcaller("get", thread), starmap(sys._current_frames, _ONCE)))
    return found[0] if found else None


def handled_exception(thread: int) -> BaseException | None:
    """The exception whose `except` or `finally` block the thread is in."""
    snapshots = _in_one_go(starmap(sys._current_exceptions, _ONCE))
    found: Any = snapshots[0].get(thread) if snapshots else None
    error: BaseException | None = found[1] if isinstance(found, tuple) else found  # a tuple before 3.12
    return error


def _in_one_go(items: Iterator[_T]) -> list[_T]:
    """Run a chain of built-ins to its end, with the garbage collector off.

    No bytecode runs meanwhile, so no other thread does. None can leave a frame while we hold it, which would
    keep the frame's tensors alive, and none sees the collector off. Python 3.11 would otherwise collect
    inside `sys._current_frames`, `sys._current_exceptions` and `f_back`, and can then deadlock or crash.
    """
    paused: Iterator[Any] = chain(starmap(gc.disable, _ONCE), items, starmap(gc.enable, _ONCE))
    chosen = map({True: paused, False: items}.__getitem__, starmap(gc.isenabled, _ONCE))
    was_enabled = gc.isenabled()
    try:
        return list(filter(None, chain.from_iterable(chosen)))
    except BaseException:  # memory has run out, or an audit hook has refused
        if was_enabled:
            gc.enable()
        raise


class StackSummariser:
    """One for each sampling thread."""

    def __init__(self) -> None:
        self._waiting_lines: dict[tuple[str, int, bool], frozenset[int]] = {}

    def summarise(self, places: list[Place], is_blocked: bool, uses_device: bool) -> Stack:
        """The user's innermost frames, then the innermost of a package that they called, then any mark.

        `is_blocked` says that the thread had let go of the GIL.
        """
        frames: list[Frame] = []
        mark, own = None, 0
        for code, line in _without_comprehensions(places):
            kind, file = _classify(code.co_filename)
            if kind == _USER or (kind == _PACKAGE and not frames):
                frames.append(Frame(code.co_name, line or code.co_firstlineno, file))
                if (own := own + (kind == _USER)) == _MOST_FRAMES:
                    break
            elif not frames and kind != _UNTOLD:
                if kind == _TRACEBACKS:
                    mark = ANOMALY_MODE
                elif kind == _PEERS or uses_device:
                    mark = WAITING
        if mark is None and is_blocked and places and self._is_waiting(places[0], uses_device):
            mark = WAITING
        return (*reversed(frames), mark) if mark else tuple(reversed(frames))

    def _is_waiting(self, place: Place, uses_device: bool) -> bool:
        """By the names that the line uses, as its bytecode has them. Source text is never read."""
        code, line, instruction = place
        if uses_device and _READS_A_VALUE.search(opcode.opname[code.co_code[instruction]]):
            return True
        wanted = _WAITS_FOR_DEVICE if uses_device else _WAITS_FOR_PEERS
        if wanted.isdisjoint(code.co_names):
            return uses_device and code.co_name == "synchronize"
        key = code.co_filename, code.co_firstlineno, uses_device
        if key not in self._waiting_lines:
            if len(self._waiting_lines) >= _MAX_CACHED:
                self._waiting_lines.clear()
            self._waiting_lines[key] = frozenset(_lines_using(code, wanted))
        return line in self._waiting_lines[key]


def _without_comprehensions(places: list[Place]) -> list[tuple[CodeType, int | None]]:
    """Give a comprehension's line to the function that it is written in, which has a name to report."""
    found: list[tuple[CodeType, int | None]] = []
    for code, line, _ in places:
        if found and found[-1][0].co_name in _COMPREHENSIONS and found[-1][0] in code.co_consts:
            line = found.pop()[1]
        found.append((code, line))
    return found


def _lines_using(code: CodeType, names: frozenset[str]) -> Iterator[int]:
    starts, line = dict(dis.findlinestarts(code)), 0
    for instruction in Pacer().paced(dis.get_instructions(code)):
        line = starts.get(instruction.offset) or line
        if instruction.opcode in dis.hasname and instruction.argval in names:
            yield line


@functools.lru_cache(maxsize=4096)
def _classify(path: str) -> tuple[int, str]:
    """Whose file it is, and the name that it is sent under. A package's is cut short, to save bytes."""
    if not is_library(path):
        return _USER, clean_text(path[-MAX_NAME:])
    if not (inside := _IN_PACKAGE.fullmatch(path)):
        return _UNTOLD, ""
    name = inside[1].replace("\\", "/")
    if name.startswith(("torch/", "otel_torch/", "opentelemetry/")):
        return _TORCH_FILES.get(name, _UNTOLD), ""
    return _PACKAGE, clean_text(f"site-packages/{name}", MAX_NAME)
