"""Keeps our background threads from holding the GIL for long.

torch releases the GIL in every operator. A busy thread of ours would then keep it for Python's whole
switch interval, 5 ms, while the training thread waits to launch its next kernel.
"""

from collections.abc import Iterable, Iterator
from time import monotonic_ns, sleep
from typing import TypeVar

_T = TypeVar("_T")

# Half of the 1 ms that we promise, since the clock is read only between pieces of work.
_SLICE_NS = 500_000
# Just under Python's switch interval, which would add a wait.
_HURRIED_SLICE_NS = 4_000_000
# Long enough for a waiting thread to wake; after sleep(0) we would take the GIL straight back.
_REST_S = 50e-6


class Pacer:
    """One for each background thread."""

    def __init__(self) -> None:
        # Set while somebody waits for this thread, or while it falls behind: beside a training thread
        # that never releases the GIL, each rest costs a whole switch interval.
        self.hurry = False
        self.restart()

    def restart(self) -> None:
        """Call after blocking, which released the GIL anyway."""
        self._rested_at = monotonic_ns()

    def paced(self, items: Iterable[_T]) -> Iterator[_T]:
        for item in items:
            yield item
            self.maybe_yield()

    def maybe_yield(self) -> None:
        """Call between small pieces of work."""
        if monotonic_ns() - self._rested_at >= (_HURRIED_SLICE_NS if self.hurry else _SLICE_NS):
            sleep(_REST_S)
            self.restart()
