"""The cost of one span, with no training round it. Spans come 50 to a trace, under one parent."""

import collections
import contextlib
import functools
import time
import timeit

import arms
import job
import torch

import otel_torch

ROUNDS, TRACES = (2, 4) if job.QUICK else (21, 100)
PER_TRACE = 50
measured = collections.defaultdict(list)


def time_spans(label, span, flush):
    own, whole = time.thread_time(), time.process_time()
    for _ in range(TRACES):
        with span("parent"):
            for _ in range(PER_TRACE - 1):
                with span("work"):
                    pass
    measured[f"{label}, calling thread"].append((time.thread_time() - own) * 1e6 / TRACES / PER_TRACE)
    flush()
    measured[f"{label}, all threads"].append((time.process_time() - whole) * 1e6 / TRACES / PER_TRACE)


def time_decorator():
    def work(value):
        return value

    def passing_through(*args, **kwargs):
        return work(*args, **kwargs)

    calls = TRACES * 500
    for _ in range(ROUNDS):
        for label, function in (("off", otel_torch.traced(work)), ("bare", passing_through)):
            measured[label].append(timeit.timeit("f(1)", globals={"f": function}, number=calls) * 1e6 / calls)


def host():
    time_decorator()
    flush = functools.partial(arms.flush_otel_torch, arms.start_otel_torch())
    provider = arms.sdk_provider()
    tracer = provider.get_tracer("benchmark")
    attributes = {"torch.rank": 0, "torch.node.id": 0, "torch.kind": "user", "torch.clock": "host"}
    for _ in range(ROUNDS):
        time_spans("otel-torch", otel_torch.span, flush)
        time_spans(
            "sdk",
            functools.partial(tracer.start_as_current_span, attributes=attributes),
            provider.force_flush,
        )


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
            time_spans("warm-up", otel_torch.span, functools.partial(arms.flush_otel_torch, otel_torch))
            time_spans(label, otel_torch.span, functools.partial(arms.flush_otel_torch, otel_torch))
        time_steps("no timer", contextlib.nullcontext)
        time_steps("otel-torch", otel_torch.span)
        time_steps("synchronising timer", synchronising_timer)
    assert "work/host_ms" in otel_torch.summary().as_dict(), "no span was timed by the device"


{"host": host, "device": device}[job.WORDS[0]]()
job.answer(measured)
