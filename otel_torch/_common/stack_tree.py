"""Stack samples, and the text in which a rank span carries them. docs/reference/spans.md has the format."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Final, NamedTuple, TypeAlias


class Frame(NamedTuple):
    """With only a name, it is a phase at the root of a stack, or one of the marks below at its tip."""

    function: str
    line: int = 0
    file: str = ""


Stack: TypeAlias = tuple[Frame, ...]  # outermost first

# Roots, beside the names of spans.
NO_SPAN: Final = "other"
BETWEEN_STEPS: Final = "(before the step)"
LOADER_WORKERS: Final = "(loader workers)"
OTHER_THREADS: Final = "(threads that hold the GIL)"

# The thread was waiting for the device or a peer, or the device still had earlier work to do.
WAITING: Final = Frame("(waiting)")
# The sampler got the GIL only at this line, so the time went into Python code shortly before it.
JUST_BEFORE: Final = Frame("(just before)")
# Autograd's anomaly mode was saving a traceback.
ANOMALY_MODE: Final = Frame("(anomaly mode)")


@dataclass(slots=True)
class Sample:
    time: int
    ms: float  # the time that it stands for
    stack: Stack
    root: str = NO_SPAN  # the span that it fell in
    is_settled: bool = False  # no span that ends later can claim it


# The most that wait for their step to end.
MAX_SAMPLES: Final = 20_000

_NODE = re.compile(r"( *)(\d{1,12}) (.+?)(?::(\d{1,9})(?: (.+))?)?")
_MAX_DEPTH = 64


def as_text(times: Mapping[Stack, float]) -> str:
    """A call tree with a line for each node: its milliseconds, function, line and, where it changes, file."""
    totals: dict[Stack, float] = {}
    for stack, ms in times.items():
        for depth in range(1, len(stack) + 1):
            totals[stack[:depth]] = totals.get(stack[:depth], 0) + round(ms)
    lines, file = [], ""
    for stack in sorted(totals):
        frame = stack[-1]
        text = f"{' ' * (len(stack) - 1)}{totals[stack]} {frame.function}"
        if frame.file:
            text += f":{frame.line}" if frame.file == file else f":{frame.line} {frame.file}"
            file = frame.file
        lines.append(text.replace("\n", " "))
    return "\n".join(lines)


def from_text(text: str) -> Iterator[tuple[Stack, int]]:
    """Each stack with the milliseconds at its tip. It stops at a line that is damaged."""
    own: dict[Stack, int] = {}
    stack: Stack = ()
    file = ""
    for match in map(_NODE.fullmatch, text.split("\n")):
        if match is None or (depth := len(match[1])) > min(len(stack), _MAX_DEPTH):
            break
        if not depth:
            stack = (Frame(match.string.partition(" ")[2]),)
        else:
            file = match[5] or file
            frame = Frame(match[3], int(match[4]), file) if match[4] else Frame(match[3])
            own[stack[:depth]] -= int(match[2])
            stack = (*stack[:depth], frame)
        own[stack] = own.get(stack, 0) + int(match[2])
    return ((stack, ms) for stack, ms in own.items() if ms > 0)
