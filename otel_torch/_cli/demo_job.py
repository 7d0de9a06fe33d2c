"""The demo's training script. It knows nothing of tracing."""

from __future__ import annotations

import sys
import threading
import time
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.multiprocessing.spawn import spawn
from torch.utils.data import DataLoader, Dataset, DistributedSampler

RANKS, FAULTY_RANK = 2, 1
VOCABULARY, WIDTH, LENGTH, BATCH = 64, 128, 32, 16
SLOW_READ_S, LEAKED_BYTES = 0.002, 64_000


class Counting(Dataset[tuple[Tensor, Tensor]]):
    """Sequences that count up in steps of one to four. The task is to give the next token."""

    def __init__(self, size: int, fault: str | None) -> None:
        self.size = size
        self.fault = fault
        self.reads = 0
        self.cache: list[bytes] = []

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        self.read(index)
        tokens = (index // 4 + torch.arange(LENGTH + 1) * (1 + index % 4)) % VOCABULARY
        return tokens[:-1], tokens[1:]

    def read(self, index: int) -> None:
        """Stands for the storage, and for what can go wrong with it."""
        self.reads += 1
        is_halfway = self.reads > self.size // RANKS // 2
        if self.fault == "slow":
            time.sleep(SLOW_READ_S)
        elif self.fault == "hang" and is_halfway:
            threading.Event().wait()
        elif self.fault == "crash" and is_halfway:
            raise ValueError(f"sample {index} is corrupt")
        elif self.fault == "leak":
            self.cache.append(b"x" * LEAKED_BYTES)


class TinyTransformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Parameter(torch.randn(LENGTH, WIDTH) * 0.1)
        layer = nn.TransformerEncoderLayer(WIDTH, 4, 2 * WIDTH, dropout=0.0, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, num_layers=2)
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens: Tensor) -> Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(LENGTH)
        logits: Tensor = self.head(
            self.encoder(self.embedding(tokens) + self.positions, mask, is_causal=True)
        )
        return logits


def train(rank: int, store_directory: str, steps: int, fault: str) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    timeout = timedelta(seconds=15) if fault == "hang" else None
    dist.init_process_group(
        "gloo", init_method=f"file://{store_directory}/store", rank=rank, world_size=RANKS, timeout=timeout
    )
    model = nn.parallel.DistributedDataParallel(TinyTransformer())
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    criterion = nn.CrossEntropyLoss()
    data = Counting(steps * BATCH * RANKS, fault if rank == FAULTY_RANK else None)

    for step, (tokens, targets) in enumerate(DataLoader(data, BATCH, sampler=DistributedSampler(data))):
        loss = criterion(model(tokens).flatten(0, 1), targets.flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if rank == 0 and (step % max(10, steps // 4) == 0 or step == steps - 1):
            print(f"step {step:3}  loss {loss.item():.3f}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    spawn(train, (sys.argv[1], int(sys.argv[2]), sys.argv[3]), RANKS)
