"""What otel-torch adds to a step of the MLP, measured finely, between processes that take turns."""

import contextlib
import gc
import itertools
import random
import time

import arms
import job
from twins import TURN, Twin, take_turns
from workloads import Work

SETS, WARM_UP, TURNS, ALONE = (1, 5, 2, 10) if job.QUICK else (4, 100, 80, 400)


class Untraced:
    def __init__(self):
        self.work = Work("mlp")
        self.batches = self.work.batches(WARM_UP + TURNS * TURN + ALONE)

    def run(self, steps):
        """The loop of `arms.by_hand` without its spans, so that tensors live as long."""
        work = self.work
        for _ in range(steps):
            batch, target = next(self.batches)
            output = work.model(batch)
            loss = work.criterion(output, target)
            loss.backward()
            work.optimizer.step()
            work.optimizer.zero_grad()

    def warm_up(self):
        self.run(WARM_UP)
        # Importing torch leaves a full collection nearly due, and that would outweigh all the turns' tracing.
        gc.collect()


class Traced(Untraced):
    def __init__(self):
        self.otel_torch = arms.start_otel_torch()
        super().__init__()

    def other_threads(self):
        """Their CPU over this thread's. It runs alone here, since much of their work goes by the clock."""
        arms.flush_otel_torch(self.otel_torch)
        process, thread = time.process_time(), time.thread_time()
        self.run(ALONE)
        arms.flush_otel_torch(self.otel_torch)
        return (time.process_time() - process) / (time.thread_time() - thread) - 1


class ByHand(Traced):
    def __init__(self):
        super().__init__()
        self.numbers = itertools.count()

    def run(self, steps):
        numbers = itertools.islice(self.numbers, steps)
        arms.by_hand(self.work, self.batches, numbers, self.otel_torch.step, self.otel_torch.span)


class Instrumented(Traced):
    def __init__(self):
        super().__init__()
        self.otel_torch.instrument()


class Baseline(Instrumented):
    def __init__(self):
        arms.use_baseline()
        super().__init__()


SIDES = {"untraced": Untraced, "none": Untraced, "by-hand": ByHand, "otel-torch": Instrumented}
if job.BASELINE:
    SIDES["baseline"] = Baseline


def measure_one_set():
    with contextlib.ExitStack() as stack:
        # Shuffled, so that no side always has the luck of being forked first.
        order = random.sample(list(SIDES), len(SIDES))
        twins = {name: stack.enter_context(Twin(SIDES[name])) for name in order}
        for twin in twins.values():
            twin.call("warm_up")
        seconds = take_turns(twins, TURNS)
        untraced, added = seconds.pop("untraced"), {}
        for name in sorted(seconds):
            ratio = seconds[name] / untraced
            added[name] = {"training thread": ratio - 1}
            if issubclass(SIDES[name], Traced):
                added[name]["other threads"] = twins[name].call("other_threads")[1] * ratio
        return {"step": untraced * 1e6, "added": added}


Untraced().run(5)  # what torch imports on first use, it imports once
job.answer([measure_one_set() for _ in range(SETS)])
