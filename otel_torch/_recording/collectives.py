"""The collectives that a rank has launched and may be waiting for, so that a stall can name the right one.

The threads that communicate add to it and the stall monitor reads it. Neither takes a lock.
"""

from __future__ import annotations

from collections.abc import Mapping
from types import CodeType
from typing import Any, Protocol

from otel_torch._clocks.device import DeviceClock
from otel_torch._clocks.marks import CudaTimestamp
from otel_torch._common import names, pending_calls
from otel_torch._common.names import Phase
from otel_torch._common.pending_calls import Group, PendingCall
from otel_torch._common.spans import Value
from otel_torch._recording import events
from otel_torch._recording.live_span import LiveSpan, Parent

# Finished calls are dropped in batches of at least this many.
_PRUNE_EVERY = 64
# The reader answers within milliseconds, unless it is blocked in a CUDA call.
_READER_TIMEOUT_S = 1.0
# Tempo cuts a value short at 2,048 bytes, and a status file must hold both lists beside a stack.
_LIST_CHARACTERS = 1400
_STALL_NAMES = {
    names.COLLECTIVE_OP: names.STALL_COLLECTIVE_OP,
    names.COLLECTIVE_GROUP: names.STALL_COLLECTIVE_GROUP,
    names.COLLECTIVE_SEQUENCE: names.STALL_COLLECTIVE_SEQUENCE,
}
_PHASE_OF_EVENT: dict[str | None, str] = {
    events.FETCH: Phase.DATA,
    events.FORWARD: Phase.FORWARD,
    events.INFERENCE: pending_calls.EVALUATION,
    events.CALL: Phase.LOSS,
    events.BACKWARD: Phase.BACKWARD,
    events.UPDATE: Phase.OPTIMIZER,
}


class Collective(Protocol):
    span: LiveSpan
    # The user's line that made the call, and the kind of the loop's latest event before it.
    line: tuple[CodeType, int] | None
    after: str | None
    # Where the call ends on its device, if we time it there.
    end_mark: CudaTimestamp | None
    # True while the call may be complete without our seeing it, as gloo's sends are until `wait()`.
    is_unobserved: bool

    def is_unfinished(self) -> bool: ...

    def attributes(self) -> Mapping[str, Value]: ...


class LaunchedCollectives:
    def __init__(self) -> None:
        self._calls: dict[Collective, None] = {}  # oldest first
        self._prune_at = _PRUNE_EVERY
        # Both by the group's name.
        self._members: dict[str | None, str] = {}
        self._latest: dict[str | None, Collective] = {}

    def add(self, call: Collective, group: str | None, members: str, is_collective: bool) -> None:
        self._members[group] = members
        if is_collective:
            self._latest[group] = call
        if len(self._calls) >= self._prune_at:
            for older in self._calls.copy():
                if not older.is_unfinished():
                    self._calls.pop(older, None)
            self._prune_at = 2 * len(self._calls) + _PRUNE_EVERY
        self._calls[call] = None

    def stall_attributes(self, clock: DeviceClock) -> dict[str, Value]:
        """Names the oldest unfinished call, or else the last one. The host may be many calls ahead."""
        calls = list(self._calls.copy())
        if not calls:
            return {}
        is_current = all(call.end_mark is None for call in calls) or clock.refresh(_READER_TIMEOUT_S)
        unfinished = [call for call in calls if call.is_unfinished() and not call.is_unobserved]
        # While CUDA does not answer, any of them may be the oldest. We then say only what they share.
        candidates = (unfinished[:1] if is_current else unfinished) or calls[-1:]
        first, *others = [call.attributes() for call in candidates]
        shared = {
            stall_name: first[name]
            for name, stall_name in _STALL_NAMES.items()
            if name in first and all(other.get(name) == first[name] for other in others)
        }
        pending = [_describe(call, is_current) for call in calls if call.is_unfinished()]
        return {
            **shared,
            names.STALL_COLLECTIVE_PENDING: bool(unfinished) or calls[-1].is_unfinished(),
            **pending_calls.encode(pending, self._groups({call.group for call in pending}), _LIST_CHARACTERS),
        }

    def waiting_since(self) -> int | None:
        """When the oldest unfinished call was launched."""
        return next((call.span.start_ns for call in self._calls.copy() if call.is_unfinished()), None)

    def _groups(self, awaited: set[str]) -> dict[str, Group]:
        latest: dict[str | None, Any] = {
            name: call.attributes().get(names.COLLECTIVE_SEQUENCE)
            for name, call in self._latest.copy().items()
        }
        return {
            name: Group(latest.get(name), members if name in awaited else "")
            for name, members in reversed(self._members.copy().items())
            if name is not None
        }


def _describe(call: Collective, is_current: bool) -> PendingCall:
    facts: Mapping[str, Any] = call.attributes()
    code, line = call.line or (None, 0)
    return PendingCall(
        op=facts[names.COLLECTIVE_OP],
        group=facts.get(names.COLLECTIVE_GROUP, ""),
        sequence=facts.get(names.COLLECTIVE_SEQUENCE),
        peer=facts.get(names.COLLECTIVE_PEER),
        size=facts.get(names.COLLECTIVE_BYTES),
        step=call.span.trace.number if call.span.trace else None,
        phase=phase_around(call.span),
        after=_PHASE_OF_EVENT.get(call.after, ""),
        file=code.co_filename if code else "",
        line=line,
        function=code.co_name if code else "",
        in_background=call.is_unobserved,
        unsure=not is_current and call.end_mark is not None,
    )


def phase_around(span: Parent) -> str:
    while isinstance(span, LiveSpan):
        if span.template.kind == names.Kind.PHASE:
            return span.template.name
        span = span.parent
    return ""
