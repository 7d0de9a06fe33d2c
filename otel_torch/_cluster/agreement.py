"""How ranks agree on an attempt id. Each makes a few calls on the job's store, and none waits for a peer."""

from __future__ import annotations

import os
import time
from typing import Any

# A stale value is replaced once by whoever first sees it; more rounds than this mean a broken store.
_ROUNDS = 4


def new_attempt_id() -> str:
    """An id that sorts by time, because it names the folder of a run that has no other name."""
    return f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{os.urandom(6).hex()}"


def claim_attempt(store: Any, scope: str, rank: int, token: str, proposal: str) -> str:
    """Write this process's token under the current attempt and its rank, and return the attempt's id.

    torchrun's store outlives a restart, and restart counts differ between nodes. So we know that an attempt
    is over only by finding another process's token under our rank.
    """
    key = f"otel_torch/{scope}/attempt"
    attempt = first_value(store, key, proposal)
    for _ in range(_ROUNDS):
        if first_value(store, f"otel_torch/{attempt}/{rank}", token) == token:
            return attempt
        attempt = store.compare_set(key, attempt, new_attempt_id()).decode()
    raise RuntimeError("the store does not keep what is set")


def first_value(store: Any, key: str, proposal: str) -> str:
    """Set the key unless another rank has set it, and return its value."""
    return str(store.compare_set(key, "", proposal).decode())
