"""How long a thread that keeps releasing the GIL, as torch's operators do, waits to get it back.

The waits include the operating system's, which the arm `none` shows alone.
"""

import contextlib
import hashlib
import time
from array import array

import arms
import job
import torch  # noqa: F401  (its objects make a full garbage collection as long as it is in training)

# hashlib releases the GIL for this much, and takes some microseconds over it.
BLOCK = bytes(16_384)
STEP_NS = 2_500_000
PHASES = ("data", "forward", "loss", "backward", "optimizer")


def tracing(arm):
    if arm == "otel-torch":
        otel_torch = arms.start_otel_torch()
        return otel_torch.step, otel_torch.span
    if arm == "sdk":
        span = arms.sdk_provider().get_tracer("benchmark").start_as_current_span
        return lambda: span("step"), span
    return contextlib.nullcontext, contextlib.nullcontext


step, span = tracing(job.WORDS[0])
waits, warm_up, steps = array("q"), *((0, 100) if job.QUICK else (1000, 8000))
for index in range(warm_up + steps):
    if index == warm_up:
        waits = array("q")  # the first batch pays for imports
    with step():
        for phase in PHASES:
            with span(phase):
                until = (now := time.perf_counter_ns()) + STEP_NS // len(PHASES)
                while now < until:
                    hashlib.sha1(BLOCK)
                    before, now = now, time.perf_counter_ns()
                    waits.append(now - before)
ordered = sorted(waits)
usual = ordered[len(ordered) // 2]
places = {"99.9%": 0.999, "99.99%": 0.9999, "longest": 1}
job.answer({name: (ordered[int(place * (len(ordered) - 1))] - usual) / 1e6 for name, place in places.items()})
