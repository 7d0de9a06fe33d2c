"""A loop written with Accelerate that knows nothing of otel_torch."""

import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader

from tests.integrations.data import Examples


def train(batches, accumulate, epochs=2, load=None, save=None):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=accumulate)
    model = torch.nn.Linear(4, 1)
    loaders = (DataLoader(Examples(count * accelerator.num_processes)) for count in (batches, 2))
    model, optimizer, training, validation = accelerator.prepare(
        model, torch.optim.AdamW(model.parameters()), *loaders
    )
    if load:
        accelerator.load_state(load)
    for _ in range(epochs):
        model.train()
        for batch in training:
            with accelerator.accumulate(model):
                accelerator.backward(model(batch["x"]).sum())
                optimizer.step()
                optimizer.zero_grad()
        model.eval()
        for batch in validation:
            with torch.no_grad():
                accelerator.gather_for_metrics(model(batch["x"]))
    if save:
        accelerator.save_state(save)
    accelerator.end_training()


if __name__ == "__main__":
    train(batches=5, accumulate=2)
