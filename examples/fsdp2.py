"""A small transformer under FSDP2 with activation checkpointing. Each collective names its layer.

    torchrun --standalone --nproc-per-node 2 examples/fsdp2.py

It uses a GPU for each rank if there are enough, else the CPU.
Spans go to ./traces, or to OTEL_EXPORTER_OTLP_ENDPOINT if that is set.
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler

import otel_torch

VOCABULARY, WIDTH, LENGTH, BATCH = 256, 64, 32, 8


class Transformer(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, batch_first=True) for _ in range(layers)
        )
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens):
        hidden = self.embedding(tokens)
        mask = nn.Transformer.generate_square_subsequent_mask(tokens.size(1), tokens.device)
        for layer in self.layers:
            hidden = checkpoint(layer, hidden, mask, is_causal=True, use_reentrant=False)
        return self.head(hidden)


def choose_device():
    if torch.cuda.device_count() < int(os.environ.get("LOCAL_WORLD_SIZE", "1")):
        return torch.device("cpu")
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    return device


def train(device, steps, layers):
    torch.manual_seed(0)
    mesh = init_device_mesh(device.type, (dist.get_world_size(),), mesh_dim_names=("dp",))
    model = Transformer(layers)
    for module in (*model.layers, model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    criterion = nn.CrossEntropyLoss()

    # Rows that count upwards, which the model can learn to continue.
    starts = torch.randint(VOCABULARY, (steps * BATCH * mesh.size(), 1))
    rows = (starts + torch.arange(LENGTH + 1)) % VOCABULARY
    for step, tokens in enumerate(DataLoader(rows, BATCH, sampler=DistributedSampler(rows))):
        tokens = tokens.to(device)
        loss = criterion(model(tokens[:, :-1]).transpose(1, 2), tokens[:, 1:])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0 and step % 10 == 0:
            print(f"step {step}: loss {loss.item():.3f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--layers", type=int, default=3)
    arguments = parser.parse_args()

    otel_torch.instrument()
    device = choose_device()
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    train(device, arguments.steps, arguments.layers)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
