"""Spans with no work in them, and their cost."""

import time

import job

ROUNDS, TRACES = (2, 4) if job.QUICK else (21, 100)
PER_TRACE = 50


def nested(span):
    """They come 50 to a trace, under one parent."""
    with span("parent"):
        for _ in range(PER_TRACE - 1):
            with span("work"):
                pass


def without_parents(span):
    """Each is a trace of its own, as for a bare `@traced` function."""
    for _ in range(PER_TRACE):
        with span("work"):
            pass


def time_spans(shape, span, flush):
    """Microseconds of CPU for each span."""
    own, whole = time.thread_time(), time.process_time()
    for _ in range(TRACES):
        shape(span)
    own = time.thread_time() - own
    flush()
    seconds = {"calling thread": own, "all threads": time.process_time() - whole}
    return {where: cost * 1e6 / TRACES / PER_TRACE for where, cost in seconds.items()}
