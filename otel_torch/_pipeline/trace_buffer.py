"""What the pipeline keeps for one trace until all of it has been handed on."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from otel_torch._clocks.marks import CudaTimestamp
from otel_torch._common.spans import FinishedSpan, Stream, Value
from otel_torch._pipeline.step_batches import StepBatches
from otel_torch._recording.live_span import LiveSpan


@dataclass(slots=True)
class DeviceTimes:
    """What the device clock fills in for a span. The span's own times and marks stay as they were."""

    start: int
    end: int
    start_mark: CudaTimestamp | None
    end_mark: CudaTimestamp | None
    attributes: dict[str, Value] | None
    stream: Stream | None = None
    host_start: int = 0
    host_end: int = 0


class TraceBuffer:
    """Most traces come and go in one piece, so the other fields have their defaults on the class."""

    # Spans that wait for the device to pass their marks.
    unresolved: Sequence[LiveSpan] = ()
    # When the oldest span now waiting finished; 0 if nothing waits.
    since = 0
    # Its local root has finished, and has been handed on.
    closed = root_released = False
    # When its last span so far ended.
    last_end = 0
    wall_offset: int | None = None
    # Only a step has them.
    batches: StepBatches | None = None

    # For a trace that sampling passed over: its spans, in case it turns out slow or fails, and the time in
    # the rank span's children.
    held: Sequence[FinishedSpan] = ()
    child_ns: dict[str, int] | None = None

    # By parent's id, then by name: how many calls were seen, and the span that the rest fold into.
    calls: dict[int, dict[str, int]] | None = None
    folds: dict[tuple[int, str], FinishedSpan] | None = None
    # What has been sent, in spans of ordinary size.
    weight = 0.0
    left_out_spans = left_out_ns = 0

    def __init__(self) -> None:
        self.ready: list[LiveSpan] = []

    def size(self) -> int:
        return len(self.ready) + len(self.unresolved) + len(self.held) + len(self.folds or ())
