"""Training by RPC in its several shapes. Each is a run of its own, named after it."""

import torch
from torch import nn
from torch.distributed import autograd as dist_autograd
from torch.distributed import rpc
from torch.distributed.optim import DistributedOptimizer
from torch.utils.data import DataLoader

import otel_torch
from tests.hooks.rpc import workers

STEPS = 3
torch.manual_seed(0)
model = nn.Linear(2, 1)
adam = torch.optim.Adam(model.parameters())
batches = DataLoader(torch.ones(STEPS, 2))


def predict(x):
    return model(x)


def parameters():
    return [rpc.RRef(parameter) for parameter in model.parameters()]


def log():
    pass


def one_step():
    model(torch.ones(2)).sum().backward()
    with otel_torch.span("apply"):
        adam.step()


def apply_gradients():
    for _ in range(2):
        torch.optim.SGD(model.parameters(), lr=0.1).step()


def by_rpc(loader):
    optimizer = DistributedOptimizer(torch.optim.SGD, rpc.rpc_sync("w1", parameters), lr=0.1)
    for batch in loader:
        with dist_autograd.context() as context:
            with otel_torch.span("ask"):
                output = rpc.rpc_sync("w1", predict, args=(batch,))
            dist_autograd.backward(context, [output.sum()])
            optimizer.step(context)
            rpc.rpc_sync("w1", log)


def local_loop(loader, logs=False):
    for batch in loader:
        model(batch).sum().backward()
        if logs:
            rpc.rpc_sync("w0", log)
        adam.step()


def closure_loop():
    for batch in batches:
        adam.step(lambda batch=batch: model(batch).sum().backward())


def marked_loop():
    for _ in range(STEPS):
        with otel_torch.step():
            rpc.rpc_sync("w0", log)


def served(function, *args):
    for _ in range(STEPS):
        with otel_torch.step():
            rpc.rpc_sync("w1", function, args=args)


def in_handler(function, *args):
    rpc.rpc_sync("w1", function, args=args)
    rpc.rpc_sync("w1", predict, args=(torch.ones(2),))


TENSORS = list(torch.ones(STEPS, 2))
SHAPES = {
    "rpc": lambda: by_rpc(TENSORS),
    "rpc-loader": lambda: by_rpc(batches),
    "server-steps": lambda: served(one_step),
    "server-applies": lambda: served(apply_gradients),
    "handler": lambda: in_handler(local_loop, TENSORS),
    "handler-loader": lambda: in_handler(local_loop, batches),
    "handler-logs": lambda: in_handler(local_loop, batches, True),
    "handler-closure": lambda: in_handler(closure_loop),
    "handler-marked": lambda: in_handler(marked_loop),
}


def start_run(name):
    otel_torch.flush(100)
    otel_torch.configure(run_id=name)


if __name__ == "__main__":
    otel_torch.instrument()
    workers.join(threads=2)
    for name, train in SHAPES.items() if workers.rank() == 0 else ():
        start_run("between")
        rpc.rpc_sync("w1", start_run, args=(name,))
        start_run(name)
        train()
    workers.leave()
