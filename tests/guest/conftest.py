import pytest
import torch
from torch.utils.data import DataLoader


@pytest.fixture
def train():
    """Runs `steps` steps of one small model, and calls `inside` before each backward."""
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def train(steps, inside=lambda: None):
        for batch in DataLoader(torch.ones(steps, 4)):
            loss = model(batch).sum()
            inside()
            loss.backward()
            optimizer.step()

    return train
