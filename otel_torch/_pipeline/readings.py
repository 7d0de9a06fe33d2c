"""Chooses the readings of memory and hardware that go on a step. The pipeline thread runs it.

A figure is sent when it has changed, and all are sent again now and then, for a reader that lacks the earlier
steps. So a steady job pays almost no bytes for them.
"""

from __future__ import annotations

from collections import deque

from otel_torch._common import names
from otel_torch._common.spans import Attributes, Value

_REPEAT_NS = 60_000_000_000
# The least change that is sent: a share of the figure, or else an amount. Any change in the others is.
_LEAST_SHARES = {
    names.HOST_BYTES: 0.01,
    names.HOST_FREE_BYTES: 0.05,
    names.DEVICE_ALLOCATED_BYTES: 0.01,
    names.CPU_BUSY_SHARE: 0.2,
    names.GPU_CLOCK_MHZ: 0.03,
    names.GPU_POWER_W: 0.25,
}
_LEAST_AMOUNTS = {names.CPU_WAIT_SHARE: 0.05, names.CPU_THROTTLED_SHARE: 0.05, names.GPU_TEMPERATURE_C: 3}


class StepReadings:
    def __init__(self, incoming: deque[tuple[int, Attributes]]) -> None:
        self._incoming = incoming
        self._sent: dict[str, Value] = {}
        self._repeat_at = 0

    def changes_until(self, end: int) -> dict[str, Value]:
        """For an exported step that ends at this time."""
        latest: Attributes = {}
        while self._incoming and self._incoming[0][0] <= end:
            latest = self._incoming.popleft()[1]
        if not latest:
            return {}
        if end >= self._repeat_at:
            self._sent, self._repeat_at = {}, end + _REPEAT_NS
        changes = {
            name: value for name, value in latest.items() if _differs(name, value, self._sent.get(name))
        }
        self._sent |= changes
        return changes


def _differs(name: str, value: Value, sent: Value | None) -> bool:
    if isinstance(value, (int, float)) and isinstance(sent, (int, float)):
        return abs(value - sent) > _LEAST_AMOUNTS.get(name, _LEAST_SHARES.get(name, 0) * sent)
    return value != sent
