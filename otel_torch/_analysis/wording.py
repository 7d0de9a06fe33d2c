"""Numbers, ranks and steps in words, and users' text made safe for a terminal."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import groupby, pairwise

from otel_torch._analysis.model import OTHER

_MOST_LISTED = 8
_UNITS = ((7200e9, 3600e9, "h"), (120e9, 60e9, "min"), (1e9, 1e9, "s"), (1e6, 1e6, "ms"), (0, 1e3, "µs"))


def duration(nanoseconds: float) -> str:
    size, unit = next((size, unit) for least, size, unit in _UNITS if abs(nanoseconds) >= least)
    value = nanoseconds / size
    return f"{value:.1f} {unit}" if abs(value) < 99.95 and unit != "µs" else f"{value:.0f} {unit}"


def counted(number: float, noun: str) -> str:
    return f"{round(number):,} {noun}{'' if round(number) == 1 else 's'}"


def listed(noun: str, numbers: Iterable[int]) -> str:
    """As in "rank 3", "ranks 0 and 1" or "steps 4-9, 12 and 20"."""
    ordered = sorted(set(numbers))
    runs: list[list[int]] = []
    for _, pairs in groupby(enumerate(ordered), lambda pair: pair[1] - pair[0]):
        run = [number for _, number in pairs]
        runs += [run] if len(run) > 2 else [[number] for number in run]
    parts = [str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs[:_MOST_LISTED]]
    if rest := sum(map(len, runs[_MOST_LISTED:])):
        parts.append(f"{rest:,} more")
    return f"{noun}{'' if len(ordered) == 1 else 's'} {joined(parts)}"


def joined(parts: Sequence[str]) -> str:
    return f"{', '.join(parts[:-1])} and {parts[-1]}" if len(parts) > 1 else "".join(parts)


def when(steps: Sequence[int]) -> str:
    """As in "once every 10 steps (steps 10, 20 and 30)" or "in step 7"."""
    strides = {after - before for before, after in pairwise(steps)}
    if len(steps) > 2 and len(strides) == 1 and (stride := strides.pop()) > 1:
        return f"once every {stride} steps ({listed('step', steps)})"
    return f"in {listed('step', steps)}"


def place(phase: str) -> str:
    return "outside any span (between phases or steps)" if phase == OTHER else f"in {phase}"


def capital(text: str) -> str:
    return text[:1].upper() + text[1:]


def printable(text: str) -> str:
    """Control characters, which could redraw a terminal or forge a line, are spelled out."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
