"""What a loop has done since the last moment at which a step or a pass could have begun."""

from __future__ import annotations

from collections import deque

from opentelemetry.trace import Span

from otel_torch._finished import Value
from otel_torch._tracing.context import SPAN_KEY, get_context
from otel_torch._tracing.records import Instant, Parent, Trace
from otel_torch._tracing.stretch import Stretch, beneath, parent_from


class Pending:
    fetches = 0
    # A module ran without gradients, in eval() mode.
    evaluated = False
    # Any module ran.
    called = False
    # A module in training mode ran with gradients, or a backward ran.
    trains = False
    backwards = 0
    failed = False
    # A fetch came between a forward and its backward, so it was for the step after.
    fetched_ahead = False
    # It evaluated before it trained, with no fetch of its own.
    rolled_out = False
    # For the rank span of the step that this becomes.
    attributes: dict[str, Value] | None = None

    def __init__(self, at: Instant) -> None:
        self.at = at
        self.displaced: Span | None = beneath(get_context().get(SPAN_KEY))
        self.stretches: deque[Stretch] = deque()

    @property
    def only_evaluated(self) -> bool:
        return self.evaluated and not self.trains

    def caller(self) -> Parent:
        """The span that was open when it began."""
        return None if self.displaced is None else parent_from(self.displaced)

    def add(self, stretch: Stretch) -> None:
        # A process that only serves never decides; its stretches are pinned as they age.
        while self.stretches and self.stretches[0].settled and self.stretches[0].trace is None:
            self.stretches.popleft().pending = None
        stretch.pending = self
        self.stretches.append(stretch)

    def settle(self, trace: Trace | None) -> None:
        for stretch in self.stretches:
            stretch.settle(trace)
            stretch.pending = None
