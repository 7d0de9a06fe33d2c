"""One arm's pairs of rounds on one workload."""

import os
import time
from pathlib import Path

import arms
import job
import torch.distributed as dist
from workloads import Work


def resident_mb():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def cpu_us(run, steps):
    start = time.process_time()
    run(steps)
    return (time.process_time() - start) / steps * 1e6


def main(workload, name):
    pairs, steps = (2, 10) if job.QUICK else (2 if name == "torch.profiler" else 8, 100)
    work = Work(workload)
    arms.plain(work, steps)
    before = resident_mb()
    arm, measured = arms.ARMS[name](work), {"on": [], "off": []}
    for pair in range(pairs + 1):
        for side in ("on", "off") if pair % 2 else ("off", "on"):
            if side == "on":
                with arm.switched_on():
                    measured[side].append(cpu_us(arm.run, steps))
            else:
                arms.plain(work, 5)
                measured[side].append(cpu_us(lambda steps: arms.plain(work, steps), steps))
    # The first pair pays for imports and caches.
    job.answer({"on": measured["on"][1:], "off": measured["off"][1:], "resident_mb": resident_mb() - before})
    if dist.is_initialized():
        # Lets gloo's threads free their last tensors, which aborts the process once Python is exiting.
        dist.monitored_barrier()
        dist.destroy_process_group()


main(*job.WORDS)
