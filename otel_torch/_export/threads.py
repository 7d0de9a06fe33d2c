"""Starts our background threads, and turns deadlines into timeouts."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable

from opentelemetry import context


def start_thread(name: str, work: Callable[[], None]) -> threading.Thread | None:
    """Start a daemon thread that instrumentations ignore. Returns None if Python is exiting and refuses."""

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
