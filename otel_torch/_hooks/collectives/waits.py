"""Ends a span when the application's `wait()` returns, for work that has no future.

The thread that launches, and any thread that waits or drops the work, runs this.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from time import monotonic_ns
from typing import Any, NamedTuple

from torch.distributed import Work

from otel_torch._common import compiling, names
from otel_torch._common.compiling import never_compile
from otel_torch._common.faults import report_fault
from otel_torch._common.weak import when_freed
from otel_torch._hooks.collectives.calls import Call
from otel_torch._hooks.patches import Patches

# A wait that lasts longer saw the work complete. One that begins sooner cannot miss that by more.
_TOLERANCE_NS = 1_000_000


class _Awaited(NamedTuple):
    call: Call
    launched_at: int
    global_rank_of_sender: Callable[[int], int | None] | None


class Waits:
    def __init__(self, patches: Patches) -> None:
        self._awaited: dict[int, _Awaited] = {}  # by the id of the work
        # The caller gets the same Python object only if ours is still alive when the call returns.
        self._latest: dict[int, Work] = {}  # by thread
        patches.wrap(Work, "wait", self._wrap)
        patches.on_undo(self._give_up)

    def end_with(self, work: Work, call: Call, sender: Callable[[int], int | None] | None) -> None:
        key, call.is_unobserved = id(work), True
        when_freed(work, lambda: self._end_unawaited(key))
        self._awaited[key] = _Awaited(call, monotonic_ns(), sender)
        self._latest[threading.get_ident()] = work

    def _wrap(self, original: Callable[..., Any]) -> Callable[..., Any]:
        # pybind11 would take a function of any other name for a subclass's override, and recurse.
        def wait(work: Work, /, *args: Any, **kwargs: Any) -> Any:
            awaited = None if compiling.is_dynamo_compiling() else self._awaited.get(id(work))
            if awaited is None:
                return original(work, *args, **kwargs)
            awaited.call.is_unobserved = False
            began = monotonic_ns()
            try:
                result = original(work, *args, **kwargs)
            except BaseException as error:
                self._end(work, began, error)
                raise
            self._end(work, began, None)
            return result

        return wait

    @never_compile
    def _end(self, work: Work, began: int, error: BaseException | None) -> None:
        try:
            now = monotonic_ns()
            if self._latest.get(threading.get_ident()) is work:
                del self._latest[threading.get_ident()]
            if awaited := self._awaited.pop(id(work), None):
                call, launched_at, sender = awaited
                if began - launched_at > _TOLERANCE_NS > now - began:
                    call.annotate(names.TIMING, names.Timing.UPPER_BOUND)
                if sender and error is None and (peer := sender(work._source_rank())) is not None:
                    call.annotate(names.COLLECTIVE_PEER, peer)
                call.end(error, now)
        except Exception:
            report_fault("ending a collective")

    def _end_unawaited(self, key: int) -> None:
        if awaited := self._awaited.pop(key, None):
            awaited.call.end_at_launch(awaited.launched_at)

    def _give_up(self) -> None:
        for key in list(self._awaited):
            self._end_unawaited(key)
        self._latest.clear()
