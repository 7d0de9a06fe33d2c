"""Each GPU's peak rate, for MFU: dense BF16 or FP16 on the tensor cores, as in NVIDIA's data sheets."""

from __future__ import annotations

import re

from otel_torch._common.caching import cached

# Words that the device's name must all have, and TFLOP/s. The first match counts.
_PEAKS = (
    ("MIG", None),  # only a slice of the card
    ("GB200", 2500),
    ("B200", 2250),
    ("GH200", 989),
    ("H200 NVL", 835),
    ("H200", 989),
    ("H100 NVL", 835),
    ("H100 PCIE", 756),
    ("H100", 989),
    ("H800 PCIE", 756),
    ("H800", 989),
    ("A100", 312),
    ("A800", 312),
    ("L40S", 362),
    ("V100 SXM2", 125),
    ("V100 PCIE", 112),
)


@cached
def peak_flops(device_name: str) -> float | None:
    """None for a card that is not listed."""
    words = set(re.findall(r"[A-Z0-9]+", device_name.upper()))
    peak = next((peak for needed, peak in _PEAKS if words.issuperset(needed.split())), None)
    return peak and peak * 1e12
