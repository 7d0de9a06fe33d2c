"""Times NCCL's calls by events on the stream that runs them, on the thread that makes them.

It never touches a call's `Work`. Waiting on it frees the tensors too early, and keeping it or its future
keeps them too long.
"""

from __future__ import annotations

from time import monotonic_ns
from typing import TypeGuard

from torch.distributed import ProcessGroup

from otel_torch._clocks.marks import CAPTURING, Lane, Mark
from otel_torch._hooks.collectives.batches import Batches
from otel_torch._hooks.collectives.calls import Call, Follower, Returned
from otel_torch._hooks.collectives.nccl_streams import StreamSearch


class _LatestOf(Mark):
    """Where a call starts: once the caller's stream has come to it, and NCCL's has done the one before."""

    def __init__(self, marks: list[Mark], lane: Lane) -> None:
        super().__init__()
        self._marks = marks
        self.lane = lane

    def catch_up(self) -> None:
        times = [mark.time for mark in self._marks if mark.time is not None]
        if len(times) == len(self._marks):
            self.device_ns = max(mark.device_ns for mark in self._marks)
            self.time = max(times)

    def why_untimed(self) -> str | None:
        return next(filter(None, (mark.why_untimed() for mark in self._marks)), None)


class NcclFollower(Follower):
    def __init__(self, device: int, batches: Batches, batches_collectives: bool) -> None:
        self._device = device
        self._batches = batches
        self._batches_collectives = batches_collectives
        # A lone send or receive may have a stream for its peer. None stands for the group's own.
        self._searches: dict[int | None, StreamSearch] = {}

    def follow(self, call: Call, group: ProcessGroup) -> Returned:
        can_batch = self._batches_collectives or call.operation.tag is not None
        if can_batch and self._batches.hold(group, call, self._follow_batch):
            return lambda _: None
        return self._follow([call], call.peer)

    def _follow_batch(self, calls: list[Call]) -> Returned:
        return self._follow(calls, None)

    def _follow(self, calls: list[Call], peer: int | None) -> Returned:
        tracer = calls[0].tracer
        reached = tracer.mark(self._device)
        if not _has_event(reached):
            for call in calls:
                call.record.discarded = reached is CAPTURING  # nothing runs until the graph is replayed
            return lambda _: _end(calls, None, None)
        if not calls[0].is_async:
            return lambda _: _end(calls, reached, tracer.clock.mark_end(reached))

        search = self._searches.get(peer) or self._searches.setdefault(peer, StreamSearch(self._device))
        search.before_call()
        expected = search.stream
        free = None if expected is None else tracer.clock.mark_on(expected)

        def returned(result: object) -> None:
            search.after_call()
            end = None if search.stream is None else tracer.clock.mark_on(search.stream)
            # A stream that this very call gave away was idle before it.
            starts = [reached, free] if _has_event(free) and search.stream is expected else [reached]
            _end(calls, _LatestOf(starts, end.lane) if _has_event(end) else None, end)

        return returned


def _end(calls: list[Call], start: Mark | None, end: Mark | None) -> None:
    now = monotonic_ns()
    for call in calls:
        if not _has_event(end):
            call.end_at_launch(now)
        elif not call.record.finished:
            call.record.start_mark = start
            call.tracer.finish(call.record, (now, end))


def _has_event(mark: Mark | None) -> TypeGuard[Mark]:
    return mark is not None and not mark.fallback
