"""A DDP job in which one rank ends as its argument says. That is an `Ending` of endings.py, as JSON."""

import ctypes
import json
import os
import resource
import signal
import sys
import time
from datetime import timedelta
from types import SimpleNamespace

import torch
import torch.distributed as dist

plan = SimpleNamespace(**json.loads(sys.argv[1]))
rank, attempt = int(os.environ["RANK"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
step = first_step = plan.resumes_at if attempt else 0


def diverge():
    raise ValueError("loss is NaN")


FAULTS = {
    "raise": diverge,
    "oom": lambda: torch.empty(1 << 46),
    "exit": lambda: sys.exit("loss is NaN"),
    "quit": lambda: quit(3),
    "hard_exit": lambda: os._exit(3),
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "term": lambda: os.kill(os.getpid(), signal.SIGTERM),
    "segv": lambda: ctypes.string_at(0),
    "abort": os.abort,
    "timeout": lambda: time.sleep(120),
}


def reach(place):
    """True if this rank's data ends here."""
    if attempt or (step, place) != (plan.step, plan.place):
        return False
    if plan.how == "timeout":
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=3))
    if plan.resumes_at is not None:
        dist.barrier()  # so that every rank has done the same steps
    if rank != plan.rank:
        time.sleep(plan.peers_busy_s)
    elif plan.how in FAULTS:
        FAULTS[plan.how]()
    return rank == plan.rank and plan.how == "uneven"


class Data(torch.utils.data.Dataset):
    def __len__(self):
        return plan.steps - first_step

    def __getitem__(self, index):
        reach("data")
        return torch.ones(2, 8)


class Model(torch.nn.Linear):
    def forward(self, batch):
        reach("forward")
        output = super().forward(batch)
        output.register_hook(lambda _: reach("backward") or None)
        return output


def train():
    global step
    model = torch.nn.parallel.DistributedDataParallel(Model(8, 8))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for batch in torch.utils.data.DataLoader(Data(), batch_size=None):
        loss = model(batch).sum()
        if reach("after forward"):
            return
        loss.backward()
        optimizer.step()
        if reach("after optimizer"):
            return
        step += 1
    dist.barrier()


if plan.launcher == "torchrun" or attempt:
    import otel_torch

    otel_torch.instrument()
    otel_torch.set_step(first_step)
if plan.peers_handle_sigterm and rank != plan.rank:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
reach("start")
# Keys of the attempt before are still in torchrun's store.
store = dist.PrefixStore(str(attempt), dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"])))
# In torch 2.8, gloo keeps the timeout that it began with.
timeout = timedelta(seconds=10) if plan.how == "timeout" else None
dist.init_process_group("gloo", store=store, rank=rank, world_size=plan.ranks, timeout=timeout)
try:
    train()
except Exception as error:
    if plan.wraps_errors and rank != plan.rank:
        raise OSError("training failed") from error
    raise
reach("end")
if plan.how == "upload":
    time.sleep(2 * float(os.environ["OTEL_TORCH_STALL_TIMEOUT"]))
if plan.how != "uneven":
    dist.destroy_process_group()
if plan.how == "exit_0":
    sys.exit(0)
