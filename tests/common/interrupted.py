"""Trains while a signal handler raises at seeded random moments, and prints how many exceptions were lost."""

import functools
import gc
import json
import logging
import random
import signal
import sys
import traceback

import torch
import torch.distributed as dist

import otel_torch
from tests.support.training import Learner, loader


class Preempted(RuntimeError):
    pass


def pending_kinds():
    dice = random.Random(0)
    while True:
        yield dice.choice([KeyboardInterrupt, SystemExit, Preempted, TimeoutError])


def is_ours(frame):
    """torch and the standard library lose some interrupts by themselves, so only ours are interrupted."""
    return "/otel_torch/" in frame.f_code.co_filename


def on_alarm(raised, kinds, signum, frame):
    if is_ours(frame) and not raised:
        raised.append(next(kinds)("interrupted"))
        signal.setitimer(signal.ITIMER_REAL, 0)
        raised[-1].struck = traceback.StackSummary.extract(traceback.walk_stack(frame), lookup_lines=False)
        del signum, frame
        raise raised[-1]


def work(learner, log, marked):
    gc.collect(0)
    for batch in loader(3):
        with otel_torch.span("learn", {"shape": batch.shape, "first": batch[0, 0]}):
            learner.backward(batch)
        if marked:
            with otel_torch.step():
                learner.optimizer.step()
        else:
            learner.optimizer.step()
        log.info("stepped")
        if batch[0, 0] > 0:
            break
    dist.all_reduce(batch)


def main(rounds, marked):
    torch.manual_seed(0)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    otel_torch.configure(directory="traces", print_summary=False, sample_every=100)
    otel_torch.instrument(depth=1)
    learner, log, dice = Learner(), logging.Logger("application"), random.Random(1)
    log.addHandler(logging.NullHandler())
    log.addFilter(otel_torch.LogFilter())
    raised, lost = [], []
    signal.signal(signal.SIGALRM, functools.partial(on_alarm, raised, pending_kinds()))
    work(learner, log, marked)

    for _ in range(rounds):
        try:
            signal.setitimer(signal.ITIMER_REAL, dice.uniform(1e-6, 1e-3), dice.uniform(1e-4, 3e-4))
            while not raised:
                work(learner, log, marked)
            lost.append("".join(raised[0].struck.format()))
        except BaseException as error:
            # torch turns an exception into its own where it crosses C++.
            if not raised or (error is not raised[0] and "interrupted" not in str(error)):
                raise
        raised.clear()

    otel_torch.flush(60)
    before = otel_torch.summary().as_dict()["step/calls"]
    for batch in loader(3):
        with otel_torch.step() if marked else otel_torch.span("learn"):
            learner.learn(batch)
    steps = otel_torch.summary().as_dict()["step/calls"] - before
    print(json.dumps({"lost": lost, "steps": steps, "faults": otel_torch.stats()["faults"]}))


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2] == "marked")
