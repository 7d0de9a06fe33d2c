"""The cost of a span that a device times, on the simulator."""

import collections
import contextlib
import functools
import time

import arms
import job
import torch
from span_shapes import ROUNDS, TRACES, nested, time_spans

import otel_torch

measured = collections.defaultdict(list)


@contextlib.contextmanager
def synchronising_timer(name):
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    yield
    end.record()
    end.synchronize()
    start.elapsed_time(end)


def time_steps(label, timer):
    """Four phases, each a millisecond of the host's work and then one of the device's."""
    start = time.perf_counter()
    for _ in range(TRACES):
        with timer("phase"):
            busy_until = time.perf_counter() + 0.001
            while time.perf_counter() < busy_until:
                pass
            torch.cuda._sleep(1_000_000)
    torch.cuda.synchronize()
    measured[label].append(time.perf_counter() - start)


def device():
    torch.ones(1, device="cuda")
    for _ in range(ROUNDS):
        for label, clock in (("host", "host"), ("device", "auto")):
            otel_torch.configure(endpoint=job.ENDPOINT, clock=clock, print_summary=False)
            flush = functools.partial(arms.flush_otel_torch, otel_torch)
            time_spans(nested, otel_torch.span, flush)  # to warm up
            for where, cost in time_spans(nested, otel_torch.span, flush).items():
                measured[f"{label}, {where}"].append(cost)
        time_steps("no timer", contextlib.nullcontext)
        time_steps("otel-torch", otel_torch.span)
        time_steps("synchronising timer", synchronising_timer)
    assert "work/host_ms" in otel_torch.summary().as_dict(), "no span was timed by the device"


device()
job.answer(measured)
