"""Small models and loops for the tests of this folder."""

import torch
from torch import nn
from torch.utils.data import DataLoader

import otel_torch


def instrument(**settings):
    """Without spans for collections, which come when they will."""
    otel_torch.instrument(**{"skip": ["gc"], **settings})


class Block(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.attention = nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, width), nn.ReLU(inplace=True))

    def forward(self, x):
        return x + self.mlp(self.attention(x))


class Transformer(nn.Module):
    def __init__(self, blocks=2):
        super().__init__()
        self.embedding = nn.Linear(4, 4)
        self.layers = nn.ModuleList(Block() for _ in range(blocks))
        self.head = nn.Linear(4, 2)

    def forward(self, x):
        x = self.embedding(x)
        for layer in self.layers:
            x = layer(x)
        return self.head(x)


def loader(batches=2, **options):
    return DataLoader(torch.ones(batches, 4), **options)


def train(model, batches=None, loss_of=torch.sum):
    """One step for each batch. Gives the losses."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    losses = []
    for batch in [torch.ones(3, 4)] if batches is None else batches:
        optimizer.zero_grad()
        loss = loss_of(model(batch))
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses
