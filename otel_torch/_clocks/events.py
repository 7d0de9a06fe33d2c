"""One device's CUDA events: the pool that they come from, and how their times are read.

The calling thread must have selected the device.
"""

from __future__ import annotations

from collections import deque

from otel_torch._clocks import cudart

# Events are created as needed, up to this many.
POOL_SIZE = 32_768
# The time between two events comes as float32 milliseconds, whose step is 0.12 µs at this distance.
_NEAR_NS = 2_000_000_000
_REFERENCES = 4


class EventPool:
    """Any thread may take and return events. Neither needs a lock."""

    def __init__(self) -> None:
        self.free: deque[cudart.Event] = deque()
        self._created = 0

    def take(self) -> cudart.Event | None:
        """None if all events are in use."""
        try:
            return self.free.pop()
        except IndexError:
            if self._created >= POOL_SIZE:
                return None
            self._created += 1
            return cudart.create_event()


class EventTimeReader:
    """Reads each event against a nearby one, so that precision does not fade as the run gets older."""

    def __init__(self, pool: EventPool) -> None:
        self._recycle = pool.free.append
        self._references: deque[tuple[cudart.Event, int]] = deque()  # newest first

    def read(self, event: cudart.Event) -> int | None:
        """The event's time on the device's clock, or None if it is not complete.

        A complete event is taken over, and returns to the pool. The first event must be a complete one.
        """
        nearest, reading = None, 0
        for reference, reference_ns in self._references:
            distance = cudart.elapsed_ns(reference, event)
            if distance is None:
                return None
            if -_NEAR_NS < distance < _NEAR_NS:
                self._recycle(event)
                return reference_ns + distance
            if nearest is None or abs(distance) < nearest:
                nearest, reading = abs(distance), reference_ns + distance
        self._references.appendleft((event, reading))
        if len(self._references) > _REFERENCES:
            self._recycle(self._references.pop()[0])
        return reading
