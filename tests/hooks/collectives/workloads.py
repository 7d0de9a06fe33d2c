"""Two ranks train in each way of going parallel: untraced under torch's profiler, then traced."""

import json
import warnings

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader, TensorDataset

import otel_torch

STEPS, WIDTH = 3, 8


class Block(nn.Module):
    def __init__(self, hidden):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, hidden), nn.Linear(hidden, WIDTH)

    def forward(self, x):
        return self.down(self.up(x).relu())


class Model(nn.Module):
    """Its blocks differ in size, so a collective's bytes tell which one it served."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(Block(8), Block(16), Block(32))
        self.head = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return self.head(self.blocks(x))


def plainly(model):
    def forward_and_backward(inputs, targets):
        loss = nn.functional.mse_loss(model(inputs), targets)
        loss.backward()
        return [loss]

    return model, forward_and_backward


def ddp():
    return plainly(nn.parallel.DistributedDataParallel(Model(), bucket_cap_mb=0.001))


def ddp_with_comm_hook():
    model, run = ddp()
    model.register_comm_hook(None, allreduce_hook)
    return model, run


def fsdp2():
    model, mesh = Model(), init_device_mesh("cpu", (2,), mesh_dim_names=("dp",))
    model.blocks[1] = checkpoint_wrapper(model.blocks[1])
    fully_shard(model.blocks[0], mesh=mesh)
    fully_shard(model.blocks[1]._checkpoint_wrapped_module, mesh=mesh)
    model.blocks[2] = fully_shard(checkpoint_wrapper(model.blocks[2]), mesh=mesh)
    fully_shard(model, mesh=mesh)
    model.blocks[0].set_modules_to_forward_prefetch([model.blocks[2]])
    return plainly(model)


def tensor_parallel():
    model, mesh = Model(), init_device_mesh("cpu", (2,), mesh_dim_names=("tp",))
    for block in model.blocks:
        parallelize_module(block, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
    return plainly(model)


def pipeline(kind):
    rank, block = dist.get_rank(), Block(8)
    stage = PipelineStage(block, rank, 2, torch.device("cpu"), group=dist.new_group())
    schedule = kind(stage, 2, loss_fn=nn.MSELoss())

    def run(inputs, targets):
        losses = []
        schedule.step(target=targets, losses=losses) if rank else schedule.step(inputs)
        return losses

    return block, run


WORKLOADS = {
    "ddp": ddp,
    "ddp_with_comm_hook": ddp_with_comm_hook,
    "fsdp2": fsdp2,
    "fsdp2_instrumented_late": fsdp2,
    "tensor_parallel": tensor_parallel,
    "gpipe": lambda: pipeline(ScheduleGPipe),
    "1f1b_fed_on_one_rank": lambda: pipeline(Schedule1F1B),
}


def train(name, before=lambda: None):
    """Every loss and gradient."""
    torch.manual_seed(0)
    late = name.endswith("late")
    late or before()
    model, forward_and_backward = WORKLOADS[name]()
    late and before()
    torch.manual_seed(0 if name == "tensor_parallel" else dist.get_rank())
    batches = DataLoader(TensorDataset(*torch.randn(2, 4 * STEPS, WIDTH)), batch_size=4)
    if name.endswith("one_rank") and dist.get_rank():
        batches = [torch.randn(2, 4, WIDTH) for _ in range(STEPS)]
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)
    numbers = []
    for inputs, targets in batches:
        optimizer.zero_grad()
        numbers += [loss.item() for loss in forward_and_backward(inputs, targets)]
        numbers += [getattr(p.grad, "_local_tensor", p.grad).tolist() for p in model.parameters()]
        optimizer.step()
    return {"numbers": numbers, "keys": list(model.state_dict())}


def both_ways(name):
    with torch.autograd.profiler.profile() as profile:
        untraced = train(name)
    otel_torch.configure(directory=name, run_id=name, print_summary=False)
    traced = train(name, before=lambda: otel_torch.instrument(skip=["gc", "setup"]))
    otel_torch.shutdown(60)
    otel_torch.uninstrument()
    operators = [event.name for event in profile.function_events if event.name.startswith("c10d::")]
    return {"untraced": untraced, "traced": traced, "operators": operators}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    dist.init_process_group("gloo")
    print(json.dumps({name: both_ways(name) for name in WORKLOADS}))
    dist.monitored_barrier()
