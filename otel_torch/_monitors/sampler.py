"""Samples one thread's stack, from a thread of our own.

A sampler needs the GIL. A thread that runs Python keeps it for 5 ms, or until a call such as a torch operator
lets go of it sooner. Samples would so pile up on that call's line, and not on the Python before it. We
measure how long we waited for the GIL, and mark the samples that this has moved.
"""

from __future__ import annotations

import ctypes
import os
import random
import sys
import threading
from collections import deque
from collections.abc import Callable
from time import monotonic_ns
from typing import TypeAlias

from otel_torch._common.stack_tree import JUST_BEFORE, OTHER_THREADS, Sample
from otel_torch._monitors import frames
from otel_torch._monitors.background import Repeater
from otel_torch._monitors.frames import Place, StackSummariser
from otel_torch._monitors.rivals import RivalThreads
from otel_torch._recording.tracer import Tracer

# A thread, and its stack.
Captured: TypeAlias = tuple[int, list[Place]]

# Waking up takes less than this, once the time without a CPU has been taken off.
_PROMPT_NS = 400_000


class StackSampler:
    def __init__(self, hz: float, capture: Callable[[], Captured | None], samples: deque[Sample]) -> None:
        self._period = 1 / hz
        self._capture, self._samples = capture, samples
        self._summariser = StackSummariser()
        # The application's random stream must not move.
        self._random = random.Random()
        self._due = 0
        self._cpu_waits, self._rivals = _OwnCpuWaits(), RivalThreads()
        self._thread = Repeater("otel-torch-sampler", "sampling stacks", self._sample)

    def begin(self) -> None:
        self._thread.begin()

    def stop(self, timeout: float) -> None:
        self._thread.stop(timeout)
        self._cpu_waits.close()

    def _sample(self) -> float:
        now, captured = monotonic_ns(), self._capture()
        waited = max(0, now - self._due - self._cpu_waits.take())
        if captured and self._due:
            self._keep(now, waited, *captured)
        # At even intervals, samples could fall on the same line of every step.
        pause = self._period * self._random.uniform(0.5, 1.5)
        self._due = monotonic_ns() + int(pause * 1e9)
        return pause

    def _keep(self, now: int, waited: int, thread: int, places: list[Place]) -> None:
        is_prompt, took_the_gil = waited < _PROMPT_NS, waited >= sys.getswitchinterval() * 0.95e9
        uses_device = getattr(sys.modules.get("torch.cuda"), "_initialized", False)
        stack = self._summariser.summarise(places, is_prompt, uses_device)
        if stack and stack[-1].file and not (is_prompt or took_the_gil):
            stack += (JUST_BEFORE,)
        # One long call that holds the GIL gives one sample, so that sample counts for the wait too.
        ms = self._period * 1e3 + waited / 1e6
        self._samples.append(Sample(now, ms, stack))
        if not took_the_gil:
            self._rivals.forget()
        elif (rival := self._rivals.busiest(thread)) is not None:
            stack = self._summariser.summarise(frames.capture(rival), False, False)
            self._samples.append(Sample(now, ms, stack, OTHER_THREADS, is_settled=True))


def capture_training(tracer: Tracer) -> Captured | None:
    """On a device, backward's Python code runs on one of autograd's threads."""
    loop = tracer.latest_loop
    if loop is None or loop.is_over or not (places := frames.capture(loop.thread_id)):
        return None
    if (backward := tracer.running_backward()) is not None and backward.start_mark is not None:
        python_threads = threading._active  # type: ignore[attr-defined]
        for thread in frames.threads_with_frames():
            if isinstance(python_threads.get(thread), (type(None), threading._DummyThread)):
                return thread, frames.capture(thread) + places
    return loop.thread_id, places


class _OwnCpuWaits:
    """How long the calling thread was ready to run and had no CPU. Always 0 where Linux does not tell."""

    def __init__(self) -> None:
        self._file: int | None = None
        self._total = 0
        self._buffer = ctypes.create_string_buffer(128)
        # It keeps the GIL. Taking that back would interrupt the training thread a second time.
        self._read = ctypes.PyDLL(None).pread
        self._read.argtypes = ctypes.c_int, ctypes.c_char_p, ctypes.c_size_t, ctypes.c_long

    def take(self) -> int:
        """Nanoseconds since the last call."""
        if self._file is None:
            try:
                self._file = os.open("/proc/thread-self/schedstat", os.O_RDONLY)
            except OSError:
                self._file = -1
        if self._read(self._file, self._buffer, len(self._buffer) - 1, 0) <= 0:
            return 0
        before, self._total = self._total, int(self._buffer.value.split()[1])
        return self._total - before

    def close(self) -> None:
        file, self._file = self._file, -1
        if file is not None and file >= 0:
            os.close(file)
