"""Finds the stream on which NCCL runs a group's asynchronous calls. torch has no accessor for it.

It is one of torch's pool, and the only one of those that a call turns from idle to busy. Asking a stream
whether it is idle waits for nothing and adds no work to it.
"""

from __future__ import annotations

import functools

import torch

from otel_torch._clocks import cudart

# torch hands out this many streams of each priority, in turn.
_POOL_SIZE = 32
# A call may be over before we look, or queue behind another. After so many tries we look only now and then.
_EAGER_TRIES = 32
_THEN_EVERY = 128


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
            with cudart.reading(self._device):
                self._idle = [stream for stream in _pool(self._device) if stream.query()]

    def after_call(self) -> None:
        if self._idle:
            with cudart.reading(self._device):
                woken = [stream for stream in self._idle if not stream.query()]
            if len(woken) == 1:
                # Another thread may have woken it, so the search goes on until it is seen twice.
                self._confirmed = self.stream is woken[0]
                self.stream = woken[0]


@functools.cache
def _pool(device: int) -> list[torch.cuda.Stream]:
    """A whole turn of each of NCCL's two priorities, which leaves the next one to be handed out as it was."""
    priorities = set(torch.cuda.Stream.priority_range())  # type: ignore[call-arg]
    return [torch.cuda.Stream(device, priority) for priority in priorities for _ in range(_POOL_SIZE)]
