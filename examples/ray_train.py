"""Ray Train with two workers, fed by a slow Ray Data pipeline. The report calls the job input-bound.

otel-torch run -- python examples/ray_train.py
otel-torch report traces

To use a cluster that is already running, see docs/guides/frameworks.md.
"""

import os
import time

import numpy as np
import ray
import ray.train.torch
import torch


def preprocess(batch):
    time.sleep(0.2)
    return {"x": np.random.rand(len(batch["id"]), 8).astype(np.float32)}


def train():
    model = ray.train.torch.prepare_model(torch.nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in ray.train.get_dataset_shard("train").iter_torch_batches(batch_size=8):
        model(batch["x"]).mean().backward()
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    if "RAY_ADDRESS" not in os.environ:
        ray.init(num_cpus=3, include_dashboard=False, object_store_memory=200_000_000)
    ray.train.torch.TorchTrainer(
        train,
        scaling_config=ray.train.ScalingConfig(num_workers=2),
        run_config=ray.train.RunConfig(storage_path=os.path.abspath("results")),
        datasets={"train": ray.data.range(192, override_num_blocks=24).map_batches(preprocess, batch_size=8)},
    ).fit()
