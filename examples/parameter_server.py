"""A parameter server that holds the model, and two trainers that train it by RPC.

    python examples/parameter_server.py

The server starts each trainer's loop with one call. Every step of that loop is a trace of its own, linked to
the call, and holds the forward and the update that ran on the server.
"""

import argparse
import os

import torch
import torch.multiprocessing as mp
from torch import nn
from torch.distributed import autograd as dist_autograd
from torch.distributed import rpc
from torch.distributed.optim import DistributedOptimizer
from torch.utils.data import DataLoader, TensorDataset

import otel_torch

NAMES = ("server", "trainer1", "trainer2")
FEATURES, BATCH = 8, 16


class ParameterServer:
    def __init__(self):
        self.model = nn.Linear(FEATURES, 1)

    def predict(self, inputs):
        return self.model(inputs)

    def parameters(self):
        return [rpc.RRef(parameter) for parameter in self.model.parameters()]


def train(server, steps):
    inputs = torch.randn(steps * BATCH, FEATURES)
    loader = DataLoader(TensorDataset(inputs, inputs.sum(1, keepdim=True)), batch_size=BATCH)
    optimizer = DistributedOptimizer(torch.optim.SGD, server.rpc_sync().parameters(), lr=0.05)
    criterion = nn.MSELoss()
    for batch, targets in loader:
        with dist_autograd.context() as context:
            loss = criterion(server.rpc_sync().predict(batch), targets)
            dist_autograd.backward(context, [loss])
            optimizer.step(context)
    return loss.item()


def work(rank, steps):
    otel_torch.instrument()
    rpc.init_rpc(NAMES[rank], rank=rank, world_size=len(NAMES))
    if rank == 0:
        server = rpc.RRef(ParameterServer())
        losses = [rpc.rpc_async(trainer, train, args=(server, steps), timeout=0) for trainer in NAMES[1:]]
        print(torch.futures.wait_all(losses))
    rpc.shutdown()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--start-method", default="spawn", choices=["spawn", "fork"])
    arguments = parser.parse_args()
    os.environ.setdefault("MASTER_ADDR", "127.0.0.1")
    os.environ.setdefault("MASTER_PORT", "29500")
    mp.start_processes(work, (arguments.steps,), len(NAMES), start_method=arguments.start_method)
