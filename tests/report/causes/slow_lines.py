"""A gloo job that runs scenarios one after another. In each, one line is slow, and its comment names it."""

import functools
import gc
import io
import json
import sys
import threading
import time

import torch
import torch.distributed as dist

import otel_torch

SLOW_S = 0.15
scenario, step = "", 0


def strikes(name):
    return scenario == name and dist.get_rank() == 1


def decode(password="hunter2"):
    end = time.monotonic() + SLOW_S * (strikes("dataset") or strikes("worker"))
    while time.monotonic() < end: pass  # dataset, worker  # fmt: skip  # noqa: E701
    return torch.ones(8)


class SlowDisk(io.BytesIO):
    flush = staticmethod(functools.partial(time.sleep, SLOW_S))


def log_metrics():
    time.sleep(0.01)
    time.sleep(SLOW_S * (scenario == "hotspot"))  # hotspot
    time.sleep(3 * SLOW_S * (scenario == "some_steps" and step % 5 == 4))  # some_steps
    time.sleep(SLOW_S * strikes("logging"))  # logging
    if scenario == "collects":
        gc.collect()  # collects
    if scenario == "saves":
        torch.save(torch.ones(1), SlowDisk())  # saves
    dist.all_reduce(torch.ones(1))


def prefetch():
    while strikes("thread"):
        sum(range(1_000_000))  # thread


class Data(torch.utils.data.Dataset):
    def __getitem__(self, index):
        return decode()


class Model(torch.nn.Linear):
    def forward(self, batch):
        time.sleep(0.03)
        sum(range(10_000_000 * strikes("holds_gil")))  # holds_gil
        output = super().forward(batch)
        output.register_hook(lambda _: time.sleep(SLOW_S * strikes("hook")))  # hook
        time.sleep(SLOW_S * strikes("unsampled"))
        return output


dist.init_process_group("gloo")
for scenario in json.loads(sys.argv[1]):
    rate = 0 if scenario == "unsampled" else None
    otel_torch.configure(directory="traces", run_id=scenario, print_summary=False, stack_hz=rate)
    otel_torch.instrument()
    model = torch.nn.parallel.DistributedDataParallel(Model(8, 8))
    optimizer = torch.optim.SGD(model.parameters())
    steps = 40 if scenario == "thread" else 15  # that delay falls on other phases in each step
    loader = torch.utils.data.DataLoader(Data(), sampler=range(steps), num_workers=int(scenario == "worker"))
    threading.Thread(target=prefetch, daemon=True).start()
    heap = [[] for _ in range(2_000_000 * (scenario == "collects"))]  # so that a collection is slow
    for step, batch in enumerate(loader):  # noqa: B007
        model(batch).sum().backward()
        optimizer.step()
        log_metrics()
otel_torch.shutdown(60)
dist.destroy_process_group()
