"""What a step and five spans by hand add to the MLP, finely enough to hold it against a budget.

Whole rounds are too long for that: within one, the machine's speed changes by more than we look for.
"""

import itertools
import time

import arms
import job
from workloads import Work

BLOCK = 4
PAIRS, STEPS = (2, 10) if job.QUICK else (400, 1000)

work, numbers, otel_torch = Work("mlp"), itertools.count(), arms.start_otel_torch()
batches = work.batches(4 * BLOCK * PAIRS + 2 * STEPS)


def traced(steps):
    arms.by_hand(work, batches, itertools.islice(numbers, steps), otel_torch.step, otel_torch.span)


def untraced(steps):
    """The same loop, whose tensors live as long."""
    for _ in range(steps):
        batch, target = next(batches)
        output = work.model(batch)
        loss = work.criterion(output, target)
        loss.backward()
        work.optimizer.step()
        work.optimizer.zero_grad()


def take_turns(one, other, pairs):
    """The training thread's µs a step in each. They are sums, so that rare costs count."""
    spent = [0.0, 0.0]
    for pair in range(pairs):
        for side in (0, 1) if pair % 2 else (1, 0):
            start = time.thread_time()
            (one, other)[side](BLOCK)
            spent[side] += time.thread_time() - start
    return [seconds / pairs / BLOCK * 1e6 for seconds in spent]


def share_of_other_threads():
    """Against the training thread, while every step is traced. An untraced process has none."""
    arms.flush_otel_torch(otel_torch)
    process, thread = time.process_time(), time.thread_time()
    traced(STEPS)
    arms.flush_otel_torch(otel_torch)
    return (time.process_time() - process) / (time.thread_time() - thread) - 1


def main():
    traced(STEPS // 10)
    behind = share_of_other_threads()
    off, on = take_turns(untraced, traced, PAIRS)
    arms.flush_otel_torch(otel_torch)
    first, second = take_turns(untraced, untraced, PAIRS // 2)
    shares = {"training thread": on / off - 1, "other threads": behind * on / off}
    job.answer({"step": off, "control": second / first - 1, **shares, "all": sum(shares.values())})


main()
