"""Numbers, ranks and steps in words, and users' text made safe for a terminal."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import groupby, pairwise

from otel_torch._report.model import MS, OTHER, WHOLE_STEP

# The one name for time in no span. The summary has it too.
NO_SPAN = "outside any span"

_MOST_LISTED = 8
_MOST_NAMED = 5
_UNITS = ((7200e9, 3600e9, "h"), (120e9, 60e9, "min"), (1e9, 1e9, "s"), (1e6, 1e6, "ms"), (0, 1e3, "µs"))


def duration(nanoseconds: float) -> str:
    size, unit = next((size, unit) for least, size, unit in _UNITS if abs(nanoseconds) >= least)
    value = nanoseconds / size
    return f"{value:.1f} {unit}" if abs(value) < 99.95 and unit != "µs" else f"{value:.0f} {unit}"


def milliseconds(value: float) -> str:
    return duration(value * MS)


def size(count: float) -> str:
    """Of memory, in the units that torch's errors and nvidia-smi use."""
    power = min(max(int(count).bit_length() - 1, 0) // 10, 5)
    value, unit = count / 1024**power, ("bytes", "KiB", "MiB", "GiB", "TiB", "PiB")[power]
    return f"{value:.1f} {unit}" if power and value < 99.95 else f"{value:,.0f} {unit}"


def counted(number: float, noun: str) -> str:
    return f"{round(number):,} {noun}{'' if round(number) == 1 else 's'}"


def listed(noun: str, numbers: Iterable[int]) -> str:
    """As in "rank 3", "ranks 0 and 1" or "steps 4-9, 12 and 20"."""
    ordered = sorted(set(numbers))
    runs: list[list[int]] = []
    for _, pairs in groupby(enumerate(ordered), lambda pair: pair[1] - pair[0]):
        run = [number for _, number in pairs]
        runs += [run] if len(run) > 2 else [[number] for number in run]
    return ranges(noun, [(run[0], run[-1]) for run in runs])


def subject(ranks: Sequence[int], singular: str, plural: str) -> str:
    """As in "Rank 3 is" or "Ranks 0 and 1 are"."""
    return f"{capital(listed('rank', ranks))} {singular if len(ranks) == 1 else plural}"


def ranges(noun: str, bounds: Sequence[tuple[int, int]]) -> str:
    """As `listed`, from the first and last number of each range."""
    parts = [str(first) if first == last else f"{first}-{last}" for first, last in bounds[:_MOST_LISTED]]
    if rest := sum(last - first + 1 for first, last in bounds[_MOST_LISTED:]):
        parts.append(f"{rest:,} more")
    return f"{noun}{'' if len(bounds) == 1 and bounds[0][0] == bounds[0][1] else 's'} {joined(parts)}"


def some_names(names: Sequence[str]) -> str:
    rest = [f"{len(names) - _MOST_NAMED} more"] if len(names) > _MOST_NAMED else []
    return joined([*map(repr, names[:_MOST_NAMED]), *rest])


def joined(parts: Sequence[str]) -> str:
    return f"{', '.join(parts[:-1])} and {parts[-1]}" if len(parts) > 1 else "".join(parts)


def when(steps: Sequence[int]) -> str:
    """As in "once every 10 steps (steps 10, 20 and 30)" or "in step 7"."""
    if not steps:
        return "in steps that were not exported"
    strides = {after - before for before, after in pairwise(steps)}
    if len(steps) > 2 and len(strides) == 1 and (stride := strides.pop()) > 1:
        return f"once every {stride} steps ({listed('step', steps)})"
    return f"in {listed('step', steps)}"


def phase_name(phase: str) -> str:
    return NO_SPAN if phase == OTHER else phase


def place(phase: str) -> str:
    return {OTHER: NO_SPAN, WHOLE_STEP: "in the step as a whole"}.get(phase, f"in {phase}")


def places(phases: Sequence[str]) -> str:
    """As in "in forward and backward"."""
    named = [phase for phase in phases if phase not in (OTHER, WHOLE_STEP)]
    return joined(
        [*([f"in {joined(named)}"] if named else []), *(place(p) for p in phases if p not in named)]
    )


def capital(text: str) -> str:
    return text[:1].upper() + text[1:]


def printable(text: str) -> str:
    """Control characters, which could redraw a terminal or forge a line, are spelled out."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
