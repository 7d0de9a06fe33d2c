"""Calls that NCCL holds back and then runs as one kernel, as for `batch_isend_irecv`."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from torch.distributed import ProcessGroup

from otel_torch import _compiling, _names
from otel_torch._compiling import never_compile
from otel_torch._faults import report_fault
from otel_torch._hooks.collectives.calls import Call, Returned
from otel_torch._hooks.patches import Patches

FollowBatch = Callable[[list[Call]], Returned]


class _Batch:
    def __init__(self) -> None:
        self.calls: list[Call] = []
        self.follow: FollowBatch | None = None

    @never_compile
    def launch(self) -> Returned | None:
        try:
            self._share_number()
            return self.follow and self.follow(self.calls)
        except Exception:
            report_fault("tracing a batch of collectives")
            return None

    @never_compile
    def end(self, returned: Returned | None, error: BaseException | None = None) -> None:
        try:
            if returned is not None:
                returned(None)
        except Exception:
            report_fault("tracing a batch of collectives")
        for call in self.calls:
            call.end_at_launch() if error is None else call.end(error)

    def _share_number(self) -> None:
        """A batch's collectives count as one, so the later ones have read the next call's number."""
        collectives = [call for call in self.calls if call.operation.tag is None]
        first = collectives[0].record.attributes if collectives else None
        if first and _names.COLLECTIVE_SEQUENCE in first:
            for call in collectives[1:]:
                call.annotate(_names.COLLECTIVE_SEQUENCE, first[_names.COLLECTIVE_SEQUENCE])


class Batches:
    def __init__(self, patches: Patches) -> None:
        self._open: weakref.WeakKeyDictionary[ProcessGroup, _Batch] = weakref.WeakKeyDictionary()
        patches.wrap(ProcessGroup, "_start_coalescing", self._wrap_start)
        patches.wrap(ProcessGroup, "_end_coalescing", self._wrap_end)
        patches.on_undo(self._give_up)

    def hold(self, group: ProcessGroup, call: Call, follow: FollowBatch) -> bool:
        """False if the group has no batch open."""
        batch = self._open.get(group)
        if batch is not None:
            batch.calls.append(call)
            batch.follow = follow
        return batch is not None

    def _wrap_start(self, start: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(group: ProcessGroup, /, *args: Any, **kwargs: Any) -> Any:
            result = start(group, *args, **kwargs)
            if not _compiling.is_dynamo_compiling():
                self._open.setdefault(group, _Batch())
            return result

        return wrapper

    def _wrap_end(self, end: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(group: ProcessGroup, /, *args: Any, **kwargs: Any) -> Any:
            batch = None if _compiling.is_dynamo_compiling() else self._open.pop(group, None)
            if batch is None:
                return end(group, *args, **kwargs)
            returned = batch.launch()
            try:
                result = end(group, *args, **kwargs)
            except BaseException as error:
                batch.end(None, error)
                raise
            batch.end(returned)
            return result

        return wrapper

    def _give_up(self) -> None:
        while self._open:
            self._open.popitem()[1].end(None)
