"""The counts of `stats()`, as metrics. A reader's thread runs the callbacks; any thread may run the rest.

The SDK cannot remove a callback, and ignores a second one under the same name. So each meter has one
`SpanCounts`, which outlives `configure` and keeps the counters from ever going down.
"""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

from otel_torch._common import names
from otel_torch._common.faults import report_fault
from otel_torch._export.counters import DELIVERED, SPOOLED, WAITING
from otel_torch._export.metrics.exemplars import private_draws

if TYPE_CHECKING:
    from opentelemetry.metrics import Meter, Observation

DESTINATION, REASON, STATE = "otel_torch.destination", "otel_torch.reason", "otel_torch.state"
_RECORDED, _DELIVERED = "otel_torch.spans.recorded", "otel_torch.spans.delivered"
_DROPPED, _QUEUED = "otel_torch.spans.dropped", "otel_torch.spans.queued"

Stats = Callable[[], dict[str, Any]]
# By instrument and attributes.
Points = Counter[tuple[str, tuple[tuple[str, str], ...]]]


class SpanCounts:
    def __init__(self, meter: Meter) -> None:
        self._rank: int | None = None
        # The final counts under earlier settings, and the current ones. A tuple, so that both change at once.
        self._sources: tuple[Points, Stats | None] = Counter(), None
        for create, name, description in (
            (meter.create_observable_counter, _RECORDED, "Spans handed to the destinations"),
            (meter.create_observable_counter, _DELIVERED, "Spans that a destination has taken"),
            (meter.create_observable_counter, _DROPPED, "Spans that will never reach a destination"),
            (meter.create_observable_up_down_counter, _QUEUED, "Spans waiting in memory or in the spool"),
        ):
            create(name, [partial(self._observe, name)], "{span}", description)

    def attach(self, stats: Stats, rank: int) -> None:
        """Report these counts from now on, added to the earlier ones."""
        self._sources, self._rank = (self._sources[0], stats), rank

    def detach(self, stats: Stats) -> None:
        """Keep the last of these counts, and stop asking for them."""
        if self._sources[1] is stats:
            self._sources = self._points(), None

    def _points(self) -> Points:
        earlier, stats = self._sources
        points = earlier.copy()
        if stats is not None:
            counts = stats()
            points[_RECORDED, ()] += counts["recorded"]
            for name, by_state in counts["destinations"].items():
                destination = DESTINATION, name
                points[_DELIVERED, (destination,)] += by_state[DELIVERED]
                for state in (WAITING, SPOOLED):
                    points[_QUEUED, (destination, (STATE, state))] += by_state[state]
                for reason, count in by_state["reasons"].items():
                    points[_DROPPED, (destination, (REASON, reason))] += count
        return points

    def _observe(self, instrument: str, _options: object) -> Iterator[Observation]:
        from opentelemetry.metrics import Observation

        if self._rank is None:
            return
        try:
            points = self._points()
        except Exception:
            report_fault("counting spans for metrics")
            return
        # The SDK takes in each observation before it asks for the next.
        with private_draws:
            for (name, attributes), count in points.items():
                if name == instrument:
                    yield Observation(count, {names.RANK: self._rank, **dict(attributes)})


_by_meter: weakref.WeakKeyDictionary[Meter, SpanCounts] = weakref.WeakKeyDictionary()


def counts_for(meter: Meter) -> SpanCounts:
    if meter not in _by_meter:
        _by_meter[meter] = SpanCounts(meter)
    return _by_meter[meter]
