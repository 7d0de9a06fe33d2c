"""One trace through three workers: worker1 calls worker2, which passes the work on to worker3.

    python examples/nested_rpc.py

Spans go to ./traces, or to OTEL_EXPORTER_OTLP_ENDPOINT if that is set.
"""

import argparse
import os
import time

import torch
import torch.multiprocessing as mp
from torch.distributed import rpc

import otel_torch

WORKERS = 4  # worker0 only hosts the rendezvous


def slow_add(x, y):
    time.sleep(1)
    return torch.add(x, y)


@rpc.functions.async_execution
def slow_async_add(to, x, y):
    return rpc.rpc_async(to, slow_add, args=(x, y))


def work(rank, threads):
    otel_torch.instrument(ops=True)
    options = rpc.TensorPipeRpcBackendOptions(num_worker_threads=threads)
    rpc.init_rpc(f"worker{rank}", rank=rank, world_size=WORKERS, rpc_backend_options=options)
    if rank == 1:
        future = rpc.rpc_async("worker2", slow_async_add, args=("worker3", torch.ones(2), torch.ones(2)))
        print(future.wait().tolist())
    rpc.shutdown()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=16, help="size of each worker's pool")
    parser.add_argument("--start-method", default="spawn", choices=["spawn", "fork"])
    arguments = parser.parse_args()
    os.environ.setdefault("MASTER_ADDR", "127.0.0.1")
    os.environ.setdefault("MASTER_PORT", "29500")
    mp.start_processes(work, (arguments.threads,), WORKERS, start_method=arguments.start_method)
