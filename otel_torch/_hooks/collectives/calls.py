"""One call to a process group, and the ways in which its span can end."""

from __future__ import annotations

from collections.abc import Callable
from time import monotonic_ns
from typing import Any

from torch.distributed import ProcessGroup

from otel_torch import _names
from otel_torch._finished import Value
from otel_torch._hooks.collectives.operations import Operation
from otel_torch._tracing.records import Record
from otel_torch._tracing.tracer import Tracer, record_failure

# Runs just after a call that did not raise, with what it returned.
Returned = Callable[[Any], None]


class Call:
    """A traced call. It holds neither the group nor a tensor, so it may outlive both."""

    __slots__ = ("is_async", "operation", "peer", "record", "tracer")

    def __init__(
        self, tracer: Tracer, record: Record, operation: Operation, peer: int | None, is_async: bool
    ) -> None:
        self.tracer = tracer
        self.record = record
        self.operation = operation
        self.peer = peer  # its rank in the group
        self.is_async = is_async

    def annotate(self, key: str, value: Value) -> None:
        """A shutdown may have ended the span, which then belongs to the pipeline."""
        if not self.record.finished:
            self.record.attributes = {**(self.record.attributes or {}), key: value}

    def end(self, error: BaseException | None = None, at: int | None = None) -> None:
        """End on the host's clock."""
        if not self.record.finished:
            self.record.start_mark = None
            if error is not None:
                record_failure(self.record, error)
            self.tracer.finish(self.record, (at or monotonic_ns(), None))

    def refuse(self, error: BaseException) -> None:
        """The call itself raised, so the next one may take its number."""
        if self.record.attributes and not self.record.finished:
            self.record.attributes.pop(_names.COLLECTIVE_SEQUENCE, None)
        self.end(error)

    def end_at_launch(self, at: int | None = None) -> None:
        self.annotate(_names.TIMING, _names.Timing.LAUNCH_ONLY)
        self.end(at=at)


class Follower:
    """Ends the spans of one backend's calls. This one serves where completion cannot be seen safely."""

    def follow(self, call: Call, group: ProcessGroup) -> Returned:
        """Runs just before the call."""
        return lambda _: call.end_at_launch()
