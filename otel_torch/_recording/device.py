"""The process's device clock, and the ways to say which device should time a span."""

from __future__ import annotations

import re
from typing import TypeAlias

from otel_torch._clocks.device import DeviceClock
from otel_torch._common.caching import cached
from otel_torch._common.faults import warn_once

device_clock = DeviceClock()

# A CUDA device's index, or one of the four below.
Device: TypeAlias = int
AUTOMATIC, HOST, CURRENT_CUDA, UNSUPPORTED = -1, -2, -3, -4

_CUDA = re.compile(r"cuda(?::(\d+))?")


@cached
def parse_device(device: object) -> Device:
    """Takes text, an index or a `torch.device`."""
    if device is None:
        return AUTOMATIC
    if isinstance(device, int):
        return HOST if device < 0 else device
    if match := _CUDA.fullmatch(str(device)):
        return int(match[1]) if match[1] else CURRENT_CUDA
    if str(device).partition(":")[0] == "cpu":
        return HOST
    warn_once("device accepts 'cpu', 'cuda' or 'cuda:N'; spans for %r have the host's times", str(device))
    return UNSUPPORTED
