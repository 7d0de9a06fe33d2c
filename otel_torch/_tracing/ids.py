"""Trace and span ids. None comes from `random`, whose stream belongs to the user."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator
from hashlib import blake2b

# Names a step or a pass alike on every rank.
Key = str | int | tuple[int, int]


def span_ids() -> Iterator[int]:
    """Counts up from a random place, far enough from every other process's never to meet it."""
    return itertools.count((int.from_bytes(os.urandom(8), "big") >> 1) + 1)


def random_trace_id() -> int:
    return int.from_bytes(os.urandom(16), "big") or 1


def shared_trace_id(seed: str, key: Key, group: int) -> int:
    """The id that every rank in `group` derives for the step or pass `key`, with no message."""
    return int.from_bytes(blake2b(f"{seed}/{key}/{group}".encode(), digest_size=16).digest(), "big") or 1


def root_span_id(trace_id: int) -> int:
    """The id of a shared trace's root, which only the trace's lowest rank sends."""
    return trace_id >> 64 or 1
