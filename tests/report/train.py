"""A gloo job that runs scenarios one after another, each as a run of its own, with faults injected.

Its argument is JSON: scenarios by run id. It prints the milliseconds that each delay really took.
"""

import json
import sys
import threading
import time
from collections import defaultdict

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, Dataset

import otel_torch


class Faults:
    """A delay is [phase, ms, {step: rank}], and a hang is [phase, rank, step]."""

    def __init__(self, delays=(), hang=(), **_):
        self.delays, self.hang = delays, list(hang)
        self.step = 0
        self.injected = defaultdict(dict)

    def strikes(self, what):
        return self.hang == [what, dist.get_rank(), self.step]

    def inject(self, phase):
        if self.strikes(phase):
            wait_for_ever()
        for delayed, ms, ranks in self.delays:
            if delayed == phase and ranks.get(str(self.step)) == dist.get_rank():
                began = time.monotonic()
                time.sleep(ms / 1000)
                self.injected[phase][self.step] = (time.monotonic() - began) * 1000


def wait_for_ever():
    threading.Event().wait()


class Batches(Dataset):
    def __init__(self, count, before_each):
        self.count, self.before_each = count, before_each

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        self.before_each()
        return torch.ones(4, 8)


class Model(nn.Module):
    def __init__(self, faults):
        super().__init__()
        self.first, self.second, self.faults = nn.Linear(8, 8), nn.Linear(8, 8), faults

    def forward(self, batch):
        hidden = self.first(batch)
        if self.training:
            self.faults.inject("forward")
            hidden.register_hook(lambda _: self.faults.inject("backward"))
        return self.second(hidden)


class Optimizer(torch.optim.Optimizer):
    def __init__(self, parameters, faults):
        super().__init__(parameters, {})
        self.faults = faults

    def step(self):
        self.faults.inject("optimizer")


def evaluate_and_save(model):
    model.eval()
    with torch.no_grad():
        for batch in DataLoader(Batches(5, lambda: time.sleep(0.03)), batch_size=None):
            model(batch)
    model.train()
    torch.save({"model": model.state_dict(), "slow": SlowToSave()}, "checkpoint.pt")


class SlowToSave:
    def __reduce__(self):
        time.sleep(0.1)
        return int, ()


def train(faults, style, steps, evaluate_every=0, **_):
    plain = model = Model(faults)
    if style == "fsdp":
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        for module in (model.first, model.second, model):
            fully_shard(module, mesh=mesh)
        plain = Model(faults)
    else:
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = Optimizer(model.parameters(), faults)
    for batch in DataLoader(Batches(steps, lambda: faults.inject("data")), batch_size=None):
        model(batch).sum().backward()
        if faults.hang[:1] == ["skip"] and not faults.strikes("skip"):
            dist.barrier()
        optimizer.step()
        optimizer.zero_grad()
        faults.inject("other")
        faults.step += 1
        if evaluate_every and faults.step % evaluate_every == 0 and dist.get_rank() == 0:
            evaluate_and_save(plain)


dist.init_process_group("gloo")
injected = {}
for run_id, scenario in json.loads(sys.argv[1]).items():
    otel_torch.configure(
        directory="traces", run_id=run_id, print_summary=False, **scenario.get("settings", {})
    )
    otel_torch.instrument()
    faults = Faults(**scenario)
    train(faults, **scenario)
    injected[run_id] = faults.injected
    dist.barrier()
otel_torch.shutdown(60)
dist.destroy_process_group()
print(json.dumps(injected))
