"""Keeps our measurements from drawing on the `random` module's global generator.

The SDK draws from it to choose exemplars, for all but histograms with explicit buckets. From our thread
that would shift a seeded run's random numbers, differently each time. The application's draws are unchanged.
"""

from __future__ import annotations

import random
import sys
import threading
from typing import Any

_RESERVOIRS = "opentelemetry.sdk.metrics._internal.exemplar.exemplar_reservoir"
_generator = random.Random()


class _PrivateDraws(threading.local):
    """A context manager, for the thread that enters it."""

    entered = False

    def __enter__(self) -> None:
        reservoirs: Any = sys.modules.get(_RESERVOIRS)
        if getattr(reservoirs, "randrange", None) is random.randrange:
            reservoirs.randrange = _randrange
        self.entered = True

    def __exit__(self, *_: object) -> None:
        self.entered = False


private_draws = _PrivateDraws()


def _randrange(*bounds: int) -> int:
    return (_generator.randrange if private_draws.entered else random.randrange)(*bounds)
