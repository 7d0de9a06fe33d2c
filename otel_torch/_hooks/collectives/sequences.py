"""Numbers that name the same call on every rank, with no message between them.

A number counts from the group's birth, not from `instrument()`, so it does not matter when a rank began to
look. Where the count since then cannot be had there is no number. Any thread that communicates runs this.
"""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed import ProcessGroup

from otel_torch._hooks.collectives.operations import MONITORED_BARRIER, RECV, Operation

# Reads the backend's own count of calls. It is given the group, which we must not keep alive.
ReadCount = Callable[[ProcessGroup], int]

# Messages with different tags may be received in any order, so each tag has a range of its own.
_PER_TAG = 2**32
# What gloo's count of collectives gains by a monitored barrier.
_ROUNDS_OF_MONITORED_BARRIER = 2


class Sequence:
    """For a backend whose own count we do not know how to read."""

    def __init__(self, seen_from_birth: bool) -> None:
        self._collectives = 0 if seen_from_birth else None
        self._messages: Counter[tuple[str, int, int]] | None = Counter() if seen_from_birth else None
        self._tags_from_anyone: set[int] = set()

    def of_collective(self, group: ProcessGroup, operation: Operation) -> int | None:
        if self._collectives is None:
            return None
        self._collectives += 1
        return self._collectives - 1

    def of_message(self, direction: str, peer: int | None, tag: int) -> int | None:
        if peer is None:
            # It takes a message out of one sender's row, and we cannot tell whose in time.
            self._tags_from_anyone.add(tag)
        if peer is None or self._messages is None or (direction == RECV and tag in self._tags_from_anyone):
            return None
        self._messages[direction, peer, tag] += 1
        return tag * _PER_TAG + self._messages[direction, peer, tag] - 1

    def launched(self, group: ProcessGroup, operation: Operation, failed: bool) -> int | None:
        """Call it after each call. It returns the call's number, if that has only now become known."""
        if failed and operation.tag is not None:
            self._messages = None
        elif failed:
            self._collectives = None
        return None


class NcclSequence(Sequence):
    """NCCL's group counts its collectives, and nothing else."""

    def __init__(self, seen_from_birth: bool, read_count: ReadCount) -> None:
        super().__init__(seen_from_birth)
        self._read_count = read_count

    def of_collective(self, group: ProcessGroup, operation: Operation) -> int | None:
        return self._read_count(group)

    def of_message(self, direction: str, peer: int | None, tag: int) -> int | None:
        return super().of_message(direction, peer, 0)  # NCCL ignores tags


class GlooSequence(Sequence):
    """Gloo's count includes sends and receives, which differ by rank, so those are taken off it."""

    def __init__(self, group: ProcessGroup, read_count: ReadCount) -> None:
        self._read_count = read_count
        self._count = read_count(group)
        self._surplus = _recorded_surplus(group, self._count) if self._count else 0
        super().__init__(seen_from_birth=self._surplus == 0)
        self._may_look_up = True
        # A message in another thread's hands may or may not be in the count yet.
        self._messages_begun = self._messages_launched = 0

    def of_collective(self, group: ProcessGroup, operation: Operation) -> int | None:
        launched = self._messages_launched
        self._count = self._read_count(group)
        if self._surplus is None or self._messages_begun != launched:
            return None
        return self._count - self._surplus

    def of_message(self, direction: str, peer: int | None, tag: int) -> int | None:
        self._messages_begun += 1
        return super().of_message(direction, peer, tag)

    def launched(self, group: ProcessGroup, operation: Operation, failed: bool) -> int | None:
        is_message = operation.tag is not None
        if is_message or operation.name == MONITORED_BARRIER:
            if failed:
                self._surplus, self._may_look_up = None, True
            elif self._surplus is not None:
                self._surplus += 1 if is_message else self._surplus_of_monitored_barrier(group)
            self._messages_launched += is_message
        elif self._surplus is None and self._may_look_up and not failed:
            self._may_look_up = False
            self._surplus = _recorded_surplus(group, self._read_count(group))
            return None if self._surplus is None else self._count - self._surplus
        return super().launched(group, operation, failed)

    def _surplus_of_monitored_barrier(self, group: ProcessGroup) -> int:
        """It is made of sends and receives, more of them on the first rank."""
        return self._read_count(group) - self._count - _ROUNDS_OF_MONITORED_BARRIER


def _recorded_surplus(group: ProcessGroup, count: int) -> int | None:
    """How much of gloo's count is not collectives, if torch's flight recorder accounts for all of it."""
    dump: Any = getattr(torch._C._distributed_c10d, "_dump_fr_trace_json", None)
    entries = json.loads(dump()).get("entries", ()) if dump else ()
    last = next((entry for entry in reversed(entries) if entry["process_group"][0] == group.group_name), None)
    if last is None:
        return None
    collectives, messages = last["collective_seq_id"], last["p2p_seq_id"]
    # Later versions of torch number the entries from 0. Earlier ones give each gloo's count.
    recorded = collectives + messages if last["op_id"] == collectives + messages - 1 else last["op_id"]
    return count - collectives if recorded == count else None
