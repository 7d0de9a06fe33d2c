"""What a loop has done since the last moment at which a step or a pass could have begun."""

from __future__ import annotations

from opentelemetry.trace import Span

from otel_torch._tracing.context import SPAN_KEY, get_context, value_in
from otel_torch._tracing.records import Instant, Parent, Trace
from otel_torch._tracing.stretch import Stretch, beneath, parent_from


class Pending:
    def __init__(self, at: Instant) -> None:
        self.at = at
        self.displaced: Span | None = beneath(value_in(get_context(), SPAN_KEY))
        self.stretches: list[Stretch] = []
        self.fetches = 0
        # A module ran without gradients, in eval() mode.
        self.evaluated = False
        # Any module ran.
        self.called = False
        # A module in training mode ran with gradients, or a backward ran.
        self.trains = False
        self.backwards = 0
        self.failed = False
        # A fetch came between a forward and its backward, so it was for the step after.
        self.fetched_ahead = False
        # It evaluated before it trained, with no fetch of its own.
        self.rolled_out = False
        self.batch_shape: tuple[int, ...] = ()

    @property
    def only_evaluated(self) -> bool:
        return self.evaluated and not self.trains

    def caller(self) -> Parent:
        """The span that was open when it began."""
        return None if self.displaced is None else parent_from(self.displaced)

    def add(self, stretch: Stretch) -> None:
        # A process that only serves never decides; its stretches are pinned as they age.
        settled = 0
        while settled < len(self.stretches) and self.stretches[settled].settled:
            settled += 1
        if settled:
            del self.stretches[:settled]
        stretch.pending = self
        self.stretches.append(stretch)

    def settle(self, trace: Trace | None) -> None:
        for stretch in self.stretches:
            Stretch.settle(stretch, trace)
            stretch.pending = None
