"""The cost of one span, with no training round it. The tools take turns, each in a process of its own."""

import collections
import contextlib
import functools
import timeit

import arms
import job
import torch  # noqa: F401  # a training process has it, and its objects make garbage collection slower
from span_shapes import ROUNDS, TRACES, nested, time_spans, without_parents
from twins import Twin

SHAPES = {"nested": nested, "no parent": without_parents}
measured = collections.defaultdict(list)


class OtelTorch:
    def __init__(self):
        otel_torch = arms.start_otel_torch()
        self.span, self.flush = otel_torch.span, functools.partial(arms.flush_otel_torch, otel_torch)

    def time(self, shape):
        return time_spans(SHAPES[shape], self.span, self.flush)


class Baseline(OtelTorch):
    def __init__(self):
        arms.use_baseline()
        super().__init__()


class Sdk(OtelTorch):
    def __init__(self):
        provider = arms.sdk_provider()
        attributes = {"torch.rank": 0, "torch.node.id": 0, "torch.kind": "user", "torch.clock": "host"}
        self.span = functools.partial(
            provider.get_tracer("benchmark").start_as_current_span, attributes=attributes
        )
        self.flush = provider.force_flush


def time_tools():
    tools = {"otel-torch": OtelTorch, "sdk": Sdk} | ({"baseline": Baseline} if job.BASELINE else {})
    with contextlib.ExitStack() as stack:
        twins = {name: stack.enter_context(Twin(tool)) for name, tool in tools.items()}
        for _ in range(ROUNDS):
            for shape in SHAPES:
                for name, twin in twins.items():
                    for where, cost in twin.call("time", shape)[1].items():
                        measured[f"{name}, {shape}, {where}"].append(cost)


def time_decorator():
    import otel_torch

    def work(value):
        return value

    def passing_through(*args, **kwargs):
        return work(*args, **kwargs)

    calls = TRACES * 500
    for _ in range(ROUNDS):
        for label, function in (("off", otel_torch.traced(work)), ("bare", passing_through)):
            measured[label].append(timeit.timeit("f(1)", globals={"f": function}, number=calls) * 1e6 / calls)


time_tools()
time_decorator()
job.answer(measured)
