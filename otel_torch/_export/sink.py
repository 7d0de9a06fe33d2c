"""What a destination must do. Its worker's thread makes every call, unless a method says otherwise."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from otel_torch._common.pacing import Pacer
from otel_torch._common.spans import Batch
from otel_torch._export.sampling import TraceSampler


class ExportResult(NamedTuple):
    """What happened to some spans."""

    spans: int
    state: str  # as in `ExportCounters`


class Sink(ABC):
    name: str
    sampler: TraceSampler | None = None  # None keeps every trace

    @property
    def full(self) -> bool:
        """While true, batches stay in the worker's queue. `poll` must then return a time."""
        return False

    @abstractmethod
    def write(self, batches: Sequence[Batch], pacer: Pacer) -> Iterator[ExportResult]:
        """Export the batches, and yield results that cover every span, each as soon as it is known."""

    def poll(self) -> float | None:
        """Do any timed work that is due. Returns the seconds until the next call is needed, or None."""
        return None

    def flush(self) -> None:
        """Push on any spans that `write` left in a buffer."""
        return

    def wait(self, deadline: float) -> None:
        """Wait for the spans that `write` reported as waiting. Runs on the thread that asked for a flush."""
        return

    def close(self, deadline: float) -> None:
        self.flush()

    def abandon(self) -> None:
        """Stop using the parent's files and connections. Runs in a forked child, and takes no lock."""
        return
