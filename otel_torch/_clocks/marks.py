"""A mark is a point in a stream's work, which learns its time once the device has passed it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Final

from otel_torch._finished import Stream
from otel_torch._names import Fallback

if TYPE_CHECKING:
    import torch

    from otel_torch._clocks.gpu import Gpu


@dataclass(eq=False)
class Lane:
    """One stream of one device."""

    gpu: Gpu
    stream: torch.Stream
    handle: int  # its cudaStream_t
    label: Stream
    is_capturing: Callable[[], bool] | None  # None for a stream that cannot be captured
    queue: Callable[[Mark], None]  # hands a new mark to whoever will read it
    progressed_at: int = 0
    stalled: bool = False


class Mark:
    """Any number of spans may share a mark, keep it or drop it: its event is only on loan until it is read.

    The collecting thread sets `device_ns` and `time`, and the recording thread the rest.
    """

    lane: Lane
    event: torch.Event
    recorded_at: int  # monotonic, read before the record, so the device cannot have passed it earlier
    thread: int
    device_ns: int  # on the device's own clock, from an arbitrary zero

    def __init__(self) -> None:
        # On the end of a span that changed streams: its end on the stream where it began.
        self.twin: Mark | None = None
        # Why there is no event. A mark with this has nothing else.
        self.fallback: str | None = None
        # The moment of `device_ns` on the monotonic clock; set last.
        self.time: int | None = None

    @property
    def device(self) -> int:
        """The device's index, or -1 for a mark without an event."""
        return -1 if self.fallback else self.lane.gpu.index

    def catch_up(self) -> None:
        """For a mark that stands for others, and has its time only once they have theirs."""

    def why_untimed(self) -> str | None:
        """The reason not to wait for this mark's time, if it has none."""
        if self.time is not None or self.fallback:
            return self.fallback
        if self.lane.gpu.failed:
            return Fallback.ERROR
        return Fallback.STALLED if self.lane.stalled else None


def _without_event(reason: str) -> Mark:
    mark = Mark()
    mark.fallback = reason
    return mark


CAPTURING: Final = _without_event(Fallback.CAPTURE)
FAILED: Final = _without_event(Fallback.ERROR)
NOT_IN_USE: Final = _without_event(Fallback.NOT_IN_USE)
POOL_EXHAUSTED: Final = _without_event(Fallback.POOL_EXHAUSTED)
UNSUPPORTED: Final = _without_event(Fallback.UNSUPPORTED)
