"""Our logger, and the one place where a fault of ours is kept from the training loop."""

from __future__ import annotations

import logging
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from otel_torch._common.interrupts import reraise_interrupt

logger = logging.getLogger("otel_torch")

_faults: Counter[str] = Counter()
_said: set[str] = set()


def report_fault(doing: str) -> None:
    """Count the exception being handled, and log it the first time. Call it from `except Exception:`.

    `doing` completes "otel-torch failed while ...". Our own tests set the variable below to see faults.
    An exception that a signal handler raised inside our code is the application's, and is raised again.
    """
    reraise_interrupt()
    _faults[doing] += 1
    if _faults[doing] == 1:
        logger.warning("otel-torch failed while %s; training is not affected", doing, exc_info=True)
    if os.environ.get("_OTEL_TORCH_RAISE_FAULTS"):
        raise


@contextmanager
def surviving(doing: str) -> Iterator[None]:
    """For our own threads. It never raises, even in our tests, which look at the count of faults."""
    try:
        yield
    except Exception:
        with suppress(Exception):
            report_fault(doing)


def fault_counts() -> dict[str, int]:
    return dict(_faults)


def warn_once(message: str, *args: object) -> None:
    """Log a warning, unless this process has logged the same text before."""
    text = message % args if args else message
    if text not in _said:
        _said.add(text)
        logger.warning("otel-torch: %s", text)


def forget() -> None:
    """Start afresh, for a new run."""
    _faults.clear()
    _said.clear()
