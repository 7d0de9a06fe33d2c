"""A tiny model and its loop, for tests in this process."""

import torch
from torch import nn
from torch.utils.data import DataLoader

STEP = "step(rank 0(data, forward, backward, optimizer))"


def loader(batches, **options):
    return DataLoader(torch.randn(2 * batches, 4), batch_size=2, **options)


def numbers(spans):
    return [span["torch.step"] for span in spans.of_kind("step")]


class Learner:
    def __init__(self, optimizer=torch.optim.SGD, **options):
        self.model = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
        self.optimizer = optimizer(self.model.parameters(), lr=0.01, **options)

    def backward(self, batch):
        loss = self.model(batch).sum()
        loss.backward()
        return loss

    def learn(self, batch):
        self.backward(batch)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def train(self, batches):
        for batch in loader(batches):
            self.learn(batch)

    def evaluate(self, batches):
        self.model.eval()
        with torch.no_grad():
            for batch in batches:
                self.model(batch)
        self.model.train()
