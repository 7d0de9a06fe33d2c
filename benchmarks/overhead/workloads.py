"""The models that are trained."""

import itertools

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader


class Lora(nn.Module):
    def __init__(self, inputs, outputs, rank=8):
        super().__init__()
        self.base = nn.Linear(inputs, outputs).requires_grad_(False)
        self.down, self.up = nn.Linear(inputs, rank, bias=False), nn.Linear(rank, outputs, bias=False)

    def forward(self, value):
        return self.base(value) + self.up(self.down(value))


class Work:
    def __init__(self, name):
        torch.manual_seed(0)
        torch.set_flush_denormal(True)
        widths, size = ((32, 32, 10), 8) if name == "ddp" else ((784, 512, 256, 10), 64)
        layer = Lora if name == "lora" else nn.Linear
        layers = [part for pair in itertools.pairwise(widths) for part in (layer(*pair), nn.ReLU())]
        self.model = nn.Sequential(*layers[:-1])
        if name == "ddp":
            dist.init_process_group("gloo")
            self.model = nn.parallel.DistributedDataParallel(self.model)
        # A rate this low keeps the gradients, and so the time of a step, the same throughout.
        self.optimizer = torch.optim.SGD([p for p in self.model.parameters() if p.requires_grad], lr=1e-9)
        self.criterion = nn.CrossEntropyLoss()
        self.batch = torch.randn(size, widths[0]), torch.randint(10, (size,))

    def batches(self, steps):
        return iter(DataLoader([self.batch] * steps, batch_size=None))

    def learn(self, batch, target):
        self.criterion(self.model(batch), target).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
