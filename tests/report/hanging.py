"""A gloo job that hangs in the way that its first argument names. Comments name lines for the tests."""

import ctypes
import datetime
import os
import signal
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

import otel_torch
from tests.support.processes import wait_until

sys.path.append(os.getcwd())
HOW = sys.argv[1]
FAULTY_STEP = 5

otel_torch.configure(directory="traces", print_summary=False)
otel_torch.instrument()
# In torch 2.8, gloo keeps the timeout that it began with.
dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=10) if "TIMEOUT" in os.environ else None)
rank = dist.get_rank()
twins = [dist.new_group(), dist.new_group()] if HOW == "order" else []
pairs = [dist.new_group([first, first + 1]) for first in range(2)] if HOW == "chain" else []
model = nn.parallel.DistributedDataParallel(
    nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), broadcast_buffers=HOW != "continue"
)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
x = torch.ones(4)


def read_forever():
    time.sleep(1000)  # read


def hold_the_gil():
    ctypes.PyDLL(None).sleep(1000)  # gil


def validate():
    model.eval()
    with torch.no_grad():
        for batch in DataLoader(torch.randn(8, 4), batch_size=2):
            model(batch)  # validate


def wait_in_a_chain():
    if rank == 3:
        read_forever()
    if rank == 2:
        dist.recv(x, 3)
    dist.all_reduce(x, group=pairs[min(rank, 1)])


def dump_when_asked():
    wait_until(Path("dump now").exists)
    Path(f"draft{rank}").write_bytes(torch._C._distributed_c10d._dump_fr_trace())
    Path(f"draft{rank}").rename(f"traces/rank_{rank}")


def go_wrong():
    if HOW == "chain":
        wait_in_a_chain()
    elif HOW == "order":
        for group in twins[::-1] if rank == 1 else twins:
            dist.all_reduce(x, group=group)  # twins
    elif HOW == "receives":
        dist.recv(x, 1 - rank)  # receive
    elif rank != 1:
        return
    elif HOW == "sleep":
        read_forever()
    elif HOW == "gil":
        hold_the_gil()
    elif HOW == "stop":
        os.kill(os.getpid(), signal.SIGSTOP)
    elif HOW == "kill":
        # A child that keeps the sockets open hides the death from the peers, as the loss of a machine does.
        if os.fork():
            os.kill(os.getpid(), signal.SIGKILL)
        read_forever()
    elif HOW == "import":
        import slow_module  # noqa: F401
    elif HOW == "extra":
        dist.barrier()  # extra


def train(epoch):
    model.train()
    batches = 6 if HOW.startswith("uneven") and rank == 1 else 8
    for step, batch in enumerate(DataLoader(torch.randn(2 * batches, 4), batch_size=2), 8 * epoch):
        is_odd = rank == 1 and step == FAULTY_STEP
        if step == FAULTY_STEP - 1 and (timeout := os.environ.get("TIMEOUT")):
            dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=float(timeout)))
        loss = model(batch).square().mean()  # forward
        if HOW == "continue" and is_odd:
            continue
        if step == FAULTY_STEP:
            go_wrong()
        loss.backward()  # backward
        if HOW == "branch" and is_odd:
            dist.all_gather([x.clone() for _ in range(dist.get_world_size())], x)  # gather
        elif not (HOW == "skip" and is_odd):
            dist.all_reduce(x)  # reduce
        optimizer.step()
        if HOW == "break" and is_odd:
            break


threading.Thread(target=dump_when_asked, daemon=True).start()
if HOW == "before training" and rank == 1:
    read_forever()
for epoch in range(2):
    train(epoch)
    if rank == 0 and HOW == "validation":
        validate()
    if rank == 0 and HOW == "between epochs":
        read_forever()
    if HOW not in ("uneven, no barrier", "uneven, exit", "between epochs"):
        dist.barrier()  # barrier
if HOW == "upload":
    while not Path("uploaded").exists():
        time.sleep(0.1)  # upload
elif HOW not in ("uneven, exit", "import"):
    read_forever()
