"""Calls that NCCL holds back and then runs as one kernel, as for `batch_isend_irecv`."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed import ProcessGroup

from otel_torch._common import compiling, names
from otel_torch._common.compiling import never_compile
from otel_torch._common.faults import report_fault
from otel_torch._common.weak import WeakKeyDict
from otel_torch._hooks.collectives.calls import Call, Returned
from otel_torch._hooks.patches import Patches

FollowBatch = Callable[[list[Call]], Returned]

# The dispatch key that every call passes, and that torch has no kernel on.
_KEY = torch._C.DispatchKey.BackendSelect


class _Batch:
    def __init__(self) -> None:
        self.calls: list[Call] = []
        self.follow: FollowBatch | None = None
        self._returned: Returned | None = None

    @never_compile
    def before_launch(self) -> None:
        try:
            self._share_number()
            self._returned = self.follow and self.follow(self.calls)
        except Exception:
            report_fault("tracing a batch of collectives")

    @never_compile
    def end(self, error: BaseException | None = None) -> None:
        try:
            if self._returned is not None and error is None:
                self._returned(None)
        except Exception:
            report_fault("tracing a batch of collectives")
        for call in self.calls:
            call.end_at_launch() if error is None else call.end(error)

    def _share_number(self) -> None:
        """A batch's collectives count as one, so the later ones have read the next call's number."""
        collectives = [call for call in self.calls if call.operation.tag is None]
        first = collectives[0].span.attributes if collectives else None
        if first and names.COLLECTIVE_SEQUENCE in first:
            for call in collectives[1:]:
                call.annotate(names.COLLECTIVE_SEQUENCE, first[names.COLLECTIVE_SEQUENCE])


class _CompiledBatch(threading.local):
    """The batch of the compiled graph that this thread is running, if any."""

    batch: _Batch | None = None


class Batches:
    def __init__(self, patches: Patches) -> None:
        self._open: WeakKeyDict[ProcessGroup, _Batch] = WeakKeyDict()
        patches.wrap(ProcessGroup, "_start_coalescing", self._wrap_start)
        patches.wrap(ProcessGroup, "_end_coalescing", self._wrap_end)
        patches.on_undo(self._give_up)
        self._compiled = _CompiledBatch()
        if operator := getattr(torch.ops._c10d_functional, "batch_p2p_ops", None):
            library = torch.library.Library("_c10d_functional", "IMPL")
            patches.on_undo(library._destroy)
            library.impl(operator.default, self._kernel(operator.default), _KEY.name, with_keyset=True)

    def hold(self, group: ProcessGroup, call: Call, follow: FollowBatch) -> bool:
        """False if the group has no batch open."""
        batch = self._open.get(group) or self._compiled.batch
        if batch is None:
            return False
        batch.calls.append(call)
        batch.follow = follow
        if batch is self._compiled.batch and len(batch.calls) == 1:
            # We will not see the launch itself, but nothing else is queued between the first call and it.
            batch.before_launch()
        return True

    def _kernel(self, operator: Any) -> Callable[..., Any]:
        """Compiled graphs batch their sends and receives in C++, past the two methods that we wrap."""
        below = torch._C._dispatch_keyset_full_after(_KEY)

        @never_compile
        def kernel(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
            batch = _Batch()
            try:
                self._compiled.batch = batch
                result = operator.redispatch(keys & below, *args, **kwargs)
            except BaseException as error:
                batch.end(error)
                raise
            finally:
                self._compiled.batch = None
            batch.end()
            return result

        return kernel

    def _wrap_start(self, start: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(group: ProcessGroup, /, *args: Any, **kwargs: Any) -> Any:
            result = start(group, *args, **kwargs)
            if not compiling.is_dynamo_compiling():
                self._open.setdefault(group, _Batch())
            return result

        return wrapper

    def _wrap_end(self, end: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(group: ProcessGroup, /, *args: Any, **kwargs: Any) -> Any:
            batch = None if compiling.is_dynamo_compiling() else self._open.pop(group, None)
            if batch is None:
                return end(group, *args, **kwargs)
            batch.before_launch()
            try:
                result = end(group, *args, **kwargs)
            except BaseException as error:
                batch.end(error)
                raise
            batch.end()
            return result

        return wrapper

    def _give_up(self) -> None:
        while self._open:
            self._open.popitem()[1].end()
