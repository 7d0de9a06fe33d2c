"""Runs each scenario twice: with a setting that slows it, and as `NAME-control` without."""

import contextlib
import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

import otel_torch


def train(model, loader, epochs=1):
    optimizer = torch.optim.SGD(model.parameters())
    for _ in range(epochs):
        for batch in loader:
            model(batch).sum().backward()
            optimizer.step()


class Slow(nn.Linear):
    def forward(self, batch):
        time.sleep(0.02)
        return super().forward(batch)


def anomaly_mode(is_wrong):
    with torch.autograd.set_detect_anomaly(is_wrong):
        train(nn.Sequential(*[nn.Linear(4, 4) for _ in range(40)]), DataLoader(torch.ones(30, 4)))


def persistent_workers(is_wrong):
    options = {"worker_init_fn": lambda _: time.sleep(0.4), "persistent_workers": not is_wrong}
    train(Slow(4, 1), DataLoader(torch.ones(6, 4), num_workers=1, **options), epochs=4)


def num_workers(is_wrong):
    def collate(rows):
        time.sleep(0.08)
        return torch.stack(rows)

    train(Slow(4, 1), DataLoader(torch.ones(12, 4), collate_fn=collate, num_workers=0 if is_wrong else 1))


def recompiling(is_wrong):
    torch.compiler.reset()
    model = torch.compile(nn.Linear(4, 1), backend="eager", dynamic=not is_wrong)
    train(model, DataLoader([torch.ones(2 + step // 3, 4) for step in range(15)]))


class Wide(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(2_000_000))

    def forward(self, batch):
        return self.weight[:4] * batch


def no_sync(is_wrong):
    model = nn.parallel.DistributedDataParallel(Wide())
    optimizer = torch.optim.SGD(model.parameters())
    for index, batch in enumerate(DataLoader(torch.ones(4 * 8, 4))):
        is_last = index % 4 == 3
        with contextlib.nullcontext() if is_wrong or is_last else model.no_sync():
            model(batch).sum().backward()
        if is_last:
            optimizer.step()


dist.init_process_group("gloo")
for name in sys.argv[1:]:
    for run_id in (name, f"{name}-control"):
        otel_torch.configure(directory="traces", run_id=run_id, print_summary=False)
        otel_torch.instrument()
        globals()[name](is_wrong=run_id == name)
otel_torch.shutdown(60)
dist.destroy_process_group()
