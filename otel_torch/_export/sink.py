"""What a destination must do. Its lane's thread makes every call, unless a method says otherwise."""

from __future__ import annotations

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence

from opentelemetry import context

from otel_torch._export.sampling import TraceSampler
from otel_torch._finished import Batch
from otel_torch._pacing import Pacer

# A number of spans, and their place in the ledger from now on.
Fate = tuple[int, str]


class Sink(ABC):
    name: str
    sampler: TraceSampler | None = None  # None keeps every trace

    @property
    def full(self) -> bool:
        """While true, batches stay in the backlog. A full sink must ask to be tended."""
        return False

    @abstractmethod
    def write(self, batches: Sequence[Batch], pacer: Pacer) -> Iterator[Fate]:
        """Yield the fate of every span, as soon as it is known."""

    def tend(self) -> float | None:
        """Do what has come due. Return the seconds until more will, or None."""
        return None

    def flush(self) -> None:
        """Push on what `write` left in other people's buffers."""
        return

    def wait(self, deadline: float) -> None:
        """Wait for what `write` left waiting. Runs on the thread that asked for a flush."""
        return

    def close(self, deadline: float) -> None:
        self.flush()

    def abandon(self) -> None:
        """Let go of the parent's files and connections. Runs in a forked child, and takes no lock."""
        return


def start_thread(name: str, work: Callable[[], None]) -> threading.Thread | None:
    """Start a daemon thread that instrumentations pass over. None if Python is exiting and refuses."""

    def run() -> None:
        # Instrumentations share this key with the SDK's own processors; it has no public name.
        context.attach(context.set_value(context._SUPPRESS_INSTRUMENTATION_KEY, True, context.Context()))
        work()

    thread = threading.Thread(target=run, name=f"otel-torch-{name}", daemon=True)
    try:
        thread.start()
    except RuntimeError:
        return None
    return thread


def seconds_until(deadline: float) -> float:
    """As a timeout that locks accept, also for a deadline that is past or infinite."""
    return min(max(deadline - time.monotonic(), 0), threading.TIMEOUT_MAX)
