"""One call to a process group, and the ways in which its span can end."""

from __future__ import annotations

from collections.abc import Callable
from time import monotonic_ns
from typing import Any

from torch.distributed import ProcessGroup

from otel_torch._clocks.marks import CudaTimestamp
from otel_torch._common import names
from otel_torch._common.spans import Value
from otel_torch._common.user_code import calling_line
from otel_torch._hooks.collectives.operations import Operation
from otel_torch._recording.live_span import LiveSpan
from otel_torch._recording.loop import this_thread
from otel_torch._recording.tracer import Tracer

# Runs just after a call that did not raise, with what it returned.
Returned = Callable[[Any], None]


class Call:
    """A traced call. It holds neither the group nor a tensor, so it may outlive both."""

    __slots__ = (
        "after",
        "end_mark",
        "is_async",
        "is_unobserved",
        "line",
        "operation",
        "peer",
        "span",
        "tracer",
    )

    def __init__(
        self, tracer: Tracer, span: LiveSpan, operation: Operation, peer: int | None, is_async: bool
    ) -> None:
        self.tracer = tracer
        self.span = span
        self.operation = operation
        self.peer = peer  # its rank in the group
        self.is_async = is_async
        self.end_mark: CudaTimestamp | None = None
        self.is_unobserved = False
        # On a GPU the host is far away by the time that the call is found to hang.
        self.line, self.after = calling_line(), this_thread.loop.last

    def attributes(self) -> dict[str, Value]:
        return {**self.span.template.attributes, **(self.span.attributes or {})}

    def is_unfinished(self) -> bool:
        end = self.end_mark
        return not self.span.end_ns if end is None else end.time is None and not end.stream.device.failure

    def annotate(self, key: str, value: Value) -> None:
        self.span.annotate(key, value)

    def end(self, error: BaseException | None = None, at: int | None = None) -> None:
        """End on the host's clock."""
        if error is not None:
            self.span.fail(error)
        self.span.finish_at(at or monotonic_ns())

    def end_on_device(self, start: CudaTimestamp, end: CudaTimestamp, returned_at: int) -> None:
        if not self.span.end_ns:
            self.span.start_mark, self.end_mark = start, end
            self.span.finish_at(returned_at, end)

    def refuse(self, error: BaseException) -> None:
        """The call itself raised, so the next one may take its number."""
        if self.span.attributes and not self.span.end_ns:
            self.span.attributes.pop(names.COLLECTIVE_SEQUENCE, None)
        self.end(error)

    def end_at_launch(self, at: int | None = None) -> None:
        self.annotate(names.TIMING, names.Timing.LAUNCH_ONLY)
        self.end(at=at)


class Follower:
    """Ends the spans of one backend's calls. This one serves where completion cannot be seen safely."""

    def follow(self, call: Call, group: ProcessGroup) -> Returned:
        """Runs just before the call."""
        return lambda _: call.end_at_launch()


class UnsupportedFollower(Follower):
    """For calls on an accelerator that we cannot time."""

    def follow(self, call: Call, group: ProcessGroup) -> Returned:
        call.annotate(names.CLOCK_FALLBACK, names.Fallback.UNSUPPORTED)
        return super().follow(call, group)
