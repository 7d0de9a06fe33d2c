"""How often a step of three times the usual length is kept by every rank, while sampling passes it over.

    python benchmarks/slow_steps.py [--quick]

Three real gloo ranks take steps of about 20 ms. In every fifth, one of them takes 40 ms more.
"""

import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.support.processes import Jobs
from tests.support.traces import read_directory

RANKS, FIRST, EVERY = 3, 10, 5


def train(steps):
    import torch.distributed as dist

    import otel_torch

    otel_torch.configure(directory="traces", sample_every=1_000_000, print_summary=False)
    dist.init_process_group("gloo")
    for step in range(steps):
        with otel_torch.step():
            is_slow = step >= FIRST and step % EVERY == 0 and step % RANKS == dist.get_rank()
            time.sleep(0.06 if is_slow else 0.02)
            dist.barrier()
    dist.destroy_process_group()


def main(slow_steps):
    planted = range(FIRST, FIRST + slow_steps * EVERY, EVERY)
    with tempfile.TemporaryDirectory() as directory:
        jobs = Jobs(Path(directory))
        try:
            jobs.ranks(RANKS, Path(__file__).absolute(), "--rank", planted.stop)
        finally:
            jobs.close()
        kept = Counter(span["torch.step"] for span in read_directory(directory).of_kind("rank"))
    print(
        f"{sum(kept[step] == RANKS for step in planted)} of {slow_steps} slow steps were kept by every rank"
    )
    print(f"{len(kept.keys() - {0, *planted})} of {planted.stop - slow_steps} others were kept by any")


if __name__ == "__main__":
    train(int(sys.argv[2])) if "--rank" in sys.argv else main(5 if "--quick" in sys.argv else 200)
