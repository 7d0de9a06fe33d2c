"""Who waits for whom in a job that has stopped, across all its process groups, sends and receives."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from otel_torch._common.pending_calls import PendingCall

# No rank can finish these before all have entered.
MEETINGS = ("all_", "reduce_scatter", "barrier")
# Ranks make these from one line of the program, with tensors of one size. The others often stand in the two
# arms of `if rank == 0`.
_SYMMETRIC = ("all_reduce", "all_gather", "reduce_scatter")
EQUAL_SIZES = (*_SYMMETRIC, "broadcast", "reduce")
# We number a group's collectives from 0, and the Flight Recorder from 1.
_FIRST = (0, 1)


def is_same_collective(one: PendingCall, other: PendingCall) -> bool:
    """After a skipped call the next one has its number, and may have its name too."""
    if (one.op, one.sequence) != (other.op, other.sequence):
        return False
    facts = zip(_identity(one), _identity(other), strict=True)
    return all(ours == theirs or None in (ours, theirs) for ours, theirs in facts)


def _identity(call: PendingCall) -> tuple[Hashable, ...]:
    """None for what is unknown, or may differ between ranks."""
    size = call.size if call.op in EQUAL_SIZES else None
    if call.op not in _SYMMETRIC:
        return size, None, None
    return (
        size,
        None if call.step is None else (call.step, call.phase),
        (call.function, call.line) if call.line else None,
    )


@dataclass(eq=False)
class Position:
    """Where one rank's communication stands."""

    rank: int
    pending: list[PendingCall]  # oldest first
    # By group, the sequence number of the latest collective. None if only one call is known.
    launched: Mapping[str, int] | None
    # Its calls are queued on a device, so the host is ahead of them.
    runs_ahead: bool

    @cached_property
    def awaited(self) -> list[PendingCall]:
        """The oldest call of each queue. A host that does not run ahead is not in a background call."""
        return [call for call in self.oldest.values() if self.runs_ahead or not call.in_background]

    @cached_property
    def oldest(self) -> dict[Hashable, PendingCall]:
        oldest: dict[Hashable, PendingCall] = {}
        for call in self.pending:
            oldest.setdefault(call.queue, call)
        return oldest

    @cached_property
    def current(self) -> PendingCall | None:
        """The call that holds the rank up."""
        return min(self.awaited, key=lambda call: call.in_background, default=None)

    @property
    def has_started(self) -> bool:
        """Whether its device is known to be in one of the calls."""
        return any(call.started for call in self.pending)

    def is_queued(self, call: PendingCall) -> bool:
        """Whether its device will come to the call only after the current one."""
        if not self.runs_ahead or self.current is None or self.current.unsure:
            return False
        return self.pending.index(call) > self.pending.index(self.current)


@dataclass(eq=False)
class Wait:
    """Ranks in one call, and those that they wait for. A large group then has few edges."""

    call: PendingCall
    awaited: frozenset[int]
    # Those that have finished the call.
    passed: frozenset[int] = frozenset()
    ranks: list[int] = field(default_factory=list)
    # Those that it holds up now. The others will come to it later.
    held_up: list[int] = field(default_factory=list)


class Culprits(NamedTuple):
    """Ranks that are waited for, and wait for nobody."""

    idle: list[int]  # they are in no call
    device: list[int]  # their device does not get through a call that others have started or finished
    silent: list[int]  # nothing is known of them


class WaitGraph:
    def __init__(
        self,
        positions: Mapping[int, Position],
        world_size: int,
        members: Mapping[str, frozenset[int]],
        seen_in: Callable[[str], Iterable[int]],
    ) -> None:
        """For a group that is not in `members`, `seen_in` gives the ranks that are known to have used it."""
        self.positions, self._members, self._seen_in = positions, members, seen_in
        self.waiting = {rank for rank, position in positions.items() if position.current}
        self._not_waiting = frozenset(range(world_size)) - self.waiting
        self._knows_starts = any(position.has_started for position in positions.values())
        self._waits: dict[Hashable, Wait] = {}
        self._own: dict[int, list[Wait]] = defaultdict(list)
        self.current: dict[int, Wait] = {}
        for rank in sorted(self.waiting):
            self._add_waits(positions[rank])
        self._awaiting: dict[int, list[Wait]] = defaultdict(list)
        for wait in self._waits.values():
            for rank in wait.awaited:
                self._awaiting[rank].append(wait)

    def culprits(self) -> Culprits:
        device = [rank for rank in sorted(self.waiting) if self._has_stuck_device(self.positions[rank])]
        awaited = sorted(self._awaiting)
        heard = [self.positions[rank] for rank in awaited if rank in self.positions and rank not in device]
        idle = [position.rank for position in heard if not position.current or self._stopped_alone(position)]
        return Culprits(idle, device, [rank for rank in awaited if rank not in self.positions])

    def waits_for(self, ranks: Iterable[int]) -> list[Wait]:
        """The waits that lead to these ranks, nearest first."""
        found: dict[Wait, None] = {}
        reached = set(queue := list(ranks))
        for rank in queue:
            for wait in self._awaiting.get(rank, ()):
                if wait not in found:
                    found[wait] = None
                    queue += [other for other in wait.ranks if other not in reached]
                    reached.update(wait.ranks)
        return list(found)

    def behind(self, ranks: Iterable[int]) -> set[int]:
        """The ranks that wait for these, directly or through others."""
        return {rank for wait in self.waits_for(ranks) for rank in wait.ranks}

    def deadlocks(self, among: set[int]) -> Iterator[set[int]]:
        """Sets of ranks whose current calls wait only for one another, or a rank that waits for nobody."""
        edges: dict[Any, list[Any]] = {rank: [self.current[rank]] for rank in among}
        edges |= {wait: sorted(wait.awaited & among) for wait in {self.current[rank] for rank in among}}
        reverse: dict[Any, list[Any]] = defaultdict(list)
        for node, targets in edges.items():
            for target in targets:
                reverse[target].append(node)
        left = set(among)
        while left:
            node = min(left)
            while beyond := _only_in(_reach(node, edges), before := _reach(node, reverse)):
                node = beyond[-1]
            cycle = {rank for rank in _reach(node, edges) if isinstance(rank, int)}
            yield cycle or set(node.held_up) & among
            left -= set(before)

    def _add_waits(self, position: Position) -> None:
        for call in position.awaited:
            wait = self._message(position, call) if call.is_message else self._collective(call)
            waits = [wait]
            latest = (position.launched or {}).get(call.group)
            if not call.is_message and latest is not None and (call.unsure or latest != call.sequence):
                waits.append(self._launch(call, latest))
            for each in waits:
                each.ranks.append(position.rank)
            self._own[position.rank] += waits
            if call is position.current:
                self.current[position.rank] = wait
                wait.held_up.append(position.rank)

    def _group(self, name: str) -> frozenset[int]:
        return self._members.get(name) or frozenset(self._seen_in(name))

    def _collective(self, call: PendingCall) -> Wait:
        key = call.group, call.op, call.sequence, _identity(call), call.started, call.unsure
        if key not in self._waits:
            states = {rank: self._state(call, rank) for rank in self._group(call.group)}
            awaited = frozenset(rank for rank, state in states.items() if state == "awaited")
            if not awaited and call.group not in self._members:
                # Until a group has finished a collective, any rank may be a member that was never seen in it.
                unseen = self.waiting - states.keys() if call.sequence in _FIRST else ()
                awaited = self._not_waiting or frozenset(unseen)
            passed = frozenset(rank for rank, state in states.items() if state == "passed")
            self._waits[key] = Wait(call, awaited - passed, passed)
        return self._waits[key]

    def _state(self, call: PendingCall, rank: int) -> str:
        """Whether the rank is `awaited` in the collective, has `entered` it, or has `passed` it."""
        if (other := self.positions.get(rank)) is None:
            return "awaited"
        theirs = other.oldest.get(call.queue)
        if other.launched is not None and call.sequence is not None:
            if other.launched.get(call.group, -1) < call.sequence and not (
                theirs and theirs.sequence is None
            ):
                return "awaited"
            if theirs is None or (other.runs_ahead and (theirs.sequence or 0) > call.sequence):
                return "passed"
        if theirs is None:
            return "entered" if other.current and other.current.unsure else "awaited"
        if call.unsure or theirs.unsure:
            return "entered"
        has_come = not other.is_queued(theirs) and theirs.started >= call.started
        return "entered" if has_come and is_same_collective(call, theirs) else "awaited"

    def _launch(self, oldest: PendingCall, sequence: int) -> Wait:
        """The wait for all members to launch a group's later collectives."""
        if (key := (oldest.group, sequence)) not in self._waits:
            positions = ((rank, self.positions.get(rank)) for rank in self._group(oldest.group))
            late = frozenset(
                rank
                for rank, other in positions
                if other is None or (other.launched or {}).get(oldest.group, -1) < sequence
            )
            self._waits[key] = Wait(PendingCall("", oldest.group, sequence), late)
        return self._waits[key]

    def _message(self, own: Position, call: PendingCall) -> Wait:
        peers = self._group(call.group) - {own.rank} if call.peer is None else {call.peer}
        awaited = frozenset(peer for peer in peers if not self._answers(peer, own, call))
        if not peers or (call.peer is None and awaited != peers and call.group not in self._members):
            awaited = self._not_waiting
        wait = self._waits[own.rank, call.queue] = Wait(call, awaited)
        return wait

    def _answers(self, peer: int, own: Position, call: PendingCall) -> bool:
        """Whether the peer is at the other end of this send or receive."""
        if (other := self.positions.get(peer)) is None:
            return False
        return any(
            theirs.is_message
            and theirs.op != call.op
            and theirs.group == call.group
            and theirs.peer in (own.rank, None)
            # gloo's numbers include the tag. NCCL pairs messages by their order alone.
            and (
                own.runs_ahead or None in (theirs.sequence, call.sequence) or theirs.sequence == call.sequence
            )
            and not other.is_queued(theirs)
            and theirs.started >= call.started
            for theirs in other.pending
        )

    def _has_stuck_device(self, position: Position) -> bool:
        if not position.runs_ahead or any(call.unsure for call in position.pending):
            return False
        # A peer can finish these only with this rank's help, so this rank's device has lost track.
        if any(wait.passed and wait.call.op.startswith(MEETINGS) for wait in self._own[position.rank]):
            return True
        if self._knows_starts and not position.has_started:
            return True
        wait = self.current[position.rank]
        return bool(wait.passed) and not wait.awaited and position.pending[0] is position.current

    def _stopped_alone(self, position: Position) -> bool:
        """Whether its host has stopped, although sends and receives are all that it has unfinished.

        A peer in the same stage of a pipeline shows that: with the same messages unfinished, it went on.
        """
        own = {(call.op, call.sequence) for call in position.pending}
        if not position.runs_ahead or not all(call.is_message for call in position.pending):
            return False
        for wait in self._awaiting[position.rank]:
            if wait.call.op and not wait.call.is_message:
                for twin in map(self.positions.__getitem__, wait.ranks):
                    earlier = twin.pending[: twin.pending.index(twin.oldest[wait.call.queue])]
                    if own <= {(call.op, call.sequence) for call in earlier}:
                        return True
        return False


def _reach(start: Any, edges: Mapping[Any, list[Any]]) -> dict[Any, None]:
    """In the order of distance, with `start` itself."""
    reached, queue = {start: None}, [start]
    for node in queue:
        for target in edges.get(node, ()):
            if target not in reached:
                reached[target] = None
                queue.append(target)
    return reached


def _only_in(nodes: Iterable[Any], others: Mapping[Any, None]) -> list[Any]:
    return [node for node in nodes if node not in others]
