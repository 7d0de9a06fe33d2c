"""A Lightning job that knows nothing of otel_torch."""

import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.data import DataLoader

from tests.integrations.data import Examples, Stream

LEARNING_RATE = 0.1
OPTIONS = {
    "accelerator": "cpu",
    "max_epochs": 1,
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


class Regressor(pl.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Linear(4, 1)
        self.losses = []

    def loss(self, batch):
        return nn.functional.mse_loss(self.net(batch["x"]), batch["labels"])

    def training_step(self, batch, index):
        loss = self.loss(batch)
        self.losses.append(loss.item())
        return loss

    def validation_step(self, batch, index):
        self.log("val_loss", self.loss(batch), batch_size=2)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), LEARNING_RATE)
        halving = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        return [optimizer], [{"scheduler": halving, "interval": "step"}]


class Student(Regressor):
    """Its teacher runs without gradients in eval() mode, as an evaluation does."""

    def __init__(self):
        super().__init__()
        self.teacher = nn.Linear(4, 1).requires_grad_(False).eval()

    def training_step(self, batch, index):
        with torch.no_grad():
            labels = self.teacher(batch["x"])
        return self.loss({**batch, "labels": labels})


class Searcher(Regressor):
    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters(), max_iter=2, max_eval=10, tolerance_change=0)


class Adversaries(Regressor):
    def __init__(self):
        super().__init__()
        self.critic = nn.Linear(1, 1)
        self.automatic_optimization = False

    def training_step(self, batch, index):
        for optimizer in self.optimizers():
            optimizer.zero_grad()
            self.manual_backward(self.critic(self.net(batch["x"])).mean())
            optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.SGD(part.parameters(), LEARNING_RATE) for part in (self.critic, self.net)]


def loader(batches, sized=True):
    """Lightning reads ahead in a loader that has no length."""
    return DataLoader((Examples if sized else Stream)(2 * batches), batch_size=2)


def trainer(**options):
    return pl.Trainer(**{**OPTIONS, **options})
