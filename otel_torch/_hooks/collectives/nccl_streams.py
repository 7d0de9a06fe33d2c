"""Finds the stream on which NCCL runs a group's asynchronous calls. torch has no accessor for it.

It is one of torch's pool, and the only one of those that a call turns from idle to busy. Asking a stream
whether it is idle adds no work to it. But it breaks a graph that the stream is capturing, and any stream
can join a capture at any moment. So nothing is asked while a capture is under way.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterable
from ctypes import c_void_p
from typing import Any

import torch

from otel_torch._clocks import cudart
from otel_torch._common import compiling
from otel_torch._hooks.patches import Patches

# torch hands out this many streams of each priority, in turn.
_POOL_SIZE = 32
# A call may be over before we look, or queue behind another. After so many tries we look only now and then.
_EAGER_TRIES = 32
_THEN_EVERY = 128

# Keeps a capture from beginning between our check for captures and our queries.
_capture_start = threading.RLock()


def install(patches: Patches) -> None:
    def wrap(capture_begin: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if compiling.is_dynamo_compiling():
                return capture_begin(*args, **kwargs)
            with _capture_start:
                return capture_begin(*args, **kwargs)

        return wrapper

    patches.wrap(torch.cuda.CUDAGraph, "capture_begin", wrap)


class StreamSearch:
    """Only the thread that makes the group's calls runs it."""

    def __init__(self, device: int) -> None:
        self.stream: torch.cuda.Stream | None = None
        self._device = device
        self._confirmed = False
        self._calls = 0
        self._idle: list[torch.cuda.Stream] = []

    def before_call(self) -> None:
        self._calls += 1
        self._idle = []
        if not self._confirmed and (self._calls <= _EAGER_TRIES or not self._calls % _THEN_EVERY):
            self._idle = self._select(_pool(self._device), idle=True)

    def after_call(self) -> None:
        woken = self._select(self._idle, idle=False) if self._idle else []
        if len(woken) == 1:
            # Another thread may have woken it, so the search goes on until it is seen twice.
            self._confirmed = self.stream is woken[0]
            self.stream = woken[0]

    def _select(self, streams: Iterable[torch.cuda.Stream], idle: bool) -> list[torch.cuda.Stream]:
        """Those of the streams that are idle, or busy. None of them during a capture."""
        with _capture_start, torch.cuda.device(self._device), cudart.relaxed_capture_mode():
            if any(cudart.is_capturing(c_void_p(stream.cuda_stream)) for stream in _pool(self._device)):
                return []
            return [stream for stream in streams if cudart.is_idle(c_void_p(stream.cuda_stream)) is idle]


@functools.cache
def _pool(device: int) -> list[torch.cuda.Stream]:
    """A whole turn of each of NCCL's two priorities, so that torch's next stream stays the same."""
    priorities = set(torch.cuda.Stream.priority_range())  # type: ignore[call-arg]
    return [torch.cuda.Stream(device, priority) for priority in priorities for _ in range(_POOL_SIZE)]
