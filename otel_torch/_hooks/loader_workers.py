"""Samples the stacks of a `DataLoader`'s workers, and notes their process ids, for their memory.

A worker starts no tracing. Its samples travel to the training process on the index of its next batch.
"""

from __future__ import annotations

import threading
from collections import deque
from itertools import takewhile
from time import monotonic_ns
from typing import Any

from torch.utils.data import dataloader
from torch.utils.data._utils import worker

from otel_torch._common.compiling import never_compile
from otel_torch._common.faults import report_fault
from otel_torch._common.stack_tree import LOADER_WORKERS, NO_SPAN, Sample
from otel_torch._config.settings import HookSettings
from otel_torch._hooks.calls import Function, guarded
from otel_torch._hooks.patches import Patches
from otel_torch._monitors import frames
from otel_torch._monitors.sampler import Captured, StackSampler
from otel_torch._monitors.worker_stacks import WorkerStack
from otel_torch._recording.loop import this_thread
from otel_torch._recording.tracer import active_for_hooks, process

_RESULT_QUEUE = 3  # among the arguments of torch's `_worker_loop`
_MAX_SAMPLES = 2000


def install(patches: Patches, settings: HookSettings) -> None:
    original = worker._worker_loop
    if original.__code__.co_varnames[_RESULT_QUEUE] != "data_queue":
        raise TypeError("_worker_loop has other arguments")
    worker_loop = _WorkerLoop(original)

    def wrap_starting(start: Function) -> Function:
        def wrapper(iterator: Any, /, loader: Any) -> None:
            worker_loop.hz = guarded(_rate_for_each_worker, loader) if patches.active else 0
            start(iterator, loader)
            guarded(_note_workers, iterator)

        return wrapper

    def wrap_receiving(receive: Function) -> Function:
        def wrapper(iterator: Any, /) -> Any:
            loop = this_thread.loop
            try:
                loop.awaited_workers = getattr(iterator, "_workers", ())
                index, batch = received = receive(iterator)
            finally:
                loop.awaited_workers = ()
            return (_take_samples(index), batch) if type(index) is _IndexWithSamples else received

        return wrapper

    with_workers = dataloader._MultiProcessingDataLoaderIter
    patches.wrap(with_workers, "__init__", wrap_starting)
    patches.wrap(with_workers, "_get_data", wrap_receiving)
    patches.set(worker, "_worker_loop", worker_loop)


def _rate_for_each_worker(loader: Any) -> float:
    """Workers do alike, so they share the rate, and more of them cost no more."""
    tracer = active_for_hooks()
    return float(tracer.settings.stack_hz / loader.num_workers) if tracer else 0


def _note_workers(iterator: Any) -> None:
    if process.tracer is not None:
        process.tracer.loader_workers.extend(each.pid for each in iterator._workers)


@never_compile
def _take_samples(index: _IndexWithSamples) -> int:
    if process.tracer is not None:
        now = monotonic_ns()
        process.tracer.samples.extend(
            [Sample(now, s.ms, s.stack, LOADER_WORKERS, True) for s in index.samples]
        )
    return int(index)


class _IndexWithSamples(int):
    """Code that knows nothing of the samples, such as torch's thread that pins memory, sees a number."""

    samples: list[Sample]


class _WorkerLoop:
    """Stands in for `_worker_loop`. A spawned worker gets it as a pickle, and has no hooks of its own."""

    def __init__(self, original: Function | None, hz: float = 0) -> None:
        self.__wrapped__, self.hz = original, hz

    def __reduce__(self) -> tuple[type[_WorkerLoop], tuple[None, float]]:
        return _WorkerLoop, (None, self.hz)

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        run = self.__wrapped__ or getattr(worker._worker_loop, "__wrapped__", worker._worker_loop)
        queue = guarded(_SamplingQueue, args[_RESULT_QUEUE], self.hz) if self.hz else None
        if queue is not None:
            args = (*args[:_RESULT_QUEUE], queue, *args[_RESULT_QUEUE + 1 :])
        try:
            run(*args, **kwargs)
        finally:
            if queue is not None:
                queue.sampler.stop(0.1)


class _SamplingQueue:
    """The worker's queue of results."""

    def __init__(self, queue: Any, hz: float) -> None:
        self._queue, self._thread = queue, threading.get_ident()
        self._samples: deque[Sample] = deque(maxlen=_MAX_SAMPLES)
        self._stack = WorkerStack()
        self.sampler = StackSampler(hz, self._capture, self._samples)
        self.sampler.begin()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._queue, name)

    def put(self, result: tuple[object, object]) -> None:
        try:
            self._stack.restart()
            if self._samples and type(result[0]) is int:
                taken = [self._samples.popleft() for _ in range(len(self._samples))]
                index = _IndexWithSamples(result[0])
                index.samples = [s for s in taken if s.root == NO_SPAN and s.stack and s.stack[0].file]
                result = (index, result[1]) if index.samples else result
        except Exception:
            report_fault("sending a loader worker's samples")
        self._queue.put(result)

    def _capture(self) -> Captured:
        """A forked worker's stack begins with its parent's frames."""
        ours = _WorkerLoop.__call__.__code__
        places = list(takewhile(lambda place: place[0] is not ours, frames.capture(self._thread)))
        # An idle worker's loop is in its queue's `get`.
        if len(places) < 2 or places[-2][0].co_name == "get":
            self._stack.restart()
        self._stack.show(places)
        return self._thread, places
