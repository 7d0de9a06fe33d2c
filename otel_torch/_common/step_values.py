"""The numbers that belong to one step, some of which a device may have yet to deliver."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Final, TypeAlias

from otel_torch._common import names
from otel_torch._common.spans import Value

# A number, or a function that gives it once the device has got there, and None until then.
Reading: TypeAlias = "float | Callable[[], float | None]"

# Losses that nobody recorded by hand. The first of these that a step has stands in for that.
TRAINER_LOSS: Final = "trainer loss"
BACKWARD_LOSS: Final = "backward loss"
_ADDED_UP = (names.SAMPLES, names.TOKENS, names.FLOPS, TRAINER_LOSS, BACKWARD_LOSS)
# Leaves room for the rank span's other attributes within OpenTelemetry's usual limit of 128.
MAX_NAMES = 64
_MAX_PARTS = 256


class StepValues:
    def __init__(self) -> None:
        self._parts: dict[str, list[Reading]] = {}

    def update(self, readings: Mapping[str, Reading]) -> None:
        for name, reading in readings.items():
            if name in _ADDED_UP:
                parts = self._parts.setdefault(name, [])
                parts.append(reading)
                if len(parts) >= _MAX_PARTS and (total := _total(parts)) is not None:
                    parts[:] = [total]
            elif len(self._parts) < MAX_NAMES or name in self._parts:
                self._parts[name] = [reading]

    @property
    def is_complete(self) -> bool:
        return None not in map(_total, list(self._parts.values()))

    def attributes(self) -> dict[str, Value]:
        """A value that the device has not delivered whole is left out."""
        found: dict[str, Value] = {}
        for name, parts in list(self._parts.items()):
            if (total := _total(parts)) is not None:
                found[name] = total if -(2**63) <= total < 2**63 else float(total)
        for source in (TRAINER_LOSS, BACKWARD_LOSS):
            if source in found:
                found.setdefault(names.LOSS, found.pop(source))
        return found


def _total(parts: list[Reading]) -> float | None:
    total: float = 0
    for part in parts:
        if (number := part() if callable(part) else part) is None:
            return None
        total += number
    return total
