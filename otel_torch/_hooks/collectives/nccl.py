"""Times NCCL's calls by events on the stream that runs them, on the thread that makes them.

It never touches a call's `Work`. Waiting on it frees the tensors too early, and keeping it or its future
keeps them too long.
"""

from __future__ import annotations

from time import monotonic_ns
from typing import TypeGuard

import torch
from torch.distributed import ProcessGroup

from otel_torch._clocks.marks import CAPTURING, CudaTimestamp, LatestOf
from otel_torch._common import names
from otel_torch._hooks.collectives.batches import Batches
from otel_torch._hooks.collectives.calls import Call, Follower, Returned
from otel_torch._hooks.collectives.nccl_streams import StreamSearch
from otel_torch._recording.device import device_clock

# Whether a group that was created with `device_id` uses its one communicator for lone sends and receives.
_EAGER_GROUPS_SHARE = torch.__version__ >= "2.9"


class NcclFollower(Follower):
    def __init__(self, device: int, batches: Batches, backend: str) -> None:
        self._device = device
        self._batches = batches
        # The successors of this backend, such as nccl2, batch only sends and receives, and have one
        # communicator for a group.
        self._is_first_backend = backend == "nccl"
        # A lone send or receive may have a stream, and a communicator, for its peer. None is the group's.
        self._searches: dict[int | None, StreamSearch] = {}
        self._last_ends: dict[int | None, CudaTimestamp] = {}

    def follow(self, call: Call, group: ProcessGroup) -> Returned:
        can_batch = self._is_first_backend or call.operation.tag is not None
        if can_batch and self._batches.hold(group, call, self._follow_batch):
            return lambda _: None
        is_shared = not self._is_first_backend or (_EAGER_GROUPS_SHARE and group.bound_device_id is not None)
        return self._follow([call], call.peer, None if is_shared else call.peer)

    def _follow_batch(self, calls: list[Call]) -> Returned:
        return self._follow(calls, None, None)

    def _follow(self, calls: list[Call], peer: int | None, communicator: int | None) -> Returned:
        reached = calls[0].tracer.mark(self._device)
        if not _has_event(reached):
            return lambda _: _end_at_launch(calls, reached)
        if not calls[0].is_async:
            return lambda _: self._end(calls, communicator, [reached], device_clock.mark_end(reached))

        search = self._searches.get(peer) or self._searches.setdefault(peer, StreamSearch(self._device))
        search.before_call()
        expected = search.stream
        free = None if expected is None else device_clock.mark_on(expected)

        def returned(result: object) -> None:
            search.after_call()
            end = None if search.stream is None else device_clock.mark_on(search.stream)
            # A stream that was found by this very call was idle before it.
            awaited = [reached, free] if _has_event(free) and search.stream is expected else [reached]
            self._end(calls, communicator, awaited, end)

        return returned

    def _end(
        self,
        calls: list[Call],
        communicator: int | None,
        awaited: list[CudaTimestamp],
        end: CudaTimestamp | None,
    ) -> None:
        """A call starts once its streams have come to it, and its communicator's previous call has ended.

        NCCL runs a communicator's kernels in order, even when they are on different streams.
        """
        if not _has_event(end):
            _end_at_launch(calls, end)
            return
        if previous := self._last_ends.get(communicator):
            awaited.append(previous)
        self._last_ends[communicator] = end
        start, now = LatestOf(awaited, end), monotonic_ns()
        for call in calls:
            call.end_on_device(start, end, now)


def _end_at_launch(calls: list[Call], mark: CudaTimestamp | None) -> None:
    now = monotonic_ns()
    for call in calls:
        call.span.discarded = mark is CAPTURING  # nothing runs until the graph is replayed
        if mark is not None and mark.fallback:
            call.annotate(names.CLOCK_FALLBACK, mark.fallback)
        call.end_at_launch(now)


def _has_event(mark: CudaTimestamp | None) -> TypeGuard[CudaTimestamp]:
    return mark is not None and not mark.fallback
