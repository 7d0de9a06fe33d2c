"""An ordinary DDP script for torchrun, which knows nothing of otel-torch.

Its arguments are the number of steps and, optionally, the step at which the last rank fails, once.
"""

import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, TensorDataset

steps = int(sys.argv[1])
fail_at = int(sys.argv[2]) if len(sys.argv) > 2 else None
has_failed = Path("has-failed")

dist.init_process_group("gloo")
if fail_at is not None:
    # torch leaves gloo's addresses in the store, where the next attempt may find and dial them.
    dist.barrier()
    dist.distributed_c10d._get_default_store().delete_key(f"cpu//0/{dist.get_rank()}")
    dist.barrier()

model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step, (batch,) in enumerate(DataLoader(TensorDataset(torch.ones(steps, 8)))):
    loss = model(batch).square().mean()
    if step == fail_at and dist.get_rank() == dist.get_world_size() - 1 and not has_failed.exists():
        has_failed.touch()
        time.sleep(2)  # a rank that torchrun kills may lose its last second
        raise RuntimeError("planned failure")
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
