"""Converts a device's own nanoseconds to the host's monotonic clock."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable

from otel_torch._clocks.marks import CudaTimestamp

# Clocks are reported to drift apart by up to 100 ppm. Following at 150 ppm outruns that, and keeps a
# duration within 0.02% of the device's own figure.
NS_PER_DRIFTED_NS = 1_000_000 // 150
# If following at that rate leaves a larger error than this, the offset jumps.
_MAX_ERROR_NS = 50_000
# A mark is read at most one pass after the device reached it, so older knots are not needed.
_KNOTS = 16
# Two readings of one moment can differ by this much, since CUDA gives times as float32.
ROUNDING_NS = 1_000


class ClockOffsetModel:
    """The host's clock minus the device's, as a piecewise linear function. Its past never changes."""

    def __init__(self) -> None:
        self._knots: list[int] = []
        self._offsets: list[int] = []

    def extend(self, device_ns: int, low: int, high: int) -> None:
        """Extend the function to `device_ns`, where the offset is known to lie between `low` and `high`.

        The offset changes only as much as it must, so a loose measurement never spoils a tight one.
        """
        if not self._knots:
            self._add(device_ns, low)
            return
        knot, offset = self._knots[-1], self._offsets[-1]
        if device_ns <= knot:
            return
        error = min(max(offset, low), high) - offset
        max_drift = (device_ns - knot) // NS_PER_DRIFTED_NS
        drift = min(max(error, -max_drift), max_drift)
        if abs(error - drift) > _MAX_ERROR_NS:
            offset += error - drift
            self._add(knot, offset)
        self._add(device_ns, offset + drift)

    def set_host_times(self, marks: Iterable[CudaTimestamp]) -> None:
        """The function must have been extended as far as the latest of the marks."""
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


def duration_ns(start: CudaTimestamp, end: CudaTimestamp) -> int:
    """The time between two marks that have been read.

    It is on the host's clock, so that spans which share a mark meet, unless the offset jumped in between.
    """
    assert start.time is not None and end.time is not None
    duration = end.time - start.time
    if start.stream.device is end.stream.device:
        measured = end.device_ns - start.device_ns
        if abs(duration - measured) > measured // NS_PER_DRIFTED_NS + ROUNDING_NS:
            duration = measured
    return max(0, duration)
