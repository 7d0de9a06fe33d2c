"""One arm's pairs of rounds on one workload."""

import itertools
import os
import time
from pathlib import Path

import arms
import job
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader


class Lora(nn.Module):
    def __init__(self, inputs, outputs, rank=8):
        super().__init__()
        self.base = nn.Linear(inputs, outputs).requires_grad_(False)
        self.down, self.up = nn.Linear(inputs, rank, bias=False), nn.Linear(rank, outputs, bias=False)

    def forward(self, value):
        return self.base(value) + self.up(self.down(value))


class Work:
    def __init__(self, name):
        torch.manual_seed(0)
        widths, size = ((32, 32, 10), 8) if name == "ddp" else ((784, 512, 256, 10), 64)
        layer = Lora if name == "lora" else nn.Linear
        layers = [part for pair in itertools.pairwise(widths) for part in (layer(*pair), nn.ReLU())]
        self.model = nn.Sequential(*layers[:-1])
        if name == "ddp":
            dist.init_process_group("gloo")
            self.model = nn.parallel.DistributedDataParallel(self.model)
        # A rate this low keeps the gradients, and so the time of a step, the same throughout.
        self.optimizer = torch.optim.SGD([p for p in self.model.parameters() if p.requires_grad], lr=1e-9)
        self.criterion = nn.CrossEntropyLoss()
        self.batch = torch.randn(size, widths[0]), torch.randint(10, (size,))

    def batches(self, steps):
        return iter(DataLoader([self.batch] * steps, batch_size=None))

    def learn(self, batch, target):
        self.criterion(self.model(batch), target).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()


def resident_mb():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def cpu_us(run, steps):
    start = time.process_time()
    run(steps)
    return (time.process_time() - start) / steps * 1e6


def main(workload, name):
    pairs, steps = (2, 10) if job.QUICK else (2 if name == "torch.profiler" else 8, 100)
    torch.set_flush_denormal(True)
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
        dist.destroy_process_group()


main(*job.WORDS)
