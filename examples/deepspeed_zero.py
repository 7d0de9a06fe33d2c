"""A small model under DeepSpeed's ZeRO, with gradient accumulation and a checkpoint. It runs on CPUs too.

otel-torch run -- torchrun --nproc-per-node 2 examples/deepspeed_zero.py
otel-torch report traces
"""

import deepspeed
import torch
from torch import nn


def make_engine(stage=2, accumulation=2, **config):
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 64))
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1]},
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0.0},
    ]
    config = {
        "train_micro_batch_size_per_gpu": 8,
        "gradient_accumulation_steps": accumulation,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 1e5, "allgather_bucket_size": 1e5},
        **config,
    }
    return deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(groups), config=config)[0]


def train(engine, batches=24):
    for batch in torch.utils.data.DataLoader(torch.randn(8 * batches, 64), batch_size=8):
        loss = engine(batch.to(engine.device)).square().mean()
        engine.backward(loss)
        engine.step()


if __name__ == "__main__":
    deepspeed.init_distributed("nccl" if torch.cuda.is_available() else "gloo")
    engine = make_engine()
    train(engine)
    engine.save_checkpoint("checkpoints")
    print("global_steps:", engine.global_steps)
    torch.distributed.destroy_process_group()
