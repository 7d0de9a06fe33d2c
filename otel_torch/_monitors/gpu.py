"""What NVML says of one GPU. It needs no CUDA context, and what it cannot tell is left out without a word."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from otel_torch._common import names
from otel_torch._common.spans import Value

# The bits of `nvmlClocksEventReasons` that slow a busy GPU.
_THROTTLE_REASONS = {
    0x02: "clock_setting",
    0x04: "power_cap",
    0x08: "hardware_slowdown",
    0x10: "sync_boost",
    0x20: "thermal",
    0x40: "hardware_thermal",
    0x80: "power_brake",
}


class Gpu:
    def __init__(self, nvml: Any, handle: object) -> None:
        def errors(kind: int) -> Callable[[], Value]:
            return lambda: int(nvml.nvmlDeviceGetTotalEccErrors(handle, kind, nvml.NVML_VOLATILE_ECC))

        def reasons() -> Value:
            bits = nvml.nvmlDeviceGetCurrentClocksThrottleReasons(handle)
            return ",".join(name for bit, name in _THROTTLE_REASONS.items() if bits & bit)

        self._nvml = nvml
        self._questions: dict[str, Callable[[], Value]] = {
            names.GPU_CLOCK_MHZ: lambda: nvml.nvmlDeviceGetClockInfo(handle, nvml.NVML_CLOCK_SM),
            names.GPU_MAX_CLOCK_MHZ: lambda: nvml.nvmlDeviceGetMaxClockInfo(handle, nvml.NVML_CLOCK_SM),
            names.GPU_THROTTLE_REASONS: reasons,
            names.GPU_TEMPERATURE_C: lambda: nvml.nvmlDeviceGetTemperature(handle, nvml.NVML_TEMPERATURE_GPU),
            names.GPU_POWER_W: lambda: nvml.nvmlDeviceGetPowerUsage(handle) // 1000,
            names.GPU_CORRECTED_ERRORS: errors(nvml.NVML_MEMORY_ERROR_TYPE_CORRECTED),
            names.GPU_UNCORRECTED_ERRORS: errors(nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED),
            names.GPU_PCIE_REPLAYS: lambda: nvml.nvmlDeviceGetPcieReplayCounter(handle),
        }

    def read(self) -> dict[str, Value]:
        found = {}
        for name, ask in self._questions.items():
            try:
                found[name] = ask()
            except (self._nvml.NVMLError, AttributeError):  # the GPU, driver or binding lacks it
                continue
        return found


def find_gpu(uuid: str) -> Gpu | None:
    """By UUID, because NVML numbers devices in its own order and ignores `CUDA_VISIBLE_DEVICES`."""
    try:
        import pynvml
    except ImportError:
        return None
    with contextlib.suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        with contextlib.suppress(pynvml.NVMLError):
            return Gpu(pynvml, pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}"))
        part = pynvml.nvmlDeviceGetHandleByUUID(f"MIG-{uuid}")
        return Gpu(pynvml, pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(part))
    return None
