"""The pipeline's state for one trace."""

from __future__ import annotations

from collections.abc import Sequence

from otel_torch._finished import SpanData
from otel_torch._tracing.records import Record


class Assembly:
    def __init__(self) -> None:
        self.ready: list[Record] = []
        self.unresolved: list[Record] = []
        # When the oldest record now waiting finished; 0 if nothing waits.
        self.since = 0
        # Its topmost span has finished.
        self.closed = False
        self.top_released = False
        self.shed = False
        # When its last span so far ended, if that may be needed.
        self.last_end = 0
        self.wall_offset: int | None = None
        # Spans of a trace that sampling passed over, in case it turns out slow or fails.
        self.held: Sequence[SpanData] = ()

        # By parent's id, then by name: how many calls were seen, and the span that the rest fold into.
        self.calls: dict[int, dict[str, int]] | None = None
        self.folds: dict[tuple[int, str], Record] | None = None
        # What has been sent, in spans of ordinary size.
        self.weight = 0.0
        self.left_out_spans = 0
        self.left_out_ns = 0

    def size(self) -> int:
        return len(self.ready) + len(self.unresolved) + len(self.held) + len(self.folds or ())
