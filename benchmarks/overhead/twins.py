"""Forked processes that take turns on one core, a few steps at a time.

The machine's speed changes by more than we look for within a second, so the turns are short. Each side has
a process of its own, so that what tracing leaves behind, in the heap and the caches, falls on it alone.
"""

import multiprocessing
import os
import random
import time

TURN = 4
_forking = multiprocessing.get_context("fork")


class Twin:
    """Makes an object in a process of its own, and calls its methods there."""

    def __init__(self, make):
        self._pipe, theirs = _forking.Pipe()
        self._process = _forking.Process(target=_serve, args=(make, theirs))
        self._process.start()
        theirs.close()

    def call(self, method, *arguments):
        """The calling thread's seconds of CPU, and the result."""
        self._pipe.send((method, arguments))
        return self._pipe.recv()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self._process.is_alive():
            self._pipe.send(None)
        self._process.join()


def take_turns(twins, turns):
    """Each one's seconds a step. They come from sums, so that rare costs count."""
    spent = dict.fromkeys(twins, 0.0)
    for _ in range(turns):
        for name in random.sample(list(twins), len(twins)):
            spent[name] += twins[name].call("run", TURN)[0]
    return {name: seconds / turns / TURN for name, seconds in spent.items()}


def _serve(make, pipe):
    # Where tensors lie moves a step by percents. Left alone, the same luck would favour one side every time.
    _padding = [bytearray(random.randrange(1 << bits)) for bits in range(10, 21)]
    served = make()
    # Only this thread: those that `make` started may use any core.
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    for method, arguments in iter(pipe.recv, None):
        start = time.thread_time()
        result = getattr(served, method)(*arguments)
        pipe.send((time.thread_time() - start, result))
