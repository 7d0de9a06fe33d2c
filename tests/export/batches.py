"""Finished spans made by hand, for tests that need exact control of what is delivered."""

import itertools
import random
import time

from otel_torch._common.spans import Batch, FinishedSpan, ProcessResource, SpanTemplate
from tests.support.processes import PATIENCE

_PHASE, _ROOT = SpanTemplate("forward", "phase"), SpanTemplate("step", "step")
_ids = itertools.count(1)
_WALL_OFFSET = time.time_ns() - time.monotonic_ns()


def source(run="run", rank=0, world_size=1):
    return ProcessResource(run, "attempt", rank, world_size, {"service.name": "train"}, {"torch.rank": rank})


SOURCE = source()


def span(template=_PHASE, parent_id=0, **fields):
    now = time.monotonic_ns()
    return FinishedSpan(template, next(_ids), parent_id, now, now)._replace(**fields)


def step(number, spans=5, origin=SOURCE, precious=False, noise=0):
    """A root and its children. `noise` is a number of bytes in each child that will not compress."""
    root, noisy = span(_ROOT), random.Random(number)
    children = [
        span(parent_id=root.span_id, attributes={"noise": noisy.randbytes(noise).hex()} if noise else None)
        for _ in range(spans - 1)
    ]
    trace_id = random.Random(root.span_id).getrandbits(128)
    return Batch(
        origin, trace_id, [*children, root], _WALL_OFFSET, {"torch.step": number}, number, precious=precious
    )


def change(batch, index, **fields):
    batch.spans[index] = batch.spans[index]._replace(**fields)


def steps(count, first=0, **options):
    return [step(number, **options) for number in range(first, first + count)]


def within(seconds=PATIENCE):
    return time.monotonic() + seconds


def counts(stats, name):
    """One destination's counts that are not zero, with reasons in place of `dropped`. They must add up."""
    found = dict(stats["destinations"][name])
    reasons = found.pop("reasons")
    assert min([*found.values(), *reasons.values()]) >= 0, stats
    assert sum(found.values()) == stats["recorded"], stats
    assert found.pop("dropped") == sum(reasons.values())
    return {place: count for place, count in (found | reasons).items() if count}


def disk_usage(directory):
    return sum(path.stat().st_size for path in directory.rglob("*") if path.is_file())
