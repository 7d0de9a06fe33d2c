"""Reads memory, CPU and GPU figures a few times a second, and starts the stack sampler, once training begins.

Files and NVML are read on a thread of our own, since either can block. torch's allocator is read on the
training thread, at an update: a blocked CUDA call can hold its lock, and torch waits for that with the GIL.
"""

from __future__ import annotations

import functools
import os
import sys
import threading
from time import monotonic_ns
from typing import Any

from otel_torch._common import names
from otel_torch._common.faults import report_fault
from otel_torch._common.interrupts import reraise_interrupt
from otel_torch._common.spans import Value
from otel_torch._monitors.background import Repeater
from otel_torch._monitors.gpu import Gpu, find_gpu
from otel_torch._monitors.host import Host
from otel_torch._monitors.sampler import StackSampler, capture_training
from otel_torch._recording.tracer import Tracer

# A leak can kill a job within seconds of its start. Later, fewer readings tell as much.
_FIRST_TICK_S, _TICK_S, _FIRST_TICKS = 0.25, 1.0, 40


class ProcessMonitor:
    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._host: Host | None = None
        self._ticks = 0
        # The training thread writes these.
        self._thread_id = 0
        self._from_torch: dict[str, Value | None] = {}
        self._uuid = ""
        self._gpus: dict[str, Gpu | None] = {}
        self._counts: dict[str, tuple[int, int]] = {}

        hz, capture = tracer.settings.stack_hz, functools.partial(capture_training, tracer)
        self._parts: list[Repeater | StackSampler] = [StackSampler(hz, capture, tracer.samples)] if hz else []
        self._parts.append(Repeater("otel-torch-readings", "reading memory and hardware", self._tick))
        tracer.at_next_update = self._at_update

    def stop(self, timeout: float) -> None:
        for part in self._parts:
            part.stop(timeout / len(self._parts))
        self._tracer.at_next_update = None

    def _at_update(self) -> None:
        self._tracer.at_next_update = None
        try:
            self._thread_id = threading.get_native_id()
            if torch := sys.modules.get("torch"):
                self._from_torch = {
                    names.CPU_THREADS: torch.get_num_threads(),
                    names.LOADER_WORKERS: self._tracer.num_workers,
                    **self._read_device(torch),
                }
        except Exception:
            report_fault("reading device memory")
        for part in self._parts:
            part.begin()

    def _read_device(self, torch: Any) -> dict[str, Value]:
        if not torch.cuda.is_initialized():
            return {}
        device = torch._C._cuda_getDevice()
        try:
            stats = torch._C._cuda_memoryStats(device)
        except RuntimeError:  # an allocator that keeps no statistics
            reraise_interrupt()
            return {}
        if not (reserved := stats["reserved_bytes"]["all"]["current"]):
            return {}
        properties = torch.cuda.get_device_properties(device)
        self._uuid = "" if torch.version.hip else str(properties.uuid)
        found: dict[str, Value] = {
            names.DEVICE_ALLOCATED_BYTES: stats["allocated_bytes"]["all"]["current"],
            names.DEVICE_RESERVED_BYTES: reserved,
            names.DEVICE_LIMIT_BYTES: properties.total_memory,
        }
        if os.environ.get("CUDA_LAUNCH_BLOCKING") == "1":
            found[names.LAUNCH_BLOCKING] = True
        return found

    def _tick(self) -> float:
        tracer, host = self._tracer, self._host or Host()
        self._host, now, own = host, monotonic_ns(), host.memory_of()
        ran, waited = host.cpu_ns(self._thread_id)
        figures: dict[str, Value | None] = {
            names.HOST_BYTES: own and own + host.workers_memory(tracer.loader_workers),
            names.HOST_LIMIT_BYTES: host.memory_limit,
            names.HOST_FREE_BYTES: host.free_memory(),
            names.CPU_CORES: host.cores(),
            names.CPU_BUSY_SHARE: self._share("busy", ran, now),
            names.CPU_WAIT_SHARE: self._share("wait", waited, now),
            names.CPU_THROTTLED_SHARE: self._share("throttled", *host.throttled_periods()),
            **self._from_torch,
        }
        known = {name: value for name, value in figures.items() if value is not None}
        tracer.latest_readings = {**known, **self._read_gpu()}
        tracer.readings.append((now, tracer.latest_readings))
        tracer.at_next_update = self._at_update
        self._ticks += 1
        return _FIRST_TICK_S if self._ticks < _FIRST_TICKS else _TICK_S

    def _read_gpu(self) -> dict[str, Value]:
        if uuid := self._uuid:
            if uuid not in self._gpus:
                self._gpus[uuid] = find_gpu(uuid)
            if gpu := self._gpus[uuid]:
                return {names.GPU_UUID: f"GPU-{uuid}", **gpu.read()}
        return {}

    def _share(self, name: str, part: int | None, whole: int | None) -> float | None:
        """From a part and a whole that both count up, the share since the last reading."""
        if part is None or whole is None:
            return None
        before, self._counts[name] = self._counts.get(name), (part, whole)
        if before is None:
            return None
        return round(min(max((part - before[0]) / max(whole - before[1], 1), 0.0), 1.0), 3)
