"""Follows gloo's calls to their end, on the host's clock."""

from __future__ import annotations

import functools
import sys
import weakref
from typing import Any

from torch.distributed import ProcessGroup, Work

from otel_torch._common.interrupts import reraise_interrupt
from otel_torch._hooks.collectives.calls import Call, Follower, Returned
from otel_torch._hooks.collectives.futures import Relays
from otel_torch._hooks.collectives.groups import global_rank
from otel_torch._hooks.collectives.operations import Operation
from otel_torch._hooks.collectives.waits import Waits


class GlooFollower(Follower):
    def __init__(self, group: ProcessGroup, waits: Waits, on_cpu: bool) -> None:
        self._relays = Relays(group)
        self._waits = waits
        # A callback on a future of device tensors would tie their memory to one more stream.
        self._uses_futures = on_cpu
        self._without_future: set[Operation] = set()

    def follow(self, call: Call, group: ProcessGroup) -> Returned:
        return functools.partial(self._returned, call, group)

    def _returned(self, call: Call, group: ProcessGroup, result: Any) -> None:
        boxed = result[-1] if type(result) is tuple else result
        work = None if boxed is None else Work.unbox(boxed)
        if work is None:
            call.end()
        elif (future := self._future_of(work, call.operation)) is not None:
            self._relays.end_with(future, call)
        elif call.operation.tag is not None:
            sender = functools.partial(_sender, weakref.ref(group)) if call.peer is None else None
            self._waits.end_with(work, call, sender)
        elif _is_called_from_python():
            self._waits.end_with(work, call, None)
        else:
            call.end_at_launch()

    def _future_of(self, work: Work, operation: Operation) -> Any:
        if self._uses_futures and operation not in self._without_future:
            try:
                return work.get_future()
            except RuntimeError:
                reraise_interrupt()
                self._without_future.add(operation)
        return None


def _sender(group: weakref.ref[ProcessGroup], rank: int) -> int | None:
    return global_rank(group(), rank)


def _is_called_from_python() -> bool:
    """Functional collectives and DDP's reducer wait in C++, where we cannot see it."""
    frame = sys._getframe()
    while frame.f_back is not None and frame.f_globals.get("__package__") == __package__:
        frame = frame.f_back
    return frame.f_globals.get("__name__") == "torch.distributed.distributed_c10d"
