"""Counts the batches that a loop has trained on in this epoch, to tell which rank ran out of data."""

from __future__ import annotations

from dataclasses import dataclass

from otel_torch._common.names import LoaderEnd
from otel_torch._recording import events
from otel_torch._recording.events import LoopEvent

_TRAINS = (events.BACKWARD, events.UPDATE, events.MARK)


@dataclass
class Epoch:
    """One pass over a loader."""

    batches: int = 0
    last_fetch_ns: int = 0
    end: str = ""  # one of `LoaderEnd`, once it is over


class Epochs:
    def __init__(self) -> None:
        # The latest whose batches were trained on. An evaluation's loader does not replace it.
        self.training: Epoch | None = None
        self.previous_batches = 0
        self._latest: Epoch | None = None
        self._open: dict[int, Epoch] = {}  # by the iterator's number

    def feed(self, event: LoopEvent) -> None:
        kind = event.kind
        if kind == events.FETCH:
            self._latest = None
            if event.subject is not None and event.span is not None:
                epoch = self._open.get(event.subject)
                # With persistent workers, one iterator serves every epoch.
                if epoch is None or epoch.end:
                    epoch = self._open[event.subject] = Epoch()
                epoch.batches += 1
                epoch.last_fetch_ns, self._latest = event.span.start_ns, epoch
        elif kind in _TRAINS:
            if self._latest is not None and self._latest is not self.training:
                self.previous_batches = self.training.batches if self.training else 0
                self.training = self._latest
        elif kind == events.EXHAUSTED and self._latest is not None:
            self._latest.batches -= 1
            self._latest.end, self._latest = LoaderEnd.EXHAUSTED, None
        elif kind in (events.LEFT_LOADER, events.LOST_LOADER) and event.subject in self._open:
            epoch = self._open.pop(event.subject)
            if kind == events.LEFT_LOADER and not epoch.end:
                epoch.end = LoaderEnd.LEFT
