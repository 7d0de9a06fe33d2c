"""Adds up the steps that sampling passed over, so that a report does not take the exported ones for typical.

With `sample_every=100`, those are just the steps in which many loops log or save.
"""

from __future__ import annotations

import statistics
from collections import Counter
from collections.abc import Iterable, Mapping

from otel_torch._common import names
from otel_torch._common.names import Kind
from otel_torch._common.spans import FinishedSpan, SpanTemplate, Value

UNSAMPLED = SpanTemplate("unsampled", Kind.UNSAMPLED)
# The longest are sent. The rest read as time in no span.
_MAX_NAMES = 32
# Names that hold a counter or an id must not grow the sums for ever.
_MAX_COUNTED_NAMES = 512
# Past this many durations, the median is of every second one, then of every fourth, and so on.
_MAX_DURATIONS = 4096


def add_child_times(sums: dict[str, int], spans: Iterable[FinishedSpan], parent_id: int) -> dict[str, int]:
    for span in spans:
        if span.parent_id == parent_id:
            template = span.template
            name = f"{template.kind}/{template.attributes.get(names.PAUSE_CAUSE, template.name)}"
            if name in sums or len(sums) < _MAX_COUNTED_NAMES:
                sums[name] = sums.get(name, 0) + span.end - span.start
    return sums


class UnsampledSteps:
    """The steps since the last exported one."""

    def __init__(self) -> None:
        self.start = self.end = self._count = self._total_ns = 0
        self._durations: list[int] = []
        self._stride = 1
        self._child_ns: Counter[str] = Counter()

    def add(self, rank_span: FinishedSpan, child_ns: Mapping[str, int]) -> None:
        duration = rank_span.end - rank_span.start
        if not self._count % self._stride:
            self._durations.append(duration)
            if len(self._durations) == _MAX_DURATIONS:
                self._durations, self._stride = self._durations[::2], 2 * self._stride
        self.start, self.end = self.start if self._count else rank_span.start, rank_span.end
        self._count += 1
        self._total_ns += duration
        self._child_ns.update(child_ns)
        if len(self._child_ns) > _MAX_COUNTED_NAMES:
            self._child_ns = Counter(dict(self._child_ns.most_common(_MAX_NAMES)))

    def attributes(self) -> dict[str, Value]:
        """Empty if there were no such steps."""
        if not self._count:
            return {}
        longest = dict(self._child_ns.most_common(_MAX_NAMES))
        return {
            names.UNSAMPLED_STEPS: self._count,
            names.UNSAMPLED_TOTAL_NS: self._total_ns,
            names.UNSAMPLED_MEDIAN_NS: statistics.median_low(self._durations),
            names.UNSAMPLED_SPAN_NAMES: tuple(longest),
            names.UNSAMPLED_SPAN_NS: tuple(longest.values()),
        }
