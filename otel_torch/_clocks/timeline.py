"""From events to a device's own nanoseconds, and from those to the host's monotonic clock.

Only the thread that holds a device's collecting lock uses these.
"""

from __future__ import annotations

from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

    from otel_torch._clocks.marks import Mark

# Clocks are reported to drift apart by up to 100 ppm. Following at 150 outruns that, and keeps a
# duration within 0.02% of the device's own figure.
NS_PER_DRIFTED_NS = 1_000_000 // 150
# An error that following leaves above this is put right at once.
_MAX_ERROR_NS = 50_000
# The time between two events comes as float32 milliseconds, whose step is 0.12 µs at this distance.
_NEAR_NS = 2_000_000_000
_REFERENCES = 4
# A mark is read at most one collection after the device passed it, so old knots serve nobody.
_KNOTS = 16


class Ruler:
    """Reads each completed event against a nearby one, so that precision does not fade with age."""

    def __init__(self, recycle: Callable[[torch.Event], None]) -> None:
        self._recycle = recycle
        self._references: deque[tuple[torch.Event, int]] = deque()  # newest first

    def read(self, event: torch.Event) -> int:
        """The event's time on the device's clock. The ruler takes the event, and recycles it when done."""
        nearest, reading = None, 0
        for reference, reference_ns in self._references:
            distance = round(reference.elapsed_time(event) * 1e6)
            if -_NEAR_NS < distance < _NEAR_NS:
                self._recycle(event)
                return reference_ns + distance
            if nearest is None or abs(distance) < nearest:
                nearest, reading = abs(distance), reference_ns + distance
        self._references.appendleft((event, reading))
        if len(self._references) > _REFERENCES:
            self._recycle(self._references.pop()[0])
        return reading


class Timeline:
    """The host's clock less the device's, as a line through knots. What it has answered never changes."""

    def __init__(self) -> None:
        self._knots: list[int] = []
        self._offsets: list[int] = []

    def extend(self, device_ns: int, low: int, high: int) -> None:
        """Carry the line on to `device_ns`, where the offset is known to lie between `low` and `high`.

        It bends only as far as it must, so a loose measurement never spoils a tight one.
        """
        if not self._knots:
            self._add(device_ns, low)
            return
        knot, offset = self._knots[-1], self._offsets[-1]
        if device_ns <= knot:
            return
        error = min(max(offset, low), high) - offset
        reach = (device_ns - knot) // NS_PER_DRIFTED_NS
        bend = min(max(error, -reach), reach)
        if abs(error - bend) > _MAX_ERROR_NS:
            offset += error - bend
            self._add(knot, offset)
        self._add(device_ns, offset + bend)

    def place(self, marks: Iterable[Mark]) -> None:
        """Give marks their host times. The line must have been extended as far as the latest of them."""
        knots, offsets = self._knots, self._offsets
        for mark in marks:
            device_ns = mark.device_ns
            after = bisect_left(knots, device_ns)
            offset = offsets[after]
            if after and (rise := offset - offsets[after - 1]):
                offset -= rise * (knots[after] - device_ns) // (knots[after] - knots[after - 1])
            mark.time = device_ns + offset

    def _add(self, device_ns: int, offset: int) -> None:
        self._knots = [*self._knots[-_KNOTS:], device_ns]
        self._offsets = [*self._offsets[-_KNOTS:], offset]
